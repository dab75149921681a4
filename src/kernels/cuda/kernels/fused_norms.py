"""Layer and RMS norms of rows that fit in registers, joined with the sums on either side."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...arrays.array import Array, empty, is_bfloat16
from ...arrays.planning import planned
from ...launchers.elementwise import cast, contiguous
from ...launchers.norms import dense_rows, sums_dtype
from ...launchers.views import subscript
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes, Strides
from ..common.lanes import fill, lanes, width_for
from ..common.rows import MOST_WARPS, team
from ..language import (
    WARP,
    Program,
    device_function,
    divide,
    registers,
    shared,
    specialised,
    stored,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, launcher
from .norms import settling, standardized
from .reductions import reduce_into

_MOST_THREADS = 256
# What a thread may hold of a row, if that has whole runs of four and if not. More would spill.
_MOST_BYTES, _MOST_SINGLE_ELEMENTS = 128, 8
# Backward, each team writes its own sums for the parameters, so there should be few teams.
_FEWEST_ROWS, _RESIDENT_THREADS = 4, 640  # for a team, and for a processor


class Share(NamedTuple):
    """Each member of a row's team holds `pieces` runs of `width` elements."""

    whole_block: bool
    width: int
    pieces: int


class _Holding(NamedTuple):
    """Device functions on a member's registers. Beyond the row's end, those are zero."""

    load: DeviceFunction  # (registers, x, the row's first place, its length)
    add: DeviceFunction  # likewise
    store: DeviceFunction  # likewise
    # The same, and then (centered, eps, scratch), for a row that is loaded. It gives the moments.
    standardize: DeviceFunction


@functools.cache
def _holding(dtype: str, share: Share) -> _Holding:
    real, (whole_block, width, pieces) = np.dtype(dtype).type, share
    zero, (read, write, _), (place, total, _) = real(0), lanes(width), team(whole_block)
    settle, held = settling(dtype, whole_block), width * pieces

    @device_function
    def column_of(piece: int) -> int:
        _, _, member, size = place()
        return int((piece * size + member) * width)

    def reading(adds: bool) -> DeviceFunction:
        @device_function
        def take(own: Pointer, x: Pointer, first: int, count: int) -> None:
            for piece in range(pieces):
                is_inside = column_of(piece) < count
                # With no branch around them, all the loads are in flight at once.
                values = read(x, first + (column_of(piece) if is_inside else 0))
                for lane in range(width):
                    at = piece * width + lane
                    value = own[at] + values[lane] if adds else values[lane]
                    own[at] = value if is_inside else zero

        return take

    @device_function
    def store(own: Pointer, out: Pointer, first: int, count: int) -> None:
        for piece in range(pieces):
            if column_of(piece) < count:
                write(out, first + column_of(piece), own, piece * width)

    @device_function
    def standardize(
        own: Pointer, x: Pointer, first: int, count: int, centered: int, eps: Real, scratch: Pointer
    ) -> Any:
        mean = squares = zero
        if centered:
            for at in range(held):
                mean += own[at]
            mean = total(mean, scratch) / real(count)
        for at in range(held):
            distance = own[at] - mean if column_of(at // width) < count else zero
            squares += distance * distance
        variance = total(squares, scratch) / real(count)
        moments = settle(x, first, count, centered, eps, scratch, mean, variance)
        for at in range(held):
            own[at] = standardized(own[at], moments) if column_of(at // width) < count else zero
        return moments

    return _Holding(reading(False), reading(True), store, standardize)


@specialised
def held_norm(dtype: str, share: Share, added: bool) -> Program:
    """The norm of `whole`. If `added`, that is first set to `x + branch`, and otherwise is `x`."""
    real, place = np.dtype(dtype).type, team(share.whole_block).place
    (load, add, store, standardize), held = _holding(dtype, share), share.width * share.pieces

    def kernel(
        out: Pointer,
        whole: Pointer,
        x: Pointer,
        branch: Pointer,
        weight: Pointer,
        bias: Pointer,
        eps: Real,
        sizes: Sizes,
        steps: Strides,
    ) -> None:
        scratch, (start, stride, _, _) = shared(real, MOST_WARPS), place()
        values, weights = registers(real, held), registers(real, held)
        rows, count, centered, weighted, biased = sizes
        for row in range(start, rows, stride):
            load(values, x, row * steps[1], count)
            if added:
                add(values, branch, row * steps[2], count)
                store(values, whole, row * steps[0], count)
            standardize(values, whole, row * steps[0], count, centered, eps, scratch)
            if weighted:
                load(weights, weight, 0, count)
                for at in range(held):
                    values[at] *= weights[at]
            if biased:
                add(values, bias, 0, count)
            store(values, out, row * count, count)

    parameters = f"*{dtype} " * 6, dtype, "int64[5] int64[3]"
    return Program(kernel, *parameters, most_threads=_MOST_THREADS, least_blocks=1)


@specialised
def held_norm_grad(dtype: str, share: Share, terms: int, sums: int) -> Program:
    """The upstream gradient is the sum of so many `terms`. `copy` may get the result as well.

    `partial` is (teams, sums, columns), for the weight's gradient and then the bias's.
    """
    real, (place, total, _) = np.dtype(dtype).type, team(share.whole_block)
    (load, add, store, standardize), held = _holding(dtype, share), share.width * share.pieces
    zero = real(0)

    def kernel(
        out: Pointer,
        copy: Pointer,
        partial: Pointer,
        weight: Pointer,
        x: Pointer,
        addend: Pointer,
        g: Pointer,
        second: Pointer,
        third: Pointer,
        eps: Real,
        sizes: Sizes,
        steps: Strides,
    ) -> None:
        scratch, (start, stride, _, _) = shared(real, MOST_WARPS), place()
        units, ups, weights = registers(real, held), registers(real, held), registers(real, held)
        by_weight, by_bias = registers(real, held), registers(real, held)
        rows, count, centered, weighted, added, copied = sizes
        fill(by_weight, held, zero)
        fill(by_bias, held, zero)
        each = divide(rows + stride - 1, stride)[0]  # neighbours, in the order of the CPU's sums
        for row in range(start * each, min((start + 1) * each, rows)):
            load(units, x, row * steps[0], count)
            load(ups, g, row * steps[2], count)
            if terms > 1:
                add(ups, second, row * steps[3], count)
            if terms > 2:
                add(ups, third, row * steps[4], count)
            found = standardize(units, x, row * steps[0], count, centered, eps, scratch)
            for at in range(held):
                by_weight[at] += ups[at] * units[at]
                by_bias[at] += ups[at]
            if weighted:
                load(weights, weight, 0, count)
                for at in range(held):
                    ups[at] *= weights[at]
            level = aligned = zero
            for at in range(held):
                level += ups[at]
                aligned += ups[at] * units[at]
            level = total(level, scratch) / real(count) if centered else zero
            aligned = total(aligned, scratch) / real(count)
            for at in range(held):
                ups[at] = (ups[at] - level - units[at] * aligned) * found[3] * found[0]
            if added:
                add(ups, addend, row * steps[1], count)
            store(ups, out, row * count, count)
            if copied:
                store(ups, copy, row * count, count)
        if sums > 0:
            store(by_weight, partial, start * sums * count, count)
        if sums > 1:
            store(by_bias, partial, (start * sums + 1) * count, count)

    parameters = f"*{dtype} " * 9, dtype, "int64[6] int64[5]"
    return Program(kernel, *parameters, most_threads=_MOST_THREADS, least_blocks=1)


def _fits(x: Array) -> bool:
    most = _MOST_SINGLE_ELEMENTS if x.shape[-1] % 4 else _MOST_BYTES // sums_dtype(x).itemsize
    return x.size > 0 and x.shape[-1] <= most * _MOST_THREADS


def _share_for(gpu: Gpu, *arrays: Array | None) -> tuple[Share, int]:
    """With the size of a team. The first array has the rows."""
    assert arrays[0]
    runs = arrays[0].shape[1] // (width := width_for(gpu, *arrays))
    pieces = 1 << ((runs - 1) // gpu.block).bit_length()
    size = -(-runs // (pieces * WARP)) * WARP
    return Share(size > WARP, width, pieces), size


def _grid(gpu: Gpu, teams: int, size: int) -> tuple[int, int]:
    together = 1 if size > WARP else min(gpu.block // WARP, teams)
    return -(-teams // together), together * size


def _steps(*arrays: Array | None) -> list[int]:
    return [x.strides[0] if x else 0 for x in arrays]


@gpu_call(writes=2)
def _forward(
    gpu: Gpu,
    out: Array,
    total: Array | None,
    x: Array,
    branch: Array | None,
    weight: Array | None,
    bias: Array | None,
    centered: bool,
    eps: float,
) -> None:
    arrays = out, total, x, branch, weight, bias
    share, size = _share_for(gpu, *arrays)
    program = held_norm(stored(x.dtype), share, branch is not None)
    gpu.launch(
        program,
        *_grid(gpu, min(x.shape[0], gpu.most_blocks * gpu.block // size), size),
        *(out, total or x, x, branch, weight, bias, eps),
        (*x.shape, centered, weight is not None, bias is not None),
        _steps(total or x, x, branch),
        work=Work(program.name, bytes_of(*arrays)),
    )


@gpu_call(writes=3)
def _backward(
    gpu: Gpu,
    out: Array,
    copy: Array | None,
    sums: Array,
    weight: Array | None,
    x: Array,
    addend: Array | None,
    g: Array,
    second: Array | None,
    third: Array | None,
    centered: bool,
    eps: float,
) -> None:
    inputs, terms = (x, addend, g, second, third), 1 + bool(second) + bool(third)
    share, size = _share_for(gpu, out, copy, weight, *inputs)
    teams = min(-(-x.shape[0] // _FEWEST_ROWS), gpu.processors * _RESIDENT_THREADS // size)
    blocks, threads = _grid(gpu, teams, size)
    partial = planned((blocks * threads // size, sums.size), sums.dtype)
    gpu.launch(
        held_norm_grad(stored(x.dtype), share, terms, sums.shape[0]),
        *(blocks, threads, out, copy, partial if sums.size else None, weight, *inputs, eps),
        (*x.shape, centered, weight is not None, addend is not None, copy is not None),
        _steps(*inputs),
    )
    reduce_into(gpu, "sum", sums, partial, 1)


def _rows(*arrays: Array | None) -> list[Array | None]:
    return [each and dense_rows(each) for each in arrays]


def _vector(parameter: Array | None, x: Array) -> Array | None:
    if parameter and not (is_bfloat16(parameter.dtype) and stored(x.dtype) == "float32"):
        parameter = cast(parameter, sums_dtype(x))
    return parameter and contiguous(parameter)


@launcher("norm_of_sum")
def _norm_of_sum(
    x: Array,
    branch: Array | None,
    weight: Array | None,
    bias: Array | None,
    centered: bool,
    eps: float,
    dtype: DTypeLike | None = None,
) -> Any:
    if not _fits(x):
        return NotImplemented
    out = empty(x.shape, x.dtype if dtype is None else dtype)
    total = branch and empty(x.shape, sums_dtype(x))
    vectors = _vector(weight, x), _vector(bias, x)
    given: Any = *_rows(out, total, x, branch), *vectors, centered, eps
    _forward(*given)
    return (out, total) if total else out


@launcher("norm_grad_of_sum")
def _norm_grad_of_sum(
    addend: Array | None,
    g: Array,
    second: Array | None,
    third: Array | None,
    x: Array,
    weight: Array | None,
    centered: bool,
    eps: float,
    sums: int,
    copies: bool,
    dtype: DTypeLike | None = None,
    copy_dtype: DTypeLike | None = None,
) -> Any:
    if not _fits(x):
        return NotImplemented
    wide = sums_dtype(x)
    out, totals = empty(x.shape, wide if dtype is None else dtype), empty((sums, x.shape[-1]), wide)
    copy = None
    if copies and copy_dtype is not None and is_bfloat16(copy_dtype) != is_bfloat16(out.dtype):
        copy = empty(x.shape, copy_dtype)
    inputs = _vector(weight, x), *_rows(x, addend, g, second, third)
    given: Any = *_rows(out, copy), totals, *inputs, centered, eps
    _backward(*given)
    return out, copy or out, *[subscript(totals, (at,)) for at in range(sums)]


@launcher("layer_norm")
@launcher("rms_norm")
def _norm(x: Array, weight: Array | None, bias: Array | None, **options: Any) -> Any:
    return _norm_of_sum(x, None, weight, bias, **options)


@launcher("add_rows_grad")
def _add_norm_grad(
    addend: Array | None, g: Array, x: Array, weight: Array | None, **options: Any
) -> Any:
    made = _norm_grad_of_sum(addend, g, None, None, x, weight, sums=2, copies=False, **options)
    return made if made is NotImplemented else (made[0], *made[2:])


@launcher("layer_norm_grad")
@launcher("rms_norm_grad")
def _norm_grad(g: Array, x: Array, weight: Array | None, **options: Any) -> Any:
    return _add_norm_grad(None, g, x, weight, **options)
