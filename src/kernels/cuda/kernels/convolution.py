"""Convolution and its weight's gradient, as products whose windows are never stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.elementwise import contiguous, copy
from ...launchers.reductions import total
from ...launchers.views import permute, reshape
from ..language import (
    Program,
    block,
    device_function,
    divide,
    load4,
    registers,
    shared,
    specialised,
)
from ..runtime.gpu import Gpu, variant
from .aliases import Pointer, Sizes, Strides
from .lanes import lanes, width_for
from .tiles import Reader, Tiling, for_each_quad, matrix_reader, multiplier, store_quad, tiling_for

_SPLIT_PIXELS = 256  # a share of a weight's gradient sums at least so many
_SPLIT_THREADS = 1152  # for each processor: three rounds of as many as fit there

# An image as a matrix of pixels by taps: its pointer and strides, the shape of the pixels (batch,
# height, width), that of the taps (lines, columns, channels), its own height and width, and the
# slide. Channels are dense.
Windows = tuple[Pointer, Strides, Sizes, Sizes, Sizes, Sizes]
_WINDOWS = "int64[3] int64[3] int64[3] int64[2] int64[6]"


@device_function
def _digits(number: int, shape: Sizes) -> Sizes:
    rest, last = divide(number, shape[2])
    first, middle = divide(rest, shape[1])
    return first, middle, last


@device_function
def _counted_on(digits: Sizes, distance: int, shape: Sizes) -> Sizes:
    """For a short distance, this is far quicker than dividing."""
    first, middle, last = digits[0], digits[1], digits[2] + distance
    while last >= shape[2]:
        first, middle = (first + 1, 0) if middle + 1 == shape[1] else (first, middle + 1)
        last -= shape[2]
    return first, middle, last


@device_function
def _offset(digits: Sizes, steps: Strides) -> int:
    return digits[0] * steps[0] + digits[1] * steps[1] + digits[2] * steps[2]


@functools.cache
def _window_reader(dtype: str, by_taps: bool, wide: bool) -> Reader:
    """The depth runs `by_taps` or by pixels. Quads are of taps, and if `wide` of one pixel."""
    zero = np.dtype(dtype).type(0)

    @device_function
    def start(x: Windows, line: int, k: int) -> Any:
        return _digits(line if by_taps else k, x[2]), _digits(k if by_taps else line, x[3])

    @device_function
    def advance(x: Windows, cursor: Any, distance: int) -> Any:
        if by_taps:
            return cursor[0], _counted_on(cursor[1], distance, x[3])
        return _counted_on(cursor[0], distance, x[2]), cursor[1]

    @device_function
    def locate(windows: Windows, pixel: Sizes, tap: Sizes) -> tuple[bool, int]:
        _, steps, pixels, taps, (height, width), slide = windows
        y = pixel[1] * slide[0] - slide[2] + tap[0] * slide[4]
        x = pixel[2] * slide[1] - slide[3] + tap[1] * slide[5]
        inside = (pixel[0] < pixels[0]) & (tap[0] < taps[0])
        inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return inside, _offset((pixel[0], y, x), steps) + tap[2]

    @device_function
    def read(held: Pointer, first: int, x: Windows, cursor: Any, left: int) -> None:
        pixel, tap = cursor
        held[first] = held[first + 1] = held[first + 2] = held[first + 3] = zero
        if wide:
            inside, at = locate(x, pixel, tap)
            if inside & (left > 0):
                held[first], held[first + 1], held[first + 2], held[first + 3] = load4(x[0], at)
            return
        for lane in range(4):
            inside, at = locate(x, pixel, tap)
            if inside & (left > 0):
                held[first + lane] = x[0][at]
            tap = _counted_on(tap, 1, x[3])

    return Reader(by_taps, start, advance, read)


@specialised
def convolve(tiling: Tiling, wide: bool) -> Program:
    """A tile is pixels by output channels, and `weight` is a dense matrix of taps by those."""
    real, (dtype, height, width, span, _) = np.dtype(tiling.dtype).type, tiling
    zero, room, square, write = real(0), tiling.staging, span * span, lanes(4).write
    multiply = multiplier(tiling, _window_reader(dtype, True, wide), matrix_reader(dtype, False))

    @device_function
    def finish(target: Any, row: int, column: int, sums: Pointer, first: int) -> None:
        (out, scale, bias, addend), out_steps, addend_steps, pixels, options, top, edge = target
        outputs, has_scale, has_bias, has_addend, relu, by_fours = options
        pixel, output = _digits(top + row, pixels), edge + column
        if pixel[0] >= pixels[0] or output >= outputs:
            return
        at = _offset(pixel, out_steps) + output
        for lane in range(4):
            if output + lane < outputs:
                value = sums[first + lane]
                value = value * scale[output + lane] if has_scale else value
                value = value + bias[output + lane] if has_bias else value
                if has_addend:
                    value += addend[_offset(pixel, addend_steps) + output + lane]
                sums[first + lane] = zero if relu and value < zero else value
                if not by_fours:
                    out[at + lane] = sums[first + lane]
        if by_fours:
            write(out, at, sums, first)

    finish_all = for_each_quad(tiling, finish)

    def kernel(
        out: Pointer,
        weight: Pointer,
        scale: Pointer,
        bias: Pointer,
        addend: Pointer,
        x: Pointer,
        steps: Strides,
        pixels: Sizes,
        taps: Sizes,
        bounds: Sizes,
        slide: Sizes,
        out_steps: Strides,
        addend_steps: Strides,
        options: Sizes,
    ) -> None:
        staging, sums, outputs = shared(real, room), registers(real, square), options[0]
        down, over = divide(block(), divide(outputs + width - 1, width)[0])
        top, edge, depth = down * height, over * width, taps[0] * taps[1] * taps[2]
        filters = weight, 0, 1, outputs, outputs, options[5]
        multiply(
            sums, staging, (x, steps, pixels, taps, bounds, slide), top, filters, edge, 0, depth
        )
        arrays = out, scale, bias, addend
        finish_all(0, (sums, (arrays, out_steps, addend_steps, pixels, options, top, edge)))

    return tiling.program(kernel, f"*{dtype} " * 6, _WINDOWS, "int64[3] int64[3] int64[6]")


@specialised
def weight_gradient(tiling: Tiling, wide: bool) -> Program:
    """A tile is taps by output channels, over a share of the pixels. `g` is a matrix of those."""
    real, (dtype, height, width, span, _) = np.dtype(tiling.dtype).type, tiling
    room, square = tiling.staging, span * span
    multiply = multiplier(tiling, _window_reader(dtype, False, wide), matrix_reader(dtype, False))
    store_all = for_each_quad(tiling, store_quad)

    def kernel(
        shares: Pointer,
        g: Pointer,
        x: Pointer,
        steps: Strides,
        pixels: Sizes,
        taps: Sizes,
        bounds: Sizes,
        slide: Sizes,
        sizes: Sizes,
    ) -> None:
        staging, sums = shared(real, room), registers(real, square)
        (outputs, g_step, by_fours, share_pixels), rows = sizes, taps[0] * taps[1] * taps[2]
        rest, over = divide(block(), divide(outputs + width - 1, width)[0])
        share, down = divide(rest, divide(rows + height - 1, height)[0])
        top, edge, start = down * height, over * width, share * share_pixels
        end = min(start + share_pixels, pixels[0] * pixels[1] * pixels[2])
        windows, upstream = (
            (x, steps, pixels, taps, bounds, slide),
            (g, 0, 1, g_step, outputs, by_fours),
        )
        multiply(sums, staging, windows, top, upstream, edge, start, end)
        target = shares, (share * rows + top) * outputs + edge, outputs, 1, rows - top, by_fours
        store_all(0, (sums, (target, outputs - edge, 0)))

    return tiling.program(kernel, f"*{dtype} " * 3, _WINDOWS, "int64[4]")


def slide_of(launch: Launch) -> Sizes:
    x = launch.settings
    return x.stride_down, x.stride_across, x.top, x.left, x.dilation_down, x.dilation_across


def _windows(launch: Launch, x: Array, out: Array, window: Sizes) -> tuple[object, ...]:
    return x, x.strides[:3], out.shape[:3], (*window, x.shape[3]), x.shape[1:3], slide_of(launch)


@contextmanager
def finer_shares(gpu: Gpu, shares: Array, wanted: int) -> Iterator[Array]:
    """Room for at least `wanted` shares of a sum, which are then added up into the CPU's few."""
    count, *shape = shares.shape
    finer = planned((count * -(-wanted // count), *shape), shares.dtype)
    yield finer
    with gpu.planned():
        parts = reshape(finer, (count, -1, *shape))
        copy(finer if wanted <= count else total(parts, (1,), False), shares)


@variant("convolution", "convolve")
def _convolve(gpu: Gpu, launch: Launch) -> None:
    out, x, weight, *_, scale, bias, addend = launch.operands
    x, weight, addend = map(gpu.resident, (x, weight, addend))
    with gpu.planned():
        filters = contiguous(permute(weight, (2, 3, 1, 0)))
    shape = math.prod(out.shape[:3]), out.shape[3]
    tiling, by_fours = (
        tiling_for(x.dtype.name, *shape, gpu.processors),
        width_for(gpu, out, filters),
    )
    has = [each is not None for each in (scale, bias, addend)]
    gpu.launch(
        *(convolve(tiling, width_for(gpu, x) == 4), tiling.blocks(*shape), tiling.threads),
        *(out, filters, scale, bias, addend, *_windows(launch, x, out, weight.shape[2:])),
        *(out.strides[:3], (addend or out).strides[:3]),
        (shape[1], *has, launch.settings.relu, by_fours == 4),
    )


@variant("convolution", "weight_gradient")
def _weight_gradient(gpu: Gpu, launch: Launch) -> None:
    g, x, shares = map(gpu.resident, launch.operands[:3])
    pixels, shape = math.prod(g.shape[:3]), (math.prod(shares.shape[2:]), g.shape[3])
    with gpu.planned():
        rows = reshape(g, (pixels, shape[1]))
    most = max(pixels // _SPLIT_PIXELS, 1)
    tiling = tiling_for(x.dtype.name, *shape, gpu.processors / most)
    tiles = tiling.blocks(*shape)
    wanted = max(min(_SPLIT_THREADS * gpu.processors // (tiles * tiling.threads), most), 1)
    with finer_shares(gpu, permute(shares, (0, 3, 4, 2, 1)), wanted) as finer:
        count, by_fours = finer.shape[0], width_for(gpu, rows) == 4
        gpu.launch(
            *(weight_gradient(tiling, width_for(gpu, x) == 4), count * tiles, tiling.threads),
            *(finer, rows, *_windows(launch, x, g, shares.shape[3:])),
            (shape[1], rows.strides[0], by_fours, -(-pixels // count)),
        )
