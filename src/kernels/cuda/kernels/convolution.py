"""Convolution and its weight's gradient, as products whose windows are never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.elementwise import copy
from ...launchers.reductions import total
from ...launchers.views import reshape
from ..language import Program, block, device_function, divide, registers, shared, specialised
from ..runtime.gpu import Gpu, variant
from .aliases import DeviceFunction, Pointer, Real, Sizes, Strides
from .squares import SQUARE, Tiling, corner_of, fill_square, multiplier, stager, tiling_for

_SPLIT_PIXELS = 512  # a share of a weight's gradient sums at least so many

# `sizes` are the output's batch, height, width and channels, then the input's height, width and
# channels, and then the window's height and width.
_SIZES, _SLIDE, _STEPS = "int64[9]", "int64[6]", "int64[4]"


@device_function
def _pixel_at(number: int, sizes: Sizes) -> tuple[int, int, int]:
    rest, x = divide(number, sizes[2])
    image, y = divide(rest, sizes[1])
    return image, y, x


@device_function
def _tap_at(number: int, sizes: Sizes) -> tuple[int, int, int]:
    """The line and column of the window, and the input channel, which runs fastest."""
    rest, channel = divide(number, sizes[6])
    line, column = divide(rest, sizes[8])
    return line, column, channel


@device_function
def _output_place(pixel: int, channel: int, sizes: Sizes, steps: Strides) -> int:
    image, y, x = _pixel_at(pixel, sizes)
    return image * steps[0] + y * steps[1] + x * steps[2] + channel * steps[3]


@device_function
def _weight_place(output: int, tap: int, sizes: Sizes, steps: Strides) -> int:
    line, column, channel = _tap_at(tap, sizes)
    return output * steps[0] + channel * steps[1] + line * steps[2] + column * steps[3]


def _window_reader(zero: Real) -> DeviceFunction:
    @device_function
    def window_element(operand: Any, pixel: int, tap: int) -> Real:
        values, steps, sizes, slide = operand
        stride_down, stride_across, top, left, dilation_down, dilation_across = slide
        (image, y, x), (line, column, channel) = _pixel_at(pixel, sizes), _tap_at(tap, sizes)
        y = y * stride_down - top + line * dilation_down
        x = x * stride_across - left + column * dilation_across
        inside = image < sizes[0] and line < sizes[7] and 0 <= y < sizes[4] and 0 <= x < sizes[5]
        at = image * steps[0] + y * steps[1] + x * steps[2] + channel * steps[3]
        return values[at] if inside else zero

    return window_element


@specialised
def convolve(tiling: Tiling) -> Program:
    """A tile is pixels by output channels. An absent scale, bias or addend has a zero in `has`."""
    real, side, room = np.dtype(tiling.dtype).type, tiling.side, tiling.staging
    zero, corner = real(0), corner_of(tiling)

    @device_function
    def filter_element(operand: Any, output: int, tap: int) -> Real:
        values, steps, sizes = operand
        return values[_weight_place(output, tap, sizes, steps)] if output < sizes[3] else zero

    add_products = multiplier(
        tiling, stager(tiling, _window_reader(zero), True), stager(tiling, filter_element, True)
    )

    def kernel(
        out: Pointer,
        x: Pointer,
        weight: Pointer,
        scale: Pointer,
        bias: Pointer,
        addend: Pointer,
        sizes: Sizes,
        slide: Sizes,
        out_steps: Strides,
        x_steps: Strides,
        weight_steps: Strides,
        addend_steps: Strides,
        has: Sizes,
    ) -> None:
        staging, sums, (row, column) = shared(real, room), registers(real, SQUARE), corner()
        has_scale, has_bias, has_addend, relu = has
        down, over = divide(block(), divide(sizes[3] + side - 1, side)[0])
        windows, filters = (x, x_steps, sizes, slide), (weight, weight_steps, sizes)
        fill_square(sums, zero)
        depth = sizes[6] * sizes[7] * sizes[8]
        add_products(sums, staging, windows, down * side, filters, over * side, 0, depth)
        for at in range(SQUARE):
            pixel, output = down * side + row + (at >> 2), over * side + column + (at & 3)
            if pixel < sizes[0] * sizes[1] * sizes[2] and output < sizes[3]:
                value = sums[at] * scale[output] if has_scale else sums[at]
                value = value + bias[output] if has_bias else value
                if has_addend:
                    value += addend[_output_place(pixel, output, sizes, addend_steps)]
                value = zero if relu and value < zero else value
                out[_output_place(pixel, output, sizes, out_steps)] = value

    parameters = f"*{tiling.dtype} " * 6, _SIZES, _SLIDE, f"{_STEPS} " * 5
    return Program(kernel, *parameters, most_threads=tiling.threads, least_blocks=2)


@specialised
def weight_gradient(tiling: Tiling) -> Program:
    """A tile is output channels by taps, over one of `splits` shares of the pixels."""
    real, side, room = np.dtype(tiling.dtype).type, tiling.side, tiling.staging
    zero, corner = real(0), corner_of(tiling)
    window_element = _window_reader(zero)

    @device_function
    def upstream_element(operand: Any, output: int, pixel: int) -> Real:
        values, steps, sizes = operand
        return values[_output_place(pixel, output, sizes, steps)] if output < sizes[3] else zero

    turned = device_function(lambda operand, tap, pixel: window_element(operand, pixel, tap))
    add_products = multiplier(
        tiling, stager(tiling, upstream_element, False), stager(tiling, turned, False)
    )

    def kernel(
        shares: Pointer,
        g: Pointer,
        x: Pointer,
        sizes: Sizes,
        slide: Sizes,
        share_steps: Strides,
        g_steps: Strides,
        x_steps: Strides,
        share_pixels: int,
    ) -> None:
        staging, sums, (row, column) = shared(real, room), registers(real, SQUARE), corner()
        taps, pixels = sizes[6] * sizes[7] * sizes[8], sizes[0] * sizes[1] * sizes[2]
        rest, over = divide(block(), divide(taps + side - 1, side)[0])
        share, down = divide(rest, divide(sizes[3] + side - 1, side)[0])
        start, end = share * share_pixels, min((share + 1) * share_pixels, pixels)
        upstream, windows = (g, g_steps, sizes), (x, x_steps, sizes, slide)
        fill_square(sums, zero)
        add_products(sums, staging, upstream, down * side, windows, over * side, start, end)
        for at in range(SQUARE):
            output, tap = down * side + row + (at >> 2), over * side + column + (at & 3)
            if output < sizes[3] and tap < taps:
                place = _weight_place(share * sizes[3] + output, tap, sizes, share_steps)
                shares[place] = sums[at]

    parameters = f"*{tiling.dtype} " * 3, _SIZES, _SLIDE, f"{_STEPS} " * 3, "int64"
    return Program(kernel, *parameters, most_threads=tiling.threads, least_blocks=2)


def slide_of(launch: Launch) -> Sizes:
    x = launch.settings
    return x.stride_down, x.stride_across, x.top, x.left, x.dilation_down, x.dilation_across


@contextmanager
def finer_shares(gpu: Gpu, shares: Array, wanted: int) -> Iterator[Array]:
    """Room for at least `wanted` shares of a sum, which are then added up into the CPU's few."""
    count, *shape = shares.shape
    finer = planned((count * -(-wanted // count), *shape), shares.dtype)
    yield finer
    with gpu.planned():
        copy(total(reshape(finer, (count, -1, *shape)), (1,), False), shares)


@variant("convolution", "convolve")
def _convolve(gpu: Gpu, launch: Launch) -> None:
    out, x, weight, *_, scale, bias, addend = launch.operands
    x, weight, addend = map(gpu.resident, (x, weight, addend))
    tiling, sizes = tiling_for(x.dtype), (*out.shape, *x.shape[1:], *weight.shape[2:])
    has = scale is not None, bias is not None, addend is not None, launch.settings.relu
    gpu.launch(
        convolve(tiling),
        tiling.tiles(math.prod(out.shape[:3])) * tiling.tiles(out.shape[3]),
        tiling.threads,
        *(out, x, weight, scale, bias, addend, sizes, slide_of(launch)),
        *(out.strides, x.strides, weight.strides, (addend or out).strides, has),
    )


@variant("convolution", "weight_gradient")
def _weight_gradient(gpu: Gpu, launch: Launch) -> None:
    g, x, shares = map(gpu.resident, launch.operands[:3])
    tiling, sizes = tiling_for(x.dtype), (*g.shape, *x.shape[1:], *shares.shape[3:])
    pixels = math.prod(g.shape[:3])
    tiles = tiling.tiles(g.shape[3]) * tiling.tiles(math.prod(shares.shape[2:]))
    wanted = max(min(4 * gpu.processors // tiles, pixels // _SPLIT_PIXELS), 1)
    with finer_shares(gpu, shares, wanted) as finer:
        count, taps = finer.shape[0], math.prod(finer.shape[2:])
        steps = taps, math.prod(finer.shape[3:]), finer.shape[4], 1
        gpu.launch(
            weight_gradient(tiling),
            count * tiles,
            tiling.threads,
            *(finer, g, x, sizes, slide_of(launch), steps, g.strides, x.strides),
            -(-pixels // count),
        )
