"""Pooling, by a kernel that depthwise convolution also uses, with weights in its windows.

Images are row-major (batch, height, width, channels).
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...launchers import pooling
from ..common.aliases import Pointer, Sizes
from ..common.lanes import lanes, width_for
from ..language import (
    WARP,
    Program,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    registers,
    specialised,
    stored,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, launcher, variant

_STRIP = 4  # the pixels of a line that one thread makes, which share their taps
TAP_FLOPS = 4  # the time of an element's multiply-add, and as long again to find and widen it
_SECTOR_BYTES = 32  # the least that is read from memory


@device_function
def _first_read(place: int, stride: int, padding: int, dilation: int) -> Sizes:
    """A cursor at the pixel that a window's first tap reads."""
    return place * stride - padding, 0, dilation, 0


@device_function
def _first_reader(place: int, stride: int, padding: int, dilation: int) -> Sizes:
    """A cursor at the window whose first tap reads a pixel, unless it misses that by some."""
    (window, missed), (whole, rest) = divide(place + padding, stride), divide(dilation, stride)
    return window, missed, -whole, rest


@device_function
def _next_tap(cursor: Sizes, stride: int) -> Sizes:
    place, missed, whole, rest = cursor
    if missed < rest:
        return place + whole - 1, missed - rest + stride, whole, rest
    return place + whole, missed - rest, whole, rest


@specialised
def windowed(kind: str, transposed: bool, dtype: str, width: int) -> Program:
    """A thread takes a strip of `out`. The kinds are "filtered", "mean" and "largest".

    `sizes` are the count of threads, the strips in a line, the height and width of `out`, the
    height, width and channels of `source`, and the window's height and width. A strip's pixels lie
    `apart`, and their sources a `jump` apart. In the transpose the same taps must reach them all.
    """
    real, (read, write, _) = np.dtype(dtype).type, lanes(width)
    filtered, averaged, largest = kind == "filtered", kind == "mean", kind == "largest"
    chooses, routes = largest and not transposed, largest and transposed
    zero, start, held = real(0), real(-math.inf if chooses else 0), _STRIP * width
    first_tap, whole = _first_reader if transposed else _first_read, np.dtype(f"i{real().nbytes}")
    tap_type = whole.type
    pads = filtered and not transposed  # padding times a weight that is not finite is NaN

    @device_function
    def take(
        found: Pointer, best: Pointer, first: int, operands: Any, at: int, tap: int, inside: bool
    ) -> None:
        """It reads even what it will not use, so that a strip's loads are under way together."""
        source, chosen, weights = operands
        values = read(source, at)
        if routes:
            taps = read(chosen, at)
            for lane in range(width):
                found[first + lane] += values[lane] if inside & (taps[lane] == tap) else zero
            return
        for lane in range(width):
            value, own = values[lane], first + lane
            old, old_tap = found[own], best[own]
            if chooses:
                wins = inside & ((old < value) | (value != value) | (old_tap < 0))
                found[own], best[own] = value if wins else old, tap_type(tap) if wins else old_tap
            elif pads:
                found[own] = old + (value if inside else zero) * weights[lane]
            else:
                total = old + (value * weights[lane] if filtered else value)
                found[own] = total if inside else old

    def kernel(
        out: Pointer,
        source: Pointer,
        filters: Pointer,
        bias: Pointer,
        chosen: Pointer,
        sizes: Sizes,
        slide: Sizes,
        apart: int,
        jump: int,
        has_bias: int,
        relu: int,
    ) -> None:
        count, strips, out_height, out_width, height, breadth, channels, lines, columns = sizes
        found, best = registers(real, held), registers(tap_type, held)
        weights = registers(real, width)
        for index in range(grid_thread(), count, grid_threads()):
            rest, channel = divide(index * width, channels)
            out_line, strip = divide(rest, strips)
            (image, out_y), (group, phase) = divide(out_line, out_height), divide(strip, apart)
            out_x = group * _STRIP * apart + phase
            for own in range(held):
                found[own], best[own] = bias[channel + own % width] if has_bias else start, -1
            down = first_tap(out_y, slide[0], slide[2], slide[4])
            leftmost = first_tap(out_x, slide[1], slide[3], slide[5])
            for line in range(lines):
                is_read = down[1] == 0 and 0 <= down[0] < height
                across, row = leftmost, (image * height + (down[0] if is_read else 0)) * breadth
                counts = (is_read or pads) and height * breadth > 0
                for tap in range(line * columns, (line + 1) * columns if counts else 0):
                    if across[1] == 0:
                        if filtered:
                            given = read(filters, tap * channels + channel)
                            for lane in range(width):
                                weights[lane] = given[lane]
                        for pixel in range(_STRIP):
                            x = across[0] + pixel * jump
                            inside = is_read & (x >= 0) & (x < breadth)
                            sources = source, chosen, weights
                            at = (row + (x if inside else 0)) * channels + channel
                            take(found, best, pixel * width, sources, at, tap, inside)
                    across = _next_tap(across, slide[1])
                down = _next_tap(down, slide[0])
            for own in range(held):
                value = found[own] / real(lines * columns) if averaged else found[own]
                found[own] = zero if relu and value < zero else value
            for pixel in range(_STRIP):
                if out_x + pixel * apart < out_width:
                    at = (out_line * out_width + out_x + pixel * apart) * channels + channel
                    write(out, at, found, pixel * width)
                    if chooses:
                        write(chosen, at, best, pixel * width)

    return Program(kernel, f"*{dtype} " * 4, f"*{whole.name}", "int64[9] int64[6]", "int64 " * 4)


def slide_over(
    gpu: Gpu,
    kind: str,
    transposed: bool,
    arrays: tuple[Array | None, ...],
    window: Sizes,
    slide: Sizes,
    relu: int = 0,
) -> None:
    out, source, filters, bias, chosen = map(gpu.resident, arrays)
    width, phases = width_for(gpu, out, source, filters, chosen), slide[1] if transposed else 1
    needed, spread = -(-out.shape[2] // (_STRIP * phases)), 1
    if needed and out.shape[3] * out.dtype.itemsize < _SECTOR_BYTES:
        spread = -(-needed // -(-needed // WARP))  # neighbouring threads take neighbouring pixels
    apart, jump = phases * spread, spread * slide[1] // phases
    strips = -(-needed // spread) * apart
    count = out.shape[0] * out.shape[1] * strips * out.shape[3] // width
    sizes = count, strips, *out.shape[1:3], *source.shape[1:], *window
    program, arrays = windowed(kind, transposed, stored(out.dtype), width), (out, source, filters)
    taps = (source if transposed else out).size * math.prod(window)
    gpu.launch_over(
        *(program, count, *arrays, bias, chosen, sizes, slide, apart, jump, bias is not None, relu),
        work=Work(program.name, bytes_of(*arrays, bias, chosen), TAP_FLOPS * taps),
    )


@variant("pooling", "pool", "unpool")
def _pool(gpu: Gpu, launch: Launch) -> None:
    (image, pooled, chosen), x = launch.operands, launch.settings
    transposed, kind = launch.kernel.name == "unpool", "mean" if chosen is None else "largest"
    arrays = *((image, pooled) if transposed else (pooled, image)), None, None, chosen
    slide = x.stride_down, x.stride_across, x.padding_down, x.padding_across, 1, 1
    slide_over(gpu, kind, transposed, arrays, (x.height, x.width), slide)


# Transposing would take longer than pooling, so an image whose channels are first stays so.
launcher("max_pool2d")(functools.partial(pooling.pool, any_planes=True))
launcher("avg_pool2d")(functools.partial(pooling.avg_pool, any_planes=True))
launcher("pool2d_grad")(functools.partial(pooling.unpool, any_planes=True))
