"""Launching elementwise formulas. This is also bias-add and broadcast multiply."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, is_bfloat16
from ...arrays.buffers import Storage
from ...arrays.launch import Launch
from ..common import divisors
from ..common.axes import columns, merged, steps_in
from ..common.lanes import is_aligned
from ..common.links import Elements, Link, Shape, along, link_of, place_of
from ..common.tables import table_for
from ..language import (
    WARP,
    Program,
    block,
    blocks,
    divide,
    offset_of,
    shared,
    specialised,
    stored,
    sync_block,
    thread,
    threads,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, variant
from .chains import Chain, Operand, Statement, chain, chains

_SHORTEST_SIDE = 8  # of a matrix that is worth copying by squares
_MOST_REGISTERS = 96  # for a thread's elements of all the operands


@specialised
def transposing_copy(dtype: str, rank: int) -> Program:
    """A block transposes a square in shared memory, so that reads and writes are coalesced.

    `sizes` are the count of squares, the length and the output's step of the input's dense axis,
    and the length and the input's step of the output's.
    """
    kind, room = np.dtype(dtype).type, WARP * (WARP + 1)

    def kernel(out: Any, x: Any, sizes: Any, shape: Any, out_steps: Any, x_steps: Any) -> None:
        (count, rows, out_step, length, x_step), square = sizes, shared(kind, room)
        lane, first, warps = thread() & (WARP - 1), thread() >> 5, threads() >> 5
        for number in range(block(), count, blocks()):
            rest, over = divide(number, (length + WARP - 1) >> 5)
            rest, down = divide(rest, (rows + WARP - 1) >> 5)
            top, edge = down * WARP, over * WARP
            source = offset_of(rest, shape, x_steps) + edge * x_step + top + lane
            target = offset_of(rest, shape, out_steps) + top * out_step + edge + lane
            at, end = first, min(WARP, length - edge) if top + lane < rows else 0
            while at < end:
                square[at * (WARP + 1) + lane], at = x[source + at * x_step], at + warps
            sync_block()
            at, end = first, min(WARP, rows - top) if edge + lane < length else 0
            while at < end:
                out[target + at * out_step], at = square[lane * (WARP + 1) + at], at + warps
            sync_block()

    return Program(kernel, f"*{dtype} *{dtype} int64[5]", f"int64[{rank}] " * 3)


def _transposes(gpu: Gpu, link: Link) -> bool:
    """Copy by squares, if the two arrays are dense along different axes."""
    out, x = link.out, link.inputs[0]
    if not (link.is_copy and stored(out.dtype) == stored(x.dtype) and x.storage.planned):
        return False
    *outer, (length, (step, x_step)) = merged(
        zip(out.shape, zip(out.strides, x.strides, strict=True), strict=True), 2
    )
    dense = next((axis for axis in outer if axis[1][1] == 1), None)
    if dense is None or step != 1 or x_step in (0, 1) or min(dense[0], length) < _SHORTEST_SIDE:
        return False
    outer.remove(dense)
    shape, out_steps, x_steps = columns(merged(outer, 2))
    count = math.prod(shape) * -(-dense[0] // WARP) * -(-length // WARP)
    program = transposing_copy(stored(x.dtype), len(shape))
    grid = min(count, 2 * gpu.most_blocks), gpu.block // 2
    sizes = count, dense[0], dense[1][0], length, x_step
    gpu.launch(program, *grid, out, x, sizes, shape, out_steps, x_steps)
    return True


class _Call(NamedTuple):
    """A chain with all that it is launched on."""

    form: Chain
    parameters: tuple[float, ...]
    arrays: list[Array]
    sizes: list[int]

    @property
    def threads(self) -> int:
        return -(-self.sizes[0] // self.form.width)

    @property
    def nbytes(self) -> int:
        used = *self.form.read, *(at for at, _ in self.form.stores)
        return bytes_of(*(self.arrays[at] for at in used))


def _resident(gpu: Gpu, x: Array) -> Array:
    if x.storage.planned:
        return x
    once = [size if step else 1 for size, step in zip(x.shape, x.strides, strict=True)]
    return gpu.upload(x.view(once, x.strides))


def _dtype_of(x: Array) -> str:
    return "bfloat16" if is_bfloat16(x.dtype) else stored(x.dtype)


def _walk(gpu: Gpu, x: Array, shape: Shape, steps: Shape, width: int) -> str:
    is_vector = steps[-1] == 1 and not any(step % width for step in steps[:-1])
    dense = tuple(math.prod(shape[at + 1 :]) * (size > 1) for at, size in enumerate(shape))
    if steps == dense and is_aligned(gpu, x, width):
        return "dense"
    if not any(steps) and any(dense):  # a lone element may be an output, which "single" cannot
        return "single"
    if width > 1 and is_vector and is_aligned(gpu, x, width):
        return "rows"
    return "strided" if steps[-1] or width == 1 else "column"


def _widths(arrays: Sequence[Array], shape: Shape) -> list[int]:
    """The counts of elements that a thread might take, the best first."""
    words = sum(-(-x.dtype.itemsize // 4) for x in arrays)
    widths = (8, 4) if any(is_bfloat16(x.dtype) for x in arrays) else (4,)
    fitting = [n for n in widths if n * words <= _MOST_REGISTERS]
    return [*(n for n in fitting if len(shape) == 1 or not shape[-1] % n), 1]


def _call_of(gpu: Gpu, links: Sequence[Link], dying: Collection[Storage]) -> _Call | None:
    arrays, numbers = list[Array](), dict[Elements, int]()
    latest, outputs, lines = dict[Elements, str](), dict[Elements, Array](), []

    def number_of(array: Array) -> int:
        if (place := place_of(array)) not in numbers:
            numbers[place] = len(arrays)
            arrays.append(array)
        return numbers[place]

    for at, link in enumerate(links):
        values = tuple(latest.get(place_of(x)) or f"x{number_of(x)}" for x in link.inputs)
        result = _dtype_of(link.out) if link.rounds else stored(link.out.dtype)
        lines.append(Statement(link.formula, stored(link.inputs[-1].dtype), values, result))
        latest[place_of(link.out)], outputs[place_of(link.out)] = f"v{at}", link.out
    kept = {place: out for place, out in outputs.items() if out.storage not in dying}
    if not (stores := tuple((number_of(out), latest[place]) for place, out in kept.items())):
        return None
    arrays, whole = [_resident(gpu, x) for x in arrays], links[0].out.shape
    each = zip(*(steps_in(x, whole) for x in arrays), strict=True)
    shape, *steps = columns(merged(zip(whole, each, strict=True), len(arrays)))
    for width in _widths(arrays, shape):
        walks = [_walk(gpu, x, shape, own, width) for x, own in zip(arrays, steps, strict=True)]
        if any(walks[at] in ("dense", "rows") for at, _ in stores):
            break
    operands, count = tuple(map(Operand, map(_dtype_of, arrays), walks)), math.prod(shape)
    is_huge = count >= divisors.LIMIT and len(shape) > 1
    form = Chain(operands, tuple(lines), stores, len(shape), width, is_huge)
    sizes = [count, *(part for size in shape[1:] for part in divisors.divisor(size))]
    sizes += [step for x, own in zip(operands, steps, strict=True) if x.has_steps for step in own]
    return _Call(form, tuple(link.parameter for link in links), arrays, sizes)


def _launch(gpu: Gpu, calls: Sequence[_Call]) -> None:
    """They have one form, and the same parameters."""
    form, parameters, arrays, sizes = calls[0]
    name = f"chain of {', '.join(line.formula for line in form.lines)}, by {form.width}"
    work = Work(name + ", many" * (len(calls) > 1), sum(call.nbytes for call in calls))
    if len(calls) == 1:
        gpu.launch_over(chain(form), calls[0].threads, *arrays, sizes, *parameters, work=work)
    else:
        rows = [(x.threads, [*map(gpu.address, x.arrays), *x.sizes]) for x in calls]
        table, grid = table_for(gpu, rows)
        gpu.launch(chains(form), grid, gpu.block, table, len(rows), *parameters, work=work)


def run_chains(gpu: Gpu, many: Sequence[Sequence[Link]], dying: Collection[Storage] = ()) -> None:
    """Chains that `along` has given, which may run in any order. Like ones share a launch.

    What is written to `dying` storage stays in registers.
    """
    if len(many) == len(many[0]) == 1:
        (link,) = many[0]
        if link.out.storage in dying or _transposes(gpu, link):
            return
    alike = defaultdict[Any, list[_Call]](list)
    for call in filter(None, (_call_of(gpu, links, dying) for links in many)):
        alike[call.form, repr(call.parameters)].append(call)  # which tells 0.0 from -0.0
    for calls in alike.values():
        _launch(gpu, calls)


@variant("any_dtype_mapping", "map")
def _map(gpu: Gpu, launch: Launch) -> None:
    if (link := link_of(launch)).out.size:
        run_chains(gpu, [along([link], link.out)])
