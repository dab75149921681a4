"""Layer and RMS normalisation."""

from __future__ import annotations

import numpy as np

from ...arrays.launch import Launch
from ...arrays.planning import planned
from ..language import (
    Program,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    load4,
    maths,
    shared,
    specialised,
)
from ..runtime.gpu import Gpu, variant
from .aliases import Pointer, Real, Sizes
from .rows import MOST_WARPS, is_long, launch_rows, team
from .spreads import rescaling, trust


@device_function
def _standardized(value: Real, moments: tuple[Real, ...]) -> Real:
    zoom, center, residual, scale = moments
    return (value * zoom - center - residual) * scale


@specialised
def normalization(dtype: str, backward: bool, whole_block: bool) -> Program:
    """Backward, it leaves each row's four moments in `extra`. Forward, that is the bias."""
    real, (place, total, _) = np.dtype(dtype).type, team(whole_block)
    zero, one = real(0), real(1)
    trusted, find_scaling = trust(dtype), rescaling(dtype, whole_block)

    @device_function
    def moments(
        x: Pointer, first: int, count: int, centered: int, eps: Real, scratch: Pointer
    ) -> tuple[Real, ...]:
        _, _, member, size = place()
        mean = squares = zero
        if centered:
            for column in range(member, count, size):
                mean += x[first + column]
            mean = total(mean, scratch) / real(count)
        for column in range(member, count, size):
            squares += (x[first + column] - mean) * (x[first + column] - mean)
        zoom, residual, variance = one, zero, total(squares, scratch) / real(count)
        if not trusted(mean, variance + eps):
            found = find_scaling(x, (first, count, (count,), (1,)), centered, eps, scratch)
            if found[0] != zero:
                zoom, mean, residual = found[0], found[1], found[2]
                variance = found[3] / real(count)
        return zoom, mean, residual, one / maths.sqrt(variance + eps * zoom * zoom)

    def forward(
        out: Pointer,
        x: Pointer,
        g: Pointer,
        weight: Pointer,
        extra: Pointer,
        eps: Real,
        sizes: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, count, x_step, _, centered, weighted, biased = sizes
        for row in range(start, rows, stride):
            own = moments(x, row * x_step, count, centered, eps, scratch)
            for column in range(member, count, size):
                value = _standardized(x[row * x_step + column], own)
                value = value * weight[column] if weighted else value
                out[row * count + column] = value + extra[column] if biased else value

    def pull_back(
        out: Pointer,
        x: Pointer,
        g: Pointer,
        weight: Pointer,
        extra: Pointer,
        eps: Real,
        sizes: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, count, x_step, g_step, centered, weighted, _ = sizes
        for row in range(start, rows, stride):
            own = moments(x, row * x_step, count, centered, eps, scratch)
            unweighted = aligned = zero
            for column in range(member, count, size):
                up = g[row * g_step + column] * (weight[column] if weighted else one)
                unweighted += up
                aligned += up * _standardized(x[row * x_step + column], own)
            unweighted = total(unweighted, scratch) / real(count) if centered else zero
            aligned = total(aligned, scratch) / real(count)
            for column in range(member, count, size):
                up = g[row * g_step + column] * (weight[column] if weighted else one)
                unit = _standardized(x[row * x_step + column], own)
                out[row * count + column] = (up - unweighted - unit * aligned) * own[3] * own[0]
            if member == 0:
                extra[4 * row], extra[4 * row + 1] = own[0], own[1]
                extra[4 * row + 2], extra[4 * row + 3] = own[2], own[3]

    return Program(pull_back if backward else forward, f"*{dtype} " * 5, dtype, "int64[7]")


@specialised
def parameter_sums(dtype: str) -> Program:
    """The weight's and the bias's gradients over each chunk of the rows, as (chunks, 2, count)."""
    zero = np.dtype(dtype).type(0)

    def kernel(partial: Pointer, x: Pointer, g: Pointer, moments: Pointer, sizes: Sizes) -> None:
        rows, count, x_step, g_step, chunks = sizes
        for index in range(grid_thread(), chunks * count, grid_threads()):
            chunk, column = divide(index, count)
            by_weight = by_bias = zero
            for row in range(chunk, rows, chunks):
                up = g[row * g_step + column]
                unit = _standardized(x[row * x_step + column], load4(moments, 4 * row))
                by_weight, by_bias = by_weight + up * unit, by_bias + up
            partial[2 * chunk * count + column] = by_weight
            partial[(2 * chunk + 1) * count + column] = by_bias

    return Program(kernel, f"*{dtype} " * 4, "int64[5]")


@variant("norms", "normalize")
def _normalize(gpu: Gpu, launch: Launch) -> None:
    out, x, weight, bias = launch.operands
    sizes = (
        *x.shape,
        x.strides[0],
        0,
        launch.settings.centered,
        weight is not None,
        bias is not None,
    )
    program = normalization(x.dtype.name, False, is_long(x.shape[1]))
    launch_rows(gpu, program, *x.shape, out, x, None, weight, bias, launch.settings.eps, sizes)


@variant("norms", "normalize_grad")
def _normalize_grad(gpu: Gpu, launch: Launch) -> None:
    out, partial, g, x, weight = launch.operands
    moments, steps = planned((x.shape[0], 4), x.dtype), (*x.shape, x.strides[0], g.strides[0])
    program = normalization(x.dtype.name, True, is_long(x.shape[1]))
    sizes = *steps, launch.settings.centered, weight is not None, 0
    launch_rows(gpu, program, *x.shape, out, x, g, weight, moments, launch.settings.eps, sizes)
    operands = partial, x, g, moments, (*steps, partial.shape[0])
    gpu.launch_over(parameter_sums(x.dtype.name), partial.size // 2, *operands)
