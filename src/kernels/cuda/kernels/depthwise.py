"""Depthwise convolution, in which each channel has one filter of its own. No operand is empty.

The forward pass and the input's gradient use the kernel of `pooling.py`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.planning import planned
from ...launchers.elementwise import copy
from ...launchers.pooling import Slides
from ...launchers.reductions import total
from ...launchers.views import permute, reshape
from ..common.aliases import Pointer, Sizes
from ..common.lanes import FOLDING_ROOM, fill, lanes, own_columns, walk_for, width_for
from ..language import Program, divide, registers, shared, specialised, stored
from ..runtime.gpu import Gpu, gpu_call
from .pooling import slide_over

_TAPS = 5  # of a window's line, whose gradients one thread sums
_RUN = 16  # the pixels of a line that it takes at a time


@specialised
def filter_sums(dtype: str, width: int) -> Program:
    """`out` is (splits, window's height, window's width, channels).

    The walk's rows are runs of pixels. Its columns are the channels of each few taps of a line.
    """
    real, (read, write, add_down) = np.dtype(dtype).type, lanes(width)
    zero, held = real(0), _TAPS * width

    def kernel(
        out: Pointer, g: Pointer, x: Pointer, sizes: Sizes, slide: Sizes, walk: Sizes
    ) -> None:
        pieces, runs, out_height, out_width, height, breadth, channels, lines, columns = sizes
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, held)
        column, first, step, end, split = own_columns(walk)
        rest, channel = divide(column, channels)
        line, piece = divide(rest, pieces)
        taps = columns - piece * _TAPS
        fill(sums, held, zero)
        for number in range(first, end, step):
            out_line, run = divide(number, runs)
            image, out_y = divide(out_line, out_height)
            y = out_y * slide[0] - slide[2] + line * slide[4]
            last = min((run + 1) * _RUN, out_width) if 0 <= y < height else 0
            for out_x in range(run * _RUN, last):
                upstream = read(g, (out_line * out_width + out_x) * channels + channel)
                for tap in range(_TAPS):
                    over = out_x * slide[1] - slide[3] + (piece * _TAPS + tap) * slide[5]
                    if tap < taps and 0 <= over < breadth:
                        at = ((image * height + y) * breadth + over) * channels + channel
                        values = read(x, at)
                        for lane in range(width):
                            sums[tap * width + lane] += upstream[lane] * values[lane]
        for tap in range(_TAPS):
            if tap < columns:
                add_down(sums, tap * width, scratch, walk)
            if split >= 0 and tap < taps:
                at = ((split * lines + line) * columns + piece * _TAPS + tap) * channels + channel
                write(out, at, sums, tap * width)

    return Program(kernel, f"*{dtype} " * 3, "int64[9] int64[6] int64[6]")


def slide_of(slides: Slides) -> Sizes:
    """As the kernels take it: both strides, both paddings, and both dilations."""
    y, x = slides
    return y.stride, x.stride, y.padding, x.padding, y.dilation, x.dilation


def add_up(gpu: Gpu, weight_grad: Array, shares: Array) -> None:
    """From partial sums of shape (shares, window's height, window's width, inputs, outputs)."""
    with gpu.planned():
        sums = shares if shares.shape[0] == 1 else total(shares, (0,), True)
        copy(permute(reshape(sums, shares.shape[1:]), (3, 2, 0, 1)), weight_grad)


@gpu_call(writes=1)
def convolve_into(gpu: Gpu, out: Array, x: Array, filters: Array, *rest: Any) -> None:
    bias, slides, relu, back = rest
    arrays = out, x, filters, bias, None
    slide_over(gpu, "filtered", back, arrays, filters.shape[:2], slide_of(slides), relu)


@gpu_call(writes=1)
def weight_grad_into(gpu: Gpu, out: Array, x: Array, g: Array, slides: Slides) -> None:
    """`x` and `g` are dense, with their channels last."""
    (channels, _, lines, columns), runs = out.shape, -(-g.shape[2] // _RUN)
    pieces, rows = -(-columns // _TAPS), g.shape[0] * g.shape[1] * runs
    walk = walk_for(gpu, rows, lines * pieces * channels, width_for(gpu, g, x), fewest=1)
    shares = planned((walk.splits, lines, columns, 1, channels), x.dtype)
    sizes = pieces, runs, *g.shape[1:3], *x.shape[1:], lines, columns
    program = filter_sums(stored(x.dtype), walk.width)
    gpu.launch(program, *walk.grid, shares, g, x, sizes, slide_of(slides), walk)
    add_up(gpu, out, shares)
