"""Variances and norms, and the slow, safe way to one for extreme values."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...launchers.variance import spread
from ...launchers.views import reshape
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes, Strides
from ..common.axes import columns, kept_and_reduced
from ..common.formulas import larger
from ..common.lanes import fill, lanes, width_for
from ..common.rows import MOST_WARPS, is_long, launch_rows, team
from ..language import (
    SIMULATED,
    WARP,
    Program,
    device_function,
    low_word,
    maths,
    offset_of,
    registers,
    shared,
    specialised,
    stored,
)
from ..runtime.gpu import Gpu, gpu_call, launcher, results_of, variant

# The rows that a team keeps in registers. A thread has at most 32 elements.
_SHORTEST_HELD, _LONGEST_HELD = WARP // 2, 2048 if SIMULATED else 8192

# A run of elements: the first one's place, their count, and the shape and strides of their axes.
Line = tuple[int, int, Sizes, Strides]


@device_function
def _kahan_add(total: Real, error: Real, term: Real) -> tuple[Real, Real]:
    """A long sum stays accurate this way without float64, which is slow on most GPUs."""
    corrected = term - error
    new_total = total + corrected
    return new_total, (new_total - total) - corrected


@functools.cache
def trust(dtype: str) -> DeviceFunction:
    """A device function that says whether a quick mean and variance are right, as on the CPU."""
    real, exponent = np.dtype(dtype).type, 80 if dtype == "float32" else 800
    least, most, off_center = real(2.0**-exponent), real(2.0**exponent), real(65536)
    return device_function(
        lambda mean, variance: least < variance < most and mean * mean < variance * off_center
    )


@functools.cache
def rescaling(dtype: str, whole_block: bool) -> DeviceFunction:
    """A device function that a whole team calls. It gives the zoom, the center, the residual and
    the zoomed sum of squares. The zoom is zero if the elements are all zero or not all finite.
    """
    real, (place, total, largest) = np.dtype(dtype).type, team(whole_block)
    zero, half, one, two, infinity = real(0), real(0.5), real(1), real(2), real(math.inf)
    least = real(np.finfo(dtype).smallest_normal)
    most = one / least

    @device_function
    def sums(
        x: Pointer, line: Line, zoom: Real, center: Real, scratch: Pointer
    ) -> tuple[Real, ...]:
        (first, count, shape, steps), (_, _, member, size) = line, place()
        distances = squares = distances_error = squares_error = zero
        for at in range(member, count, size):
            distance = x[first + offset_of(at, shape, steps)] * zoom - center
            distances, distances_error = _kahan_add(distances, distances_error, distance)
            squares, squares_error = _kahan_add(squares, squares_error, distance * distance)
        return total(distances, scratch), total(squares, scratch)

    @device_function
    def find_scaling(
        x: Pointer, line: Line, centered: int, eps: Real, scratch: Pointer
    ) -> tuple[Real, ...]:
        (first, count, shape, steps), (_, _, member, size) = line, place()
        top = zoom = center = residual = squares = zero
        for at in range(member, count, size):
            top = larger(top, abs(x[first + offset_of(at, shape, steps)]))
        top = largest(top, scratch)
        if zero < top < infinity:
            top, zoom = larger(top, maths.sqrt(eps)), one
            while top * zoom > one and zoom > least:
                zoom *= half
            while top * zoom < half and zoom < most:
                zoom *= two
            distances = zero
            # Each round corrects the last one's rounding error.
            for _ in range(3 if centered else 1):
                center += distances / real(count)
                distances, squares = sums(x, line, zoom, center, scratch)
            residual = distances / real(count) if centered else zero
            squares = larger(squares - residual * distances, zero)
            if squares == zero:  # epsilon is all there is, so it must not be zoomed away
                center, residual, zoom = center / zoom, residual / zoom, one
        return zoom, center, residual, squares

    return find_scaling


@functools.cache
def _concluding(dtype: str, whole_block: bool) -> DeviceFunction:
    """A device function that a whole team calls with a quick result, to check it and write it."""
    real, place = np.dtype(dtype).type, team(whole_block).place
    zero, one = real(0), real(1)
    trusted, find_scaling = trust(dtype), rescaling(dtype, whole_block)

    @device_function
    def conclude(
        arrays: Any, at: int, line: Line, quick: Any, options: Any, scratch: Pointer
    ) -> None:
        (out, scalings, x), (center, variance) = arrays, quick
        results, centered, root, divisor, eps = options
        zoom, residual, member = one, zero, place()[2]
        if not trusted(center, variance + eps):
            found = find_scaling(x, line, centered, eps, scratch)
            if found[0] != zero:
                zoom, center, residual = found[0], found[1], found[2]
                variance = found[3] / divisor
        if member == 0:
            out[at] = (maths.sqrt(variance) if root else variance / zoom) / zoom
        if member == 0 and centered:
            scalings[at], scalings[results + at] = zoom, center
            scalings[2 * results + at] = residual
            scalings[3 * results + at] = maths.sqrt(variance + eps * zoom * zoom)

    return conclude


@specialised
def finish(dtype: str, kept_rank: int, reduced_rank: int, whole_block: bool) -> Program:
    real, place = np.dtype(dtype).type, team(whole_block).place
    conclude = _concluding(dtype, whole_block)

    def kernel(
        out: Pointer,
        scalings: Pointer,
        x: Pointer,
        variances: Pointer,
        means: Pointer,
        divisor: Real,
        eps: Real,
        sizes: Sizes,
        kept: Sizes,
        kept_steps: Strides,
        reduced: Sizes,
        reduced_steps: Strides,
    ) -> None:
        scratch, (start, stride, _, _) = shared(real, MOST_WARPS), place()
        results, count, centered, root = sizes
        options = results, centered, root, divisor, eps
        for at in range(start, results, stride):
            quick = means[at] if centered else real(0), variances[at]
            line = offset_of(at, kept, kept_steps), count, reduced, reduced_steps
            conclude((out, scalings, x), at, line, quick, options, scratch)

    shapes = f"int64[{kept_rank}] " * 2 + f"int64[{reduced_rank}] " * 2
    return Program(kernel, f"*{dtype} " * 5, dtype, dtype, "int64[4]", shapes)


@specialised
def spread_of_rows(dtype: str, whole_block: bool, width: int, held: int) -> Program:
    """Each thread keeps `held` of its team's row, from the mean to the distances from it."""
    real, (place, total, _) = np.dtype(dtype).type, team(whole_block)
    conclude, read, parts = _concluding(dtype, whole_block), lanes(width).read, held // width
    zero = real(0)

    def kernel(out: Pointer, scalings: Pointer, x: Pointer, divisor: Real, sizes: Sizes) -> None:
        scratch, own = shared(real, MOST_WARPS), registers(real, held)
        (start, stride, member, size), (rows, count, root) = place(), sizes
        for row in range(start, rows, stride):
            fill(own, held, zero)
            for part in range(parts):
                at = low_word((part * size + member) * width)
                if at < low_word(count):
                    values = read(x, row * count + at)
                    for lane in range(width):
                        own[part * width + lane] = values[lane]
            summed = squares = zero
            for item in range(held):
                summed += own[item]
            mean = total(summed, scratch) / real(count)
            for part in range(parts):
                if low_word((part * size + member) * width) < low_word(count):
                    for lane in range(width):
                        distance = own[part * width + lane] - mean
                        squares += distance * distance
            quick = mean, total(squares, scratch) / divisor
            line, options = (row * count, count, (count,), (1,)), (rows, 1, root, divisor, zero)
            conclude((out, scalings, x), row, line, quick, options, scratch)

    return Program(kernel, f"*{dtype} " * 3, dtype, "int64[3]")


@gpu_call(writes=2)
def _spread_rows(
    gpu: Gpu, out: Array, scalings: Array, x: Array, divisor: float, root: bool
) -> None:
    rows, count = x.shape
    held = max(1 << (-(-count // (gpu.block if is_long(count) else WARP)) - 1).bit_length(), 4)
    program = spread_of_rows(stored(x.dtype), is_long(count), width_for(gpu, x, most=4), held)
    launch_rows(gpu, program, rows, count, out, scalings, x, divisor, (rows, count, root))


@launcher("var")
def _spread(x: Array, axes: tuple[int, ...], keepdims: bool, divisor: float, root: bool) -> Any:
    """One pass, for rows that a team can hold."""
    count = math.prod(x.shape[axis] for axis in axes)
    are_last = sorted(axes) == list(range(x.ndim - len(axes), x.ndim))
    if not (x.size and x.contiguous and are_last and x.dtype.kind == "f"):
        return NotImplemented
    if not _SHORTEST_HELD <= count <= _LONGEST_HELD:
        return NotImplemented
    out, scalings = results_of(spread, x, axes, keepdims, divisor, root)
    _spread_rows(out, scalings, reshape(x, (out.size, count)), divisor, root)
    return out, scalings


@variant("variance", "finish")
def _finish(gpu: Gpu, launch: Launch) -> None:
    out, _, x, _, means = launch.operands
    settings = launch.settings
    kept, reduced = kept_and_reduced(x, settings.axes)
    count = math.prod(size for size, _ in reduced)
    program = finish(stored(x.dtype), len(kept), len(reduced), is_long(count))
    sizes = out.size, count, means is not None, settings.takes_root
    arguments = *launch.operands, settings.divisor, settings.eps, sizes
    launch_rows(
        gpu, program, out.size, max(count, 1), *arguments, *columns(kept), *columns(reduced)
    )
