"""A batch norm's gradients, with those of what follows it.

One pass sums what the weight and the bias need, and a second gives the input's gradient. Both work
out the gradient of the norm's result for themselves, unless something else needs that in memory.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ....arrays.array import Array
from ....arrays.planning import planned
from ....launchers import batch_norm
from ....launchers.batch_norm import as_planes
from ....launchers.elementwise import contiguous
from ...common.aliases import Pointer, Real, Sizes
from ...common.formulas import formulas_for
from ...common.lanes import FOLDING_ROOM, fill, lanes, sums_writer
from ...common.rows import MOST_WARPS, team
from ...language import Program, divide, prefetch, registers, shared, specialised, stored
from ...runtime.gpu import Gpu, gpu_call, launcher, results_of
from .scaling import CHANNELS, channels_of, scaling_functions
from .walks import AHEAD, BATCH_WALK, batch_walk, channel_grid, joining, own_images


class Upstream(NamedTuple):
    """`(g + addend) * gate + offset` is the gradient of the activation's result.

    The gate and the offset are (images, channels). If a relu's input was not the norm's result
    alone, `rectified` is its output.
    """

    g: Any = None
    addend: Any = None
    rectified: Any = None
    gate: Any = None
    offset: Any = None


@specialised
def gradient_pass(
    dtype: str, width: int, job: str, has: tuple[bool, ...], activation: str | None
) -> Program:
    """`has` says which of the `Upstream` there are.

    The jobs "sum" and "sum and keep" write partial sums, as (splits, 2, columns). The job "finish"
    gives the input's gradient, and so does "scale", for moments that are not the input's own.
    """
    real, (read, write, _), write_sums = np.dtype(dtype).type, lanes(width), sums_writer(width)
    zero, one, both, room = real(0), real(1), 2 * width, 4 * width
    (scaling_of, enter, mixed), zeros = scaling_functions(dtype), (zero,) * width
    has_g, has_addend, has_rectified, has_gate, has_offset = has
    sums_up, finishes, writes = job.startswith("sum"), job == "finish", job != "sum"
    reads_x, folding_room = job != "scale" or bool(activation), FOLDING_ROOM if sums_up else 1
    slope = "relu_grad" if has_rectified else f"{activation}_grad" if activation else "copy"
    through_activation = formulas_for(dtype)[slope]

    def kernel(
        out: Pointer,
        partial: Pointer,
        by_weight: Pointer,
        by_bias: Pointer,
        x: Pointer,
        g: Pointer,
        addend: Pointer,
        rectified: Pointer,
        gate: Pointer,
        offset: Pointer,
        moments: Pointer,
        variances: Pointer,
        weights: Pointer,
        biases: Pointer,
        eps: Real,
        layout: Sizes,
        walk: Sizes,
        batch: Sizes,
    ) -> None:
        scratch, sums = shared(real, folding_room), registers(real, both)
        table, pulls = registers(real, room), registers(real, room)
        found, gains, by_image = (
            registers(real, width),
            registers(real, width),
            registers(real, both),
        )
        start, column, first, step, end, split = own_images(walk)
        fill(sums, both, zero)
        for lane in range(width):
            channel = divide(column + lane, layout[1])[0]
            scaling = scaling_of((moments, variances, weights, biases, eps, layout), channel)
            zoom, _, _, deviation, weight, bias = scaling
            enter(table, lane, scaling, one / deviation * weight, bias, layout[2])
            gains[lane] = zoom / deviation * weight
            if finishes:
                pull = -gains[lane] / real(batch[0] * walk[0] * layout[1])
                steepness = by_weight[channel] / deviation * pull
                enter(pulls, lane, scaling, steepness, by_bias[channel] * pull, 1)
        for number in range(start, batch[0], batch[1]):
            # The second pass starts on the rows that the first has left in the cache.
            image = number if sums_up else batch[0] - 1 - number
            for lane in range(width):
                at = divide(image * walk[1] + column + lane, layout[1])[0]
                by_image[lane] = gate[at] if has_gate else one
                by_image[width + lane] = offset[at] if has_offset else zero
            for row in range(first, end, step):
                at = (image * end + (row if sums_up else end - 1 - row)) * walk[1] + column
                if row + AHEAD * step < end:
                    ahead = at + (AHEAD if sums_up else -AHEAD) * step * walk[1]
                    if reads_x:
                        prefetch(x, ahead)
                    if has_g:
                        prefetch(g, ahead)
                    if has_addend:
                        prefetch(addend, ahead)
                    if has_rectified:
                        prefetch(rectified, ahead)
                values = read(x, at) if reads_x else zeros
                ups = read(g, at) if has_g else zeros
                others = read(addend, at) if has_addend else zeros
                results = read(rectified, at) if has_rectified else zeros
                for lane in range(width):
                    up = ups[lane] + others[lane] if has_addend else ups[lane]
                    up = up * by_image[lane] if has_gate else up
                    up = up + by_image[width + lane] if has_offset else up
                    seen = results[lane] if has_rectified else mixed(table, lane, values[lane])
                    up = through_activation(up, seen, zero, zero)
                    sums[lane] += up
                    sums[width + lane] += (
                        values[lane] * table[4 * lane] - table[4 * lane + 1]
                    ) * up
                    up = up if sums_up else up * gains[lane]
                    found[lane] = mixed(pulls, lane, values[lane]) + up if finishes else up
                if writes:
                    write(out, at, found, 0)
        if sums_up:
            write_sums(partial, sums, scratch, walk, column, split)

    parameters = f"*{dtype} " * 10, CHANNELS.format(dtype), BATCH_WALK
    least = 2 if dtype == "float32" else 1
    return Program(kernel, *parameters, most_threads=256, least_blocks=least)


@specialised
def finish_gradients(dtype: str) -> Program:
    real, place = np.dtype(dtype).type, team(True).place
    join, scaling_of = joining(dtype), scaling_functions(dtype)[0]

    def kernel(
        by_weight: Pointer,
        by_bias: Pointer,
        partial: Pointer,
        moments: Pointer,
        variances: Pointer,
        weights: Pointer,
        biases: Pointer,
        eps: Real,
        layout: Sizes,
        sizes: Sizes,
    ) -> None:
        scratch, (start, stride, member, _) = shared(real, MOST_WARPS), place()
        for at in range(start, layout[0], stride):
            plain, aligned = join(partial, at, sizes, scratch)
            scaling = scaling_of((moments, variances, weights, biases, eps, layout), at)
            if member == 0:
                aligned = aligned - scaling[2] * plain if layout[2] else aligned
                by_weight[at], by_bias[at] = aligned / scaling[3], plain

    return Program(kernel, f"*{dtype} " * 3, CHANNELS.format(dtype), "int64[4]")


def _launch_pass(
    gpu: Gpu, job: str, out: Array | None, by: tuple[Array, Array], *operands: Any
) -> None:
    """`by` are the weight's and the bias's gradients, which the first pass makes."""
    x, up, activation, channels = operands
    by_image, dtype, sums_up = up.gate or up.offset, stored(x.dtype), job.startswith("sum")
    over = batch_walk(gpu, by_image.shape[0] if by_image else 1, x, out, *up[:3])
    partial = planned((over.splits, 2, over.walk.columns), dtype) if sums_up else None
    if x.size:
        has = tuple([each is not None for each in up])
        gpu.launch(
            *(gradient_pass(dtype, over.walk.width, job, has, activation), *over.grid),
            *(out, partial, *by, x if job != "scale" or activation else None, *up),
            *(*channels, *over.arguments),
        )
    if sums_up:
        arguments = *by, partial, *channels, (*x.shape, over.splits)
        gpu.launch(finish_gradients(dtype), *channel_grid(gpu, x), *arguments)


@gpu_call(writes=4)
def _gradients_into(gpu: Gpu, *operands: Any, activation: str | None, own: bool) -> None:
    by_x, by_weight, by_bias, kept, x, *rest = operands
    by, up, channels = (by_weight, by_bias), Upstream(*rest[:5]), rest[5:]
    _launch_pass(gpu, "sum and keep" if kept else "sum", kept, by, x, up, activation, channels)
    if kept:
        up, activation = Upstream(kept), None
    _launch_pass(gpu, "finish" if own else "scale", by_x, by, x, up, activation, channels)


def _by_image(array: Array | None) -> Array | None:
    """The first pixel of each image, as (images, channels)."""
    return array and contiguous(array.view(array.shape[:2], array.strides[:2]))


@launcher("activated_batch_norm_grad")
def _gradients(
    *operands: Any,
    eps: float,
    activation: str | None = None,
    keeps: bool = False,
    dtype: DTypeLike | None = None,
    kept_dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    g, addend, gate, offset, rectified, x, center, variance, own, weight, bias = operands
    # The first of these to ask takes over the memory of `g`, if that was donated.
    given = batch_norm.batch_norm_grad, g, x, center, variance, own, weight, eps
    kept = results_of(*given, kept_dtype)[0] if keeps else None
    by_x, by_weight, by_bias = results = results_of(*given, dtype)
    is_spread = x.size and math.prod(x.shape[2:]) > 1 and not any(g.strides[2:])
    if is_spread and gate is None and offset is None:  # as the gradient of global pooling is
        g, offset = None, g
    planes = as_planes(x, x)
    up = Upstream(
        *(as_planes(x, a) for a in (g, addend, rectified)), *map(_by_image, (gate, offset))
    )
    _gradients_into(
        *(as_planes(x, by_x), by_weight, by_bias, as_planes(x, kept), planes, *up),
        *channels_of(planes, center, variance, own, weight, bias, eps),
        activation=activation,
        own=own is not None,
    )
    return (*results, kept) if kept else results


@launcher("batch_norm_grad")
def _plain(g: Array, *operands: Array | None, **named: Any) -> tuple[Array, ...]:
    return _gradients(g, None, None, None, None, *operands, None, **named)
