"""Rotary positions."""

from __future__ import annotations

import math

import numpy as np

from ...arrays.launch import Launch
from ..common.aliases import Pointer, Sizes, Strides
from ..common.axes import columns, merged, steps_in
from ..common.lanes import lanes, width_for
from ..language import (
    Program,
    divide,
    grid_thread,
    grid_threads,
    offset_of,
    registers,
    rounded,
    specialised,
    stored,
)
from ..runtime.gpu import Gpu, variant


@specialised
def rotation(dtype: str, rank: int, width: int, interleaved: bool) -> Program:
    """A thread turns `width` pairs. The tables' columns for the second halves are `beyond`."""
    real, (read, write, _), both = np.dtype(dtype).type, lanes(width), 2 * width
    # Among a thread's elements: the step between its pairs, and that within one.
    between, within = (2, 1) if interleaved else (1, width)

    def kernel(
        out: Pointer,
        x: Pointer,
        cos: Pointer,
        sin: Pointer,
        sizes: Sizes,
        shape: Sizes,
        out_steps: Strides,
        x_steps: Strides,
        cos_steps: Strides,
        sin_steps: Strides,
    ) -> None:
        (count, runs, beyond), turned = sizes, registers(real, both)
        gap = width if interleaved else runs * width
        for number in range(grid_thread(), count, grid_threads()):
            row, run = divide(number, runs)
            at = offset_of(row, shape, x_steps) + run * width * between
            values = read(x, at) + read(x, at + gap)
            at = offset_of(row, shape, cos_steps) + run * width
            cosines = read(cos, at) + read(cos, at + beyond)
            at = offset_of(row, shape, sin_steps) + run * width
            sines = read(sin, at) + read(sin, at + beyond)
            for pair in range(width):
                a, b, other = pair * between, pair * between + within, width + pair
                turned[a] = rounded(values[a] * cosines[pair]) - rounded(values[b] * sines[pair])
                turned[b] = rounded(values[b] * cosines[other]) + rounded(values[a] * sines[other])
            at = offset_of(row, shape, out_steps) + run * width * between
            write(out, at, turned, 0)
            write(out, at + gap, turned, width)

    return Program(kernel, f"*{dtype} " * 4, "int64[3]", f"int64[{rank}] " * 5)


@variant("rotary", "rotate")
def _rotate(gpu: Gpu, launch: Launch) -> None:
    out, x, cos, _ = arrays = list(map(gpu.resident, launch.operands))
    *leading, features = out.shape
    half, width = features // 2, width_for(gpu, *arrays)
    width = next(each for each in (width, min(width, 4), 1) if not half % each)
    steps = zip(*(steps_in(each, each.shape)[:-1] for each in arrays), strict=True)
    axes = merged(zip(leading, steps, strict=True), len(arrays))
    count, beyond = math.prod(leading) * half // width, cos.shape[-1] - half
    interleaved = bool(launch.settings.interleaved) and not beyond
    program = rotation(stored(x.dtype), len(axes), width, interleaved)
    gpu.launch_over(program, count, *arrays, (count, half // width, beyond), *columns(axes))
