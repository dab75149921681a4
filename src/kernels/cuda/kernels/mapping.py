"""Elementwise formulas with broadcasting. This is also bias-add and broadcast multiply."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, is_float_dtype
from ...arrays.launch import Launch
from ..common.axes import Axis, columns, merged, steps_in
from ..common.formulas import formulas_for
from ..language import (
    WARP,
    Program,
    block,
    blocks,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    load4,
    offset_of,
    shared,
    specialised,
    store_vector,
    stored,
    sync_block,
    thread,
    threads,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, variant
from .generated import TAKE_A_PARAMETER

_SHORTEST_SIDE = 8  # of a matrix that is worth copying by squares


class Link(NamedTuple):
    """`out = formula(*inputs, parameter)`, with broadcasting."""

    formula: str
    out: Array
    inputs: tuple[Array, ...]
    parameter: float

    @property
    def can_be_chained(self) -> bool:
        """Integer formulas cannot be chained, since they wrap around only when stored."""
        gives_no_integers = is_float_dtype(self.out.dtype) or self.out.dtype == bool
        return is_float_dtype(self.inputs[-1].dtype) and gives_no_integers


def link_of(launch: Launch) -> Link:
    (out, *inputs), name = launch.operands, launch.formula
    parameter = launch.parameters[0] if name in TAKE_A_PARAMETER else 0
    with np.errstate(over="ignore"):  # in float32 it may have to become infinite
        parameter = parameter if inputs[-1].dtype == float else float(np.float32(parameter))
    formula = "truth" if name == "cast" and out.dtype == bool else name
    return Link(formula, out, tuple(inputs), parameter)


@device_function
def _offsets(index: int, shape: Any, out: Any, a: Any, b: Any, c: Any) -> tuple[int, ...]:
    at_out = at_a = at_b = at_c = 0
    for axis in range(len(shape) - 1, 0, -1):
        index, place = divide(index, shape[axis])
        at_out, at_a = at_out + place * out[axis], at_a + place * a[axis]
        at_b, at_c = at_b + place * b[axis], at_c + place * c[axis]
    return at_out + index * out[0], at_a + index * a[0], at_b + index * b[0], at_c + index * c[0]


@device_function
def _four(pointer: Any, at: int, step: int) -> Any:
    if step:
        return load4(pointer, at)
    value = pointer[at]
    return value, value, value, value


@device_function
def _as_whole(value: Any) -> Any:
    return int(value) + 0


@device_function
def _as_it_is(value: Any) -> Any:
    return value


@specialised
def elementwise(name: str, dtypes: tuple[str, ...], rank: int, by_fours: bool) -> Program:
    """With `by_fours` the last axis counts fours, which are dense and aligned, or one value."""
    formula, last = formulas_for(dtypes[3])[name], rank - 1
    first, rest = (_as_it_is if x.startswith("float") else _as_whole for x in dtypes[1::2])

    @device_function
    def value(a: Any, b: Any, c: Any, p: Any) -> Any:
        return formula(first(a), rest(b), rest(c), p)

    def kernel(
        out: Any,
        a: Any,
        b: Any,
        c: Any,
        p: Any,
        count: int,
        shape: Any,
        to: Any,
        sa: Any,
        sb: Any,
        sc: Any,
    ) -> None:
        for index in range(grid_thread(), count, grid_threads()):
            at, i, j, k = _offsets(index, shape, to, sa, sb, sc)
            if by_fours:
                x, y, z = _four(a, i, sa[last]), _four(b, j, sb[last]), _four(c, k, sc[last])
                v0, v1 = value(x[0], y[0], z[0], p), value(x[1], y[1], z[1], p)
                store_vector(
                    out, at, (v0, v1, value(x[2], y[2], z[2], p), value(x[3], y[3], z[3], p))
                )
            else:
                out[at] = value(a[i], b[j], c[k], p)

    pointers = " ".join(f"*{dtype}" for dtype in dtypes)
    parameter = "float64" if dtypes[3] == "float64" else "float32"
    return Program(kernel, pointers, parameter, "int64", f"int64[{rank}] " * 5)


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


def _transposes(gpu: Gpu, out: Array, x: Array, axes: Sequence[Axis]) -> bool:
    """Copy by squares, if the two arrays are dense along different axes."""
    *outer, (length, (step, x_step, *_)) = axes
    dense = next((axis for axis in outer if axis[1][1] == 1), None)
    if dense is None or step != 1 or x_step in (0, 1) or min(dense[0], length) < _SHORTEST_SIDE:
        return False
    outer.remove(dense)
    shape, out_steps, x_steps, *_ = columns(merged(outer, 4))
    count = math.prod(shape) * -(-dense[0] // WARP) * -(-length // WARP)
    program = transposing_copy(stored(x.dtype), len(shape))
    grid = min(count, 2 * gpu.most_blocks), gpu.block // 2
    sizes = count, dense[0], dense[1][0], length, x_step
    gpu.launch(program, *grid, out, x, sizes, shape, out_steps, x_steps)
    return True


def _goes_by_fours(axes: Sequence[Axis], addresses: Sequence[int], sizes: Sequence[int]) -> bool:
    (length, inner), outer = axes[-1], [steps for _, steps in axes[:-1]]
    if inner[0] != 1 or length < 4 or (length % 4 and outer):
        return False
    return all(
        step == 0
        or (step == 1 and not address % min(16, 4 * size) and not any(x[at] % 4 for x in outer))
        for at, (step, address, size) in enumerate(zip(inner, addresses, sizes, strict=True))
    )


def apply_formula(gpu: Gpu, link: Link) -> None:
    name, out, inputs, parameter = link
    if not out.size:
        return
    operands = [out, *map(gpu.resident, inputs)]
    operands += operands[-1:] * (4 - len(operands))
    steps = zip(*(steps_in(array, out.shape) for array in operands), strict=True)
    # In the order of the output's memory, so that the writes are coalesced.
    axes = merged(sorted(zip(out.shape, steps, strict=True), key=lambda x: -abs(x[1][0])), 4)
    addresses, sizes = list(map(gpu.address, operands)), [x.dtype.itemsize for x in operands]
    dtypes = tuple(stored(array.dtype) for array in operands)

    def launch(axes: Sequence[Axis], by_fours: bool) -> None:
        count = math.prod(size for size, _ in axes)
        program = elementwise(name, dtypes, len(axes), by_fours)
        work = Work(program.name, bytes_of(out, *inputs) * count * (1 + 3 * by_fours) // out.size)
        gpu.launch_over(program, count, *operands, parameter, count, *columns(axes), work=work)

    is_copy = name in ("copy", "cast") and out.dtype == inputs[0].dtype
    if is_copy and _transposes(gpu, out, operands[1], axes):
        return None
    if not _goes_by_fours(axes, addresses, sizes):
        return launch(axes, False)
    length, inner = axes[-1]
    launch([*axes[:-1], (length // 4, tuple(4 * step for step in inner))], True)
    if length % 4:
        moves = zip(operands, inner, strict=True)
        operands = [x.view((), (), length // 4 * 4 * step) for x, step in moves]
        launch([(length % 4, inner)], False)


@variant("any_dtype_mapping", "map")
def _map(gpu: Gpu, launch: Launch) -> None:
    apply_formula(gpu, link_of(launch))
