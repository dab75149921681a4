"""Reductions over any axes, and running sums. This is also the gradient of bias-add."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...arrays.array import Array, is_bfloat16, scalar
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers import reductions
from ...launchers.views import reshape
from ..common.aliases import DeviceFunction, Element, Pointer, Real, Sizes, Strides
from ..common.arrivals import arrives_last, new_counters
from ..common.axes import Axis, columns, kept_and_reduced
from ..common.formulas import larger, smaller
from ..common.lanes import fill, is_aligned, lanes, width_for
from ..common.rows import LONGEST_FOR_A_WARP, MOST_WARPS, is_long, launch_rows, team
from ..language import (
    SIMULATED,
    WARP,
    Program,
    block,
    blocks,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    offset_of,
    registers,
    shared,
    shuffle,
    specialised,
    stored,
    sync_block,
    thread,
    threads,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, launcher, results_of, variant

# As the CPU numbers them.
_KINDS = "sum", "max", "min", "prod", "squares", "argmax", "argmin", "running_sum"
_LARGEST_BLOCK = 256
_SHORTEST_PIECE = 4 * WARP  # of a running sum
_FEWEST_FOR_RUNS = 16 if SIMULATED else 1 << 18  # a smaller array needs its threads more
_MOST_TO_JOIN = 128  # the partial results that a thread of the last block reads
_NOWHERE = 2**63 - 1
_TERMS: dict[str, DeviceFunction] = {
    "real": device_function(lambda x, center, place: x),
    "whole": device_function(lambda x, center, place: int(x) + 0),
    "squares": device_function(lambda x, center, place: (x - center) * (x - center)),
    "find": device_function(lambda x, center, place: place if x == center or x != x else _NOWHERE),
}


def _folding(kind: str, total: type[Element]) -> tuple[Element, DeviceFunction]:
    """The value to start from, and how two are combined."""
    high = total(math.inf) if total is not np.int64 else _NOWHERE
    zero, one = (0, 1) if total is np.int64 else (total(0), total(1))
    if kind in ("sum", "squares"):
        return zero, device_function(lambda a, b: a + b)
    if kind == "prod":
        return one, device_function(lambda a, b: a * b)
    return (-high - one, larger) if kind == "max" else (high, smaller)


@specialised
def reduction(
    kind: str, dtype: str, kept_rank: int, reduced_rank: int, wide: str, width: int
) -> Program:
    """`across` threads of a block share each result, and so do `splits` blocks.

    The last of those blocks to arrive joins their `partial` results, always in the same order.
    "squares" sums the squared distances from a center, and "find" gives the first place of a NaN
    or of the center. `wide` may say that the last "kept" or "reduced" axis counts aligned runs of
    `width` elements.
    """
    widens = kind in ("sum", "prod") and not dtype.startswith("float")
    result = "int64" if kind == "find" or widens else dtype
    total = np.dtype(result).type if result.startswith("float") else np.int64
    start, combine = _folding(kind, total)
    term = _TERMS.get(kind, _TERMS["whole" if total is np.int64 else "real"])
    divided: DeviceFunction = device_function(
        (lambda value, by: value) if total is np.int64 else lambda value, by: value / by
    )
    # These are second passes, which start on what the first has left in the cache.
    element, backwards = np.dtype(dtype).type, kind in ("squares", "find")
    held = width if wide == "kept" else 1
    read, room, along = lanes(width).read, held * _LARGEST_BLOCK, width // held
    read_partial, write_partial, _ = lanes(held)

    @device_function
    def fold(own: Pointer, totals: Pointer, member: int, across: int, step: int) -> None:
        gap = across >> 1
        while gap:
            for lane in range(held):
                if gap <= member < 2 * gap:
                    totals[lane * _LARGEST_BLOCK + thread()] = own[lane]
            sync_block()
            for lane in range(held):
                if member < gap:
                    other = totals[lane * _LARGEST_BLOCK + thread() + gap * step]
                    own[lane] = combine(own[lane], other)
            gap >>= 1

    def kernel(
        out: Pointer,
        x: Pointer,
        centers: Pointer,
        partial: Pointer,
        arrivals: Pointer,
        divisor: Real,
        sizes: Sizes,
        kept: Sizes,
        kept_steps: Strides,
        reduced: Sizes,
        reduced_steps: Strides,
    ) -> None:
        results, length, splits, across, along_rows, center_step = sizes
        totals, own = shared(total, room), registers(total, held)
        beside = divide(threads(), across)[0]
        if along_rows:
            slot, member = divide(thread(), across)
        else:
            member, slot = divide(thread(), beside)
        group, split = divide(blocks() - 1 - block() if backwards else block(), splits)
        at, step = group * beside + slot, 1 if along_rows else beside
        fill(own, held, start)
        if at < results:
            first, wanted = offset_of(at, kept, kept_steps), registers(element, held)
            for lane in range(held):
                wanted[lane] = centers[(at * held + lane) * center_step]
            for place in range(split * across + member, length, splits * across):
                values = read(x, first + offset_of(place, reduced, reduced_steps))
                for lane in range(width):
                    found = term(values[lane], wanted[lane % held], place * along + lane % along)
                    own[lane % held] = combine(own[lane % held], found)
        fold(own, totals, member, across, step)
        is_last = True
        if splits > 1:
            if at < results and member == 0:
                write_partial(partial, (split * results + at) * held, own, 0)
            is_last = arrives_last(arrivals, group, splits)
            if is_last:
                fill(own, held, start)
                for other in range(member, splits if at < results else 0, across):
                    parts = read_partial(partial, (other * results + at) * held)
                    for lane in range(held):
                        own[lane] = combine(own[lane], parts[lane])
                fold(own, totals, member, across, step)
        if is_last and at < results and member == 0:
            for lane in range(held):
                out[at * held + lane] = divided(own[lane], divisor)

    divisor = result if result.startswith("float") else "float32"
    shapes = f"int64[{kept_rank}] " * 2 + f"int64[{reduced_rank}] " * 2
    pointers = f"*{result} *{dtype} *{dtype} *{np.dtype(total).name} *int64"
    return Program(kernel, pointers, divisor, "int64[6]", shapes)


def _power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _in_runs(axes: list[Axis], others: list[Axis], width: int) -> list[Axis] | None:
    """The axes, with the last counting runs of `width`, if it is dense and all align alike."""
    *outer, (size, (step,)) = axes
    if step != 1 or size % width or any(steps[0] % width for _, steps in outer + others):
        return None
    return [*outer, (size // width, (width,))]


def reduce_into(
    gpu: Gpu,
    kind: str,
    out: Array,
    x: Array,
    axes: int,
    center: Array | None = None,
    divisor: float = 1,
) -> None:
    """`axes` has a bit for each reduced axis. The output and the center are row-major."""
    if not out.size:
        return
    x, wide, width = gpu.resident(x), "", 1
    kept, reduced = kept_and_reduced(x, axes)
    along_rows = out.size == 1 or abs(reduced[-1][1][0]) < abs(kept[-1][1][0])
    is_float = stored(x.dtype).startswith("float")
    for run in (8, 4) if is_bfloat16(x.dtype) else (4,):
        if wide or not (is_float and x.size >= _FEWEST_FOR_RUNS and is_aligned(gpu, x, run)):
            continue
        if along_rows and (counted := _in_runs(reduced, kept, run)):
            wide, width, reduced = "reduced", run, counted
        elif counted := _in_runs(kept, reduced, run):
            wide, width, kept = "kept", run, counted
    results, length = (math.prod(size for size, _ in group) for group in (kept, reduced))
    beside = 1 if along_rows else min(_power_of_two_above(results), WARP // (2 if wide else 1))
    each = 16 if results * length >= 4 * gpu.most_blocks * gpu.block else 4  # for a thread
    across = min(_power_of_two_above(-(-length // each)), gpu.block // beside)
    beside = min(_power_of_two_above(results), gpu.block // across)
    groups = -(-results // beside)
    most_splits = min(gpu.most_blocks // groups, across * _MOST_TO_JOIN // (4 if wide else 1))
    splits = max(min(most_splits, length // (16 * across)), 1)
    partial = arrivals = None
    if splits > 1:
        total = stored(x.dtype) if is_float and kind != "find" else "int64"
        partial, arrivals = planned((splits, out.size), total), new_counters(groups)
    centers = scalar(0, stored(x.dtype)) if center is None else center
    program = reduction(kind, stored(x.dtype), len(kept), len(reduced), wide, width)
    gpu.launch(
        program,
        groups * splits,
        beside * across,
        *(out, x, centers, partial, arrivals, divisor),
        (results, length, splits, across, along_rows, center is not None),
        *(*columns(kept), *columns(reduced)),
        work=Work(program.name, bytes_of(out, x, center, partial, partial)),
    )


@gpu_call(writes=1)
def sum_into(gpu: Gpu, out: Array, x: Array, axes: Iterable[int], divisor: float = 1) -> None:
    """The result is row-major, and either may be bfloat16."""
    reduce_into(gpu, "sum", out, x, sum(1 << axis for axis in axes), None, divisor)


@launcher("sum")
def _sum(
    x: Array, axes: tuple[int, ...], keepdims: bool, divisor: float, dtype: DTypeLike | None = None
) -> Array:
    """The CPU would round a sum to bfloat16 in a launch of its own."""
    out = results_of(reductions.total, x, axes, keepdims, divisor, dtype)
    if not is_bfloat16(out.dtype):
        return reductions.total(x, axes, keepdims, divisor, dtype)
    sum_into(out, x, axes, divisor)
    return out


@launcher("sum_to")
def _sum_to(x: Array, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
    results_of(reductions.sum_to, x, shape, dtype)
    padded = (*[-1] * (x.ndim - len(shape)), *shape)
    axes = tuple(axis for axis, size in enumerate(x.shape) if padded[axis] != size)
    return reshape(_sum(x, axes, False, 1, dtype), tuple(shape))


@specialised
def first_extreme(dtype: str, of_largest: bool, whole_block: bool, width: int) -> Program:
    """The place of each row's first largest or smallest float, in one pass. A NaN is both."""
    real, (place, _, largest), read = np.dtype(dtype).type, team(whole_block), lanes(width).read
    lowest, whole = real(-math.inf), np.int64

    def kernel(out: Pointer, x: Pointer, rows: int, count: int) -> None:
        tops, places = shared(real, MOST_WARPS), shared(whole, MOST_WARPS)
        start, stride, member, size = place()
        for row in range(start, rows, stride):
            best, found = lowest, member * width
            for column in range(member * width, count, size * width):
                values = read(x, row * count + column)
                for lane in range(width):
                    value = values[lane] if of_largest else -values[lane]
                    if best == best and not value <= best:
                        best, found = value, column + lane
            top = largest(best, tops)
            found = -largest(-found if best == top or best != best else -count, places)
            if member == 0:
                out[row] = found

    return Program(kernel, f"*int64 *{dtype} int64 int64")


@gpu_call(writes=1)
def _find_in_rows(gpu: Gpu, out: Array, x: Array, of_largest: bool) -> None:
    program = first_extreme(stored(x.dtype), of_largest, is_long(x.shape[1]), width_for(gpu, x))
    launch_rows(gpu, program, *x.shape, out, x, *x.shape)


@launcher("argmax")
def _position(x: Array, axis: int, keepdims: bool, of_largest: bool) -> Any:
    """Other shapes need the two passes, whose threads can share a row in any number."""
    out, count = results_of(reductions.position, x, axis, keepdims, of_largest), x.shape[axis]
    is_row = x.dtype.kind == "f" and x.contiguous and math.prod(x.shape[axis + 1 :]) == 1
    if not is_row or not WARP <= count <= max(out.size, 16) * LONGEST_FOR_A_WARP:
        return NotImplemented
    _find_in_rows(out, reshape(x, (out.size, count)), of_largest)
    return out


@specialised
def running_sum(dtype: str) -> Program:
    """A warp takes each piece of each line of an (outer, length, inner) array.

    Floats add up in float64. `totals` is (lines, pieces). With `summing` it gets each piece's sum,
    and otherwise it has the running sums of those.
    """
    floats = dtype.startswith("float")
    zero = np.float64(-0.0) if floats else 0  # adding to -0.0 keeps the sign of a zero

    def kernel(out: Pointer, x: Pointer, totals: Pointer, sizes: Sizes, summing: int) -> None:
        (lines, length, inner, pieces, piece_length), lane = sizes, thread() & (WARP - 1)
        for unit in range(grid_thread() >> 5, lines * pieces, grid_threads() >> 5):
            line, piece = divide(unit, pieces)
            outer, column = divide(line, inner)
            first, end = outer * length * inner + column, min((piece + 1) * piece_length, length)
            carried = totals[unit - 1] if piece and not summing else zero
            for start in range(piece * piece_length, end, WARP):
                inside, at = start + lane < end, first + (start + lane) * inner
                own = zero + x[at] if inside else zero
                for shift in range(5):
                    earlier = shuffle(own, (lane - (1 << shift)) & (WARP - 1))
                    own = own + earlier if lane >= 1 << shift else own
                if inside and not summing:
                    out[at] = carried + own
                carried += shuffle(own, WARP - 1)
            if summing and lane == 0:
                totals[unit] = carried

    pointers = f"*{dtype} *{dtype} *float64" if floats else f"*int64 *{dtype} *int64"
    return Program(kernel, pointers, "int64[5] int64")


def _add_up_along(gpu: Gpu, out: Array, x: Array) -> None:
    """A few long lines are cut into pieces, so that every warp has one."""
    (outer, length, inner), program = x.shape, running_sum(stored(x.dtype))
    lines, warps = outer * inner, gpu.most_blocks * gpu.block // WARP
    pieces = max(min(warps // lines, length // _SHORTEST_PIECE), 1)
    sizes, totals = (lines, length, inner, pieces, -(-length // pieces)), None
    threads = min(lines * pieces * WARP, gpu.block)
    blocks = min(-(-lines * pieces * WARP // threads), gpu.most_blocks)
    if pieces > 1:
        totals = planned((lines, pieces, 1), np.float64 if x.dtype.kind == "f" else np.int64)
        gpu.launch(program, blocks, threads, out, x, totals, sizes, True)
        _add_up_along(gpu, totals, totals)
    gpu.launch(program, blocks, threads, out, x, totals, sizes, False)


@variant("reductions", "reduce")
@variant("any_dtype_reductions", "widen")
def _reduce(gpu: Gpu, launch: Launch) -> None:
    (out, x, center, *_), settings = (*launch.operands, None), launch.settings
    reduce_into(gpu, _KINDS[settings.kind], out, x, settings.axes, center, settings.divisor)


@variant("reductions", "find")
def _find(gpu: Gpu, launch: Launch) -> None:
    out, x, wanted = launch.operands
    reduce_into(gpu, "find", out, x, 2, wanted)


@variant("any_dtype_reductions", "reduce")
def _reduce_middle(gpu: Gpu, launch: Launch) -> None:
    (out, x), kind = launch.operands, _KINDS[launch.settings.kind]
    outer, _, inner = x.shape
    if kind == "running_sum" and x.size:
        _add_up_along(gpu, out, x)
    elif kind.startswith("arg"):
        reduce_into(gpu, kind[3:], wanted := planned((outer, inner), x.dtype), x, 2)
        reduce_into(gpu, "find", out, x, 2, wanted)
    elif x.size:
        reduce_into(gpu, kind, out, x, 2)
