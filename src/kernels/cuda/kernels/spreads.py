"""The last step of a variance or a norm, and the slow, safe way to one for extreme values."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.launch import Launch
from ..language import Program, device_function, maths, offset_of, shared, specialised
from ..runtime.gpu import Gpu, variant
from .axes import columns, kept_and_reduced
from .formulas import larger
from .rows import MOST_WARPS, is_long, launch_rows, team


@device_function
def _kahan_add(total: Any, error: Any, term: Any) -> Any:
    """A long sum stays accurate this way without float64, which is slow on most GPUs."""
    corrected = term - error
    new_total = total + corrected
    return new_total, (new_total - total) - corrected


@functools.cache
def trust(dtype: str) -> Any:
    """A device function that says whether a quick mean and variance are right, as on the CPU."""
    real, exponent = np.dtype(dtype).type, 80 if dtype == "float32" else 800
    least, most, off_center = real(2.0**-exponent), real(2.0**exponent), real(65536)
    return device_function(
        lambda mean, variance: least < variance < most and mean * mean < variance * off_center
    )


@functools.cache
def rescaling(dtype: str, whole_block: bool) -> Any:
    """A device function that a whole team calls. It gives the zoom, the center, the residual and
    the zoomed sum of squares. The zoom is zero if the elements are all zero or not all finite.
    """
    real, (place, total, largest) = np.dtype(dtype).type, team(whole_block)
    zero, half, one, two, infinity = real(0), real(0.5), real(1), real(2), real(math.inf)
    least = real(np.finfo(dtype).smallest_normal)
    most = one / least

    @device_function
    def sums(x: Any, line: Any, zoom: Any, center: Any, scratch: Any) -> Any:
        (first, count, shape, steps), (_, _, member, size) = line, place()
        plain = squares = plain_error = squares_error = zero
        for at in range(member, count, size):
            distance = x[first + offset_of(at, shape, steps)] * zoom - center
            plain, plain_error = _kahan_add(plain, plain_error, distance)
            squares, squares_error = _kahan_add(squares, squares_error, distance * distance)
        return total(plain, scratch), total(squares, scratch)

    @device_function
    def find_scaling(x: Any, line: Any, centered: int, eps: Any, scratch: Any) -> Any:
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
            plain = zero
            for _ in range(3 if centered else 1):  # each round mends the last one's rounding
                center += plain / real(count)
                plain, squares = sums(x, line, zoom, center, scratch)
            residual = plain / real(count) if centered else zero
            squares = larger(squares - residual * plain, zero)
            if squares == zero:  # epsilon is all there is, so it must not be zoomed away
                center, residual, zoom = center / zoom, residual / zoom, one
        return zoom, center, residual, squares

    return find_scaling


@specialised
def finish(dtype: str, kept_rank: int, reduced_rank: int, whole_block: bool) -> Program:
    real, place = np.dtype(dtype).type, team(whole_block).place
    zero, one = real(0), real(1)
    trusted, find_scaling = trust(dtype), rescaling(dtype, whole_block)

    def kernel(
        out: Any,
        scalings: Any,
        x: Any,
        variances: Any,
        means: Any,
        divisor: Any,
        eps: Any,
        sizes: Any,
        kept: Any,
        kept_steps: Any,
        reduced: Any,
        reduced_steps: Any,
    ) -> None:
        scratch, (start, stride, member, _) = shared(real, MOST_WARPS), place()
        results, count, centered, root = sizes
        for at in range(start, results, stride):
            zoom, residual, variance = one, zero, variances[at]
            center = means[at] if centered else zero
            if not trusted(center, variance + eps):
                line = offset_of(at, kept, kept_steps), count, reduced, reduced_steps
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

    shapes = f"int64[{kept_rank}] " * 2 + f"int64[{reduced_rank}] " * 2
    return Program(kernel, f"*{dtype} " * 5, dtype, dtype, "int64[4]", shapes)


@variant("spreads", "finish")
def _finish(gpu: Gpu, launch: Launch) -> None:
    out, _, x, _, means = launch.operands
    (axes, root, *_), (divisor, eps, *_) = launch.ints, launch.reals
    kept, reduced = kept_and_reduced(x, axes)
    count = math.prod(size for size, _ in reduced)
    program = finish(x.dtype.name, len(kept), len(reduced), is_long(count))
    sizes = out.size, count, means is not None, root
    arguments = *launch.operands, divisor, eps, sizes, *columns(kept), *columns(reduced)
    launch_rows(gpu, program, out.size, max(count, 1), *arguments)
