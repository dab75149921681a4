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
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call
from .pooling import TAP_FLOPS, slide_over
from .reductions import reduce_into

_TAPS = 5  # of a window's line, whose gradients one thread may sum
_RUN = 16  # the pixels of a line that it takes at a time


@specialised
def filter_sums(dtype: str, width: int, span: int) -> Program:
    """`out` is (splits, channels, window's height, window's width).

    The walk's rows are runs of pixels. Its columns are the channels of each `span` taps of a line.
    """
    real, (read, _, add_down) = np.dtype(dtype).type, lanes(width)
    zero, held = real(0), span * width

    def kernel(
        out: Pointer, g: Pointer, x: Pointer, sizes: Sizes, slide: Sizes, walk: Sizes
    ) -> None:
        pieces, runs, out_height, out_width, height, breadth, channels, lines, columns = sizes
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, held)
        column, first, step, end, split = own_columns(walk)
        rest, channel = divide(column, channels)
        line, piece = divide(rest, pieces)
        taps = columns - piece * span
        fill(sums, held, zero)
        for number in range(first, end, step):
            out_line, run = divide(number, runs)
            image, out_y = divide(out_line, out_height)
            y = out_y * slide[0] - slide[2] + line * slide[4]
            last = min((run + 1) * _RUN, out_width) if 0 <= y < height else 0
            for out_x in range(run * _RUN, last):
                upstream = read(g, (out_line * out_width + out_x) * channels + channel)
                for tap in range(span):
                    over = out_x * slide[1] - slide[3] + (piece * span + tap) * slide[5]
                    # It reads even what it will not use, so that the loads are under way together.
                    inside = (over >= 0) & (over < breadth)
                    at = ((image * height + y) * breadth + (over if inside else 0)) * channels
                    values = read(x, at + channel)
                    for lane in range(width):
                        old = sums[tap * width + lane]
                        total = old + upstream[lane] * values[lane]
                        sums[tap * width + lane] = total if inside else old
        for tap in range(span):
            add_down(sums, tap * width, scratch, walk)
            if split >= 0 and tap < taps:
                for lane in range(width):
                    at = ((split * channels + channel + lane) * lines + line) * columns
                    out[at + piece * span + tap] = sums[tap * width + lane]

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
    """`x` and `g` are dense, with their channels last. `out` is row-major."""
    (channels, _, lines, columns), runs = out.shape, -(-g.shape[2] // _RUN)
    pieces, rows = -(-columns // _TAPS), g.shape[0] * g.shape[1] * runs
    walk = walk_for(gpu, rows, lines * pieces * channels, width_for(gpu, g, x), fewest=1)
    shares = planned((walk.splits, out.size), stored(x.dtype))
    sizes = pieces, runs, *g.shape[1:3], *x.shape[1:], lines, columns
    program = filter_sums(stored(x.dtype), walk.width, -(-columns // pieces))
    work = Work(program.name, bytes_of(shares, g, x), TAP_FLOPS * g.size * lines * columns)
    gpu.launch(program, *walk.grid, shares, g, x, sizes, slide_of(slides), walk, work=work)
    reduce_into(gpu, "sum", out, shares, 1)
