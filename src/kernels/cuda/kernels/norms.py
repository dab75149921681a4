"""Layer and RMS normalisation of rows of any length, which it reads several times."""

from __future__ import annotations

import functools

import numpy as np

from ...arrays.launch import Launch
from ...arrays.planning import planned
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes
from ..common.lanes import FOLDING_ROOM, fill, lanes, own_columns, sums_writer, walk_for, width_for
from ..common.rows import MOST_WARPS, is_long, launch_rows, team
from ..language import (
    Program,
    device_function,
    fence,
    load4,
    maths,
    registers,
    shared,
    specialised,
    stored,
)
from ..runtime.gpu import Gpu, variant
from .variance import rescaling, trust


@device_function
def standardized(value: Real, moments: tuple[Real, ...]) -> Real:
    zoom, center, residual, scale = moments
    return (value * zoom - center - residual) * scale


@functools.cache
def settling(dtype: str, whole_block: bool) -> DeviceFunction:
    """A device function that a whole team calls, for the moments that `standardized` takes.

    It reads the row again only if the quick mean and variance cannot be trusted.
    """
    real, total = np.dtype(dtype).type, team(whole_block).total
    zero, one, trusted, find_scaling = real(0), real(1), trust(dtype), rescaling(dtype, whole_block)

    @device_function
    def settle(
        x: Pointer,
        first: int,
        count: int,
        centered: int,
        eps: Real,
        scratch: Pointer,
        mean: Real,
        variance: Real,
    ) -> tuple[Real, ...]:
        zoom, residual = one, zero
        if not trusted(mean, variance + eps):
            fence()  # other members may just have written the row
            total(zero, scratch)
            found = find_scaling(x, (first, count, (count,), (1,)), centered, eps, scratch)
            if found[0] != zero:
                zoom, mean, residual = found[0], found[1], found[2]
                variance = found[3] / real(count)
        return zoom, mean, residual, one / maths.sqrt(variance + eps * zoom * zoom)

    return settle


@specialised
def normalization(dtype: str, backward: bool, whole_block: bool, width: int) -> Program:
    """Backward, it leaves each row's four moments in `extra`. Forward, that is the bias."""
    real, (place, total, _) = np.dtype(dtype).type, team(whole_block)
    zero, (read, write, _), settle = real(0), lanes(width), settling(dtype, whole_block)

    @device_function
    def moments_of(
        x: Pointer, first: int, count: int, centered: int, eps: Real, scratch: Pointer
    ) -> tuple[Real, ...]:
        _, _, member, size = place()
        mean = squares = zero
        if centered:
            for column in range(member * width, count, size * width):
                values = read(x, first + column)
                for lane in range(width):
                    mean += values[lane]
            mean = total(mean, scratch) / real(count)
        for column in range(member * width, count, size * width):
            values = read(x, first + column)
            for lane in range(width):
                squares += (values[lane] - mean) * (values[lane] - mean)
        variance = total(squares, scratch) / real(count)
        moments: tuple[Real, ...] = settle(x, first, count, centered, eps, scratch, mean, variance)
        return moments

    @device_function
    def weigh(
        ups: Pointer, g: Pointer, at: int, weight: Pointer, column: int, weighted: int
    ) -> None:
        upstream = read(g, at + column)
        weights = read(weight, column) if weighted else upstream
        for lane in range(width):
            ups[lane] = upstream[lane] * weights[lane] if weighted else upstream[lane]

    def kernel(
        out: Pointer,
        x: Pointer,
        g: Pointer,
        weight: Pointer,
        extra: Pointer,
        addend: Pointer,
        eps: Real,
        sizes: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, count, x_step, g_step, centered, weighted, biased, added, addend_step = sizes
        for row in range(start, rows, stride):
            own = moments_of(x, row * x_step, count, centered, eps, scratch)
            if not backward:
                for column in range(member * width, count, size * width):
                    values, found = read(x, row * x_step + column), registers(real, width)
                    weights = read(weight, column) if weighted else values
                    biases = read(extra, column) if biased else values
                    for lane in range(width):
                        value = standardized(values[lane], own)
                        value = value * weights[lane] if weighted else value
                        found[lane] = value + biases[lane] if biased else value
                    write(out, row * count + column, found, 0)
                continue
            ups, unweighted, aligned = registers(real, width), zero, zero
            for column in range(member * width, count, size * width):
                values = read(x, row * x_step + column)
                weigh(ups, g, row * g_step, weight, column, weighted)
                for lane in range(width):
                    unweighted += ups[lane]
                    aligned += ups[lane] * standardized(values[lane], own)
            unweighted = total(unweighted, scratch) / real(count) if centered else zero
            aligned = total(aligned, scratch) / real(count)
            for column in range(member * width, count, size * width):
                values = read(x, row * x_step + column)
                weigh(ups, g, row * g_step, weight, column, weighted)
                for lane in range(width):
                    unit = standardized(values[lane], own)
                    ups[lane] = (ups[lane] - unweighted - unit * aligned) * own[3] * own[0]
                if added:
                    values = read(addend, row * addend_step + column)
                    for lane in range(width):
                        ups[lane] += values[lane]
                write(out, row * count + column, ups, 0)
            if member == 0:
                extra[4 * row], extra[4 * row + 1] = own[0], own[1]
                extra[4 * row + 2], extra[4 * row + 3] = own[2], own[3]

    return Program(kernel, f"*{dtype} " * 6, dtype, "int64[9]")


@specialised
def parameter_sums(dtype: str, width: int) -> Program:
    """The weight's and the bias's gradients, as (splits, 2, count)."""
    real, read, write_sums = np.dtype(dtype).type, lanes(width).read, sums_writer(width)
    zero, both = real(0), 2 * width

    def kernel(
        partial: Pointer, x: Pointer, g: Pointer, moments: Pointer, steps: Sizes, walk: Sizes
    ) -> None:
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, both)
        column, first, step, end, split = own_columns(walk)
        fill(sums, both, zero)
        for row in range(first, end, step):
            values, upstream = read(x, row * steps[0] + column), read(g, row * steps[1] + column)
            own = load4(moments, 4 * row)
            for lane in range(width):
                sums[lane] += upstream[lane] * standardized(values[lane], own)
                sums[width + lane] += upstream[lane]
        write_sums(partial, sums, scratch, walk, column, split)

    return Program(kernel, f"*{dtype} " * 4, "int64[2] int64[6]")


@variant("norms", "normalize")
def _normalize(gpu: Gpu, launch: Launch) -> None:
    out, x, weight, bias = operands = list(map(gpu.resident, launch.operands))
    flags = launch.settings.centered, weight is not None, bias is not None
    sizes = *x.shape, x.strides[0], 0, *flags, 0, 0
    program = normalization(stored(x.dtype), False, is_long(x.shape[1]), width_for(gpu, *operands))
    arrays = out, x, None, weight, bias, None
    launch_rows(gpu, program, *x.shape, *arrays, launch.settings.eps, sizes)


@variant("norms", "normalize_grad")
def _normalize_grad(gpu: Gpu, launch: Launch) -> None:
    out, partial, g, x, weight, addend = map(gpu.resident, launch.operands)
    width = width_for(gpu, out, g, x, weight, addend)
    moments, steps = planned((x.shape[0], 4), partial.dtype), (*x.shape, x.strides[0], g.strides[0])
    program = normalization(stored(x.dtype), True, is_long(x.shape[1]), width)
    flags = launch.settings.centered, weight is not None, 0, addend is not None
    sizes = *steps, *flags, addend.strides[0] if addend else 0
    arrays = out, x, g, weight, moments, addend
    launch_rows(gpu, program, *x.shape, *arrays, launch.settings.eps, sizes)
    if partial.size:
        walk = walk_for(gpu, x.shape[0], x.shape[1], width)._replace(splits=partial.shape[0])
        program = parameter_sums(stored(x.dtype), width)
        gpu.launch(program, *walk.grid, partial, x, g, moments, steps[2:], walk)
