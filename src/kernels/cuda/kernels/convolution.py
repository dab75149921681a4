"""Convolution and its gradients, as products whose windows are never stored.

One launch does all the groups: neighbouring blocks take the same tile of different groups.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.array import Array, empty, is_bfloat16
from ...arrays.planning import planned
from ...launchers.convolution import ConvolutionKernels, Epilogue, is_depthwise, pixels_first
from ...launchers.elementwise import contiguous
from ...launchers.pooling import Slides, channels_last
from ...launchers.views import permute, reshape
from ..common.aliases import Pointer, Sizes, Strides
from ..common.lanes import lanes, width_for
from ..common.tiles import (
    Reader,
    Tiling,
    for_each_quad,
    matrix_reader,
    multiplier,
    store_quad,
    tiling_for,
)
from ..language import (
    Program,
    block,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    load4,
    registers,
    shared,
    specialised,
    stored,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call
from . import depthwise
from .depthwise import add_up, slide_of
from .products import fused_product

_SPLIT_PIXELS = 256  # a share of a weight's gradient sums at least so many
_SPLIT_THREADS = 1152  # for each processor: three rounds of as many as fit there

# An image as a matrix of pixels by taps: its pointer and strides, the shape of the pixels (batch,
# height, width), that of the taps (lines, columns, channels), its own height and width with the
# group's first channel, and the slide. Channels are dense.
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
        _, steps, pixels, taps, (height, width, first), slide = windows
        y = pixel[1] * slide[0] - slide[2] + tap[0] * slide[4]
        x = pixel[2] * slide[1] - slide[3] + tap[1] * slide[5]
        inside = (pixel[0] < pixels[0]) & (tap[0] < taps[0])
        inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return inside, _offset((pixel[0], y, x), steps) + first + tap[2]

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
        (out, scale, bias, addend), out_steps, addend_steps, pixels, options, top, edge, end = (
            target
        )
        _, has_scale, has_bias, has_addend, relu, by_fours, _ = options
        pixel, output = _digits(top + row, pixels), edge + column
        if pixel[0] >= pixels[0] or output >= end:
            return
        at = _offset(pixel, out_steps) + output
        for lane in range(4):
            if output + lane < end:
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
        tile, group = divide(block(), options[6])
        down, over = divide(tile, divide(outputs + width - 1, width)[0])
        top, edge, depth = down * height, over * width, taps[0] * taps[1] * taps[2]
        windows = x, steps, pixels, taps, (bounds[0], bounds[1], group * taps[2]), slide
        first = group * outputs
        filters = weight, first, 1, options[6] * outputs, outputs, options[5]
        multiply(sums, staging, windows, top, filters, edge, 0, depth)
        arrays, edge, end = (out, scale, bias, addend), first + edge, first + outputs
        finish_all(0, (sums, (arrays, out_steps, addend_steps, pixels, options, top, edge, end)))

    return tiling.program(kernel, f"*{dtype} " * 6, _WINDOWS, "int64[3] int64[3] int64[7]")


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
        outputs, g_step, by_fours, share_pixels, groups = sizes
        rows, (tile, group) = taps[0] * taps[1] * taps[2], divide(block(), groups)
        rest, over = divide(tile, divide(outputs + width - 1, width)[0])
        share, down = divide(rest, divide(rows + height - 1, height)[0])
        top, edge, start = down * height, over * width, share * share_pixels
        end = min(start + share_pixels, pixels[0] * pixels[1] * pixels[2])
        windows = x, steps, pixels, taps, (bounds[0], bounds[1], group * taps[2]), slide
        first, row_step = group * outputs, groups * outputs
        upstream = g, first, 1, g_step, outputs, by_fours
        multiply(sums, staging, windows, top, upstream, edge, start, end)
        corner = (share * rows + top) * row_step + first + edge
        target = shares, corner, row_step, 1, rows - top, by_fours
        store_all(0, (sums, (target, outputs - edge, 0)))

    return tiling.program(kernel, f"*{dtype} " * 3, _WINDOWS, "int64[5]")


def _windows(x: Array, out: Array, taps: Sizes, slides: Slides) -> tuple[object, ...]:
    return x, x.strides[:3], out.shape[:3], taps, x.shape[1:3], slide_of(slides)


def _is_wide(gpu: Gpu, x: Array, groups: int) -> bool:
    """Whether each group's channels are made of aligned fours."""
    return width_for(gpu, x, most=4) == 4 and not x.shape[-1] // groups % 4


@gpu_call(writes=1)
def _convolve(gpu: Gpu, out: Array, *arrays: Any, slides: Slides, relu: bool) -> None:
    """Channels are last. The filters are (rows, columns, inputs, groups, outputs), and dense."""
    x, filters, scale, bias, addend = arrays
    groups, shape = filters.shape[3], (math.prod(out.shape[:3]), filters.shape[4])
    tiling = tiling_for(stored(x.dtype), *shape, gpu.processors / groups)
    has = [each is not None for each in (scale, bias, addend)]
    program = convolve(tiling, _is_wide(gpu, x, groups))
    flops = 2 * out.size * math.prod(filters.shape[:3])
    gpu.launch(
        *(program, groups * tiling.blocks(*shape)),
        *(tiling.threads, out, filters, scale, bias, addend),
        *(*_windows(x, out, filters.shape[:3], slides), out.strides[:3]),
        (addend or out).strides[:3],
        (shape[1], *has, relu, width_for(gpu, out, filters, most=4) == 4, groups),
        work=Work(program.name, bytes_of(out, *arrays), flops),
    )


@gpu_call(writes=1)
def _sum_weight_grad(gpu: Gpu, out: Array, x: Array, g: Array, slides: Slides) -> None:
    """`x` and `g` have their channels last."""
    taps, groups = (*out.shape[2:], out.shape[1]), x.shape[3] // out.shape[1]
    pixels, shape = math.prod(g.shape[:3]), (math.prod(taps), g.shape[3] // groups)
    with gpu.planned():
        rows = reshape(g, (pixels, g.shape[3]))
    most = max(pixels // _SPLIT_PIXELS, 1)
    tiling = tiling_for(stored(x.dtype), *shape, gpu.processors / (most * groups))
    tiles = groups * tiling.blocks(*shape)
    count = max(min(_SPLIT_THREADS * gpu.processors // (tiles * tiling.threads), most), 1)
    shares = planned((count, *taps, g.shape[3]), out.dtype)
    program = weight_gradient(tiling, _is_wide(gpu, x, groups))
    gpu.launch(
        *(program, count * tiles, tiling.threads),
        *(shares, rows, *_windows(x, g, taps, slides)),
        (shape[1], rows.strides[0], _is_wide(gpu, rows, groups), -(-pixels // count), groups),
        work=Work(program.name, bytes_of(shares, x, g), 2 * pixels * out.size),
    )
    add_up(gpu, out, shares)


def _convolve_into(
    out: Array, x: Array, weight: Array, slides: Slides, after: Epilogue, _: str, back: bool
) -> None:
    groups = (out if back else x).shape[3] // weight.shape[1]
    by_groups = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    filters = contiguous(permute(by_groups, (3, 4, 1, 0, 2) if back else (3, 4, 2, 0, 1)))
    _convolve(out, x, filters, *after[:3], slides=slides, relu=after.relu)


def _weight_grad(shape: Sizes, x: Array, g: Array, slides: Slides, groups: int, _: str) -> Array:
    out = empty(shape, stored(x.dtype))
    if is_depthwise(shape[0], x.shape[1], groups):
        depthwise.weight_grad_into(out, channels_last(x), channels_last(g), slides)
    else:
        _sum_weight_grad(out, pixels_first(x), pixels_first(g), slides)
    return out


KERNELS = ConvolutionKernels(fused_product, depthwise.convolve_into, _convolve_into, _weight_grad)


@specialised
def zero_padding(width: int) -> Program:
    """A thread writes `width` channels of a pixel. `pixels` and `steps` have channels last."""
    real, write, zero = np.float32, lanes(width).write, np.float32(0)

    def kernel(out: Pointer, x: Pointer, sizes: Sizes, pixels: Sizes, steps: Strides) -> None:
        (count, parts, channels), values = sizes, registers(real, width)
        for index in range(grid_thread(), count, grid_threads()):
            number, part = divide(index, parts)
            pixel = _digits(number, pixels)
            at = _offset(pixel, steps)
            for lane in range(width):
                channel = part * width + lane
                inside = pixel[0] < pixels[0] and channel < channels
                values[lane] = x[at + channel * steps[3]] if inside else zero
            write(out, index * width, values, 0)

    return Program(kernel, "*float32 *float32 int64[3] int64[3] int64[4]")


@gpu_call(writes=1)
def pad_channels(gpu: Gpu, out: Array, x: Array) -> None:
    """Copy `x`, with zeros after it along the first two of its four axes.

    `out` is dense, with the second axis last, and that is made of pieces of 16 bytes.
    """
    width, x = 8 if is_bfloat16(out.dtype) else 4, permute(x, (0, 2, 3, 1))
    sizes = out.size // width, out.shape[1] // width, x.shape[3]
    gpu.launch_over(zero_padding(width), sizes[0], out, x, sizes, x.shape[:3], x.strides)
