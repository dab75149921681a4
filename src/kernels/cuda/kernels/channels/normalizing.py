"""A batch norm's last pass, with its addend, its activation and the means of its images."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....arrays.array import Array, empty
from ....launchers import batch_norm
from ....launchers.batch_norm import as_planes
from ...common.aliases import Pointer, Real, Sizes
from ...common.formulas import formulas_for
from ...common.lanes import FOLDING_ROOM, fill, lanes
from ...language import Program, divide, prefetch, registers, shared, specialised, stored
from ...runtime.gpu import Gpu, gpu_call, launcher, results_of
from ..reductions import sum_into
from .scaling import CHANNELS, channels_of, scaling_functions
from .walks import (
    AHEAD,
    BATCH_WALK,
    IMAGE_SUMS,
    batch_walk,
    image_sums,
    image_sums_writer,
    own_images,
)


@specialised
def channel_mix(dtype: str, width: int, adds: bool, activation: str | None, pools: bool) -> Program:
    real, (read, write, _) = np.dtype(dtype).type, lanes(width)
    zero, one, room, folding_room = real(0), real(1), 4 * width, FOLDING_ROOM if pools else 1
    scaling_of, enter, mixed = scaling_functions(dtype)
    activate, write_sums = (
        formulas_for(dtype)[activation or "copy"],
        image_sums_writer(dtype, width),
    )

    def kernel(
        out: Pointer,
        x: Pointer,
        addend: Pointer,
        pooled: Pointer,
        partial: Pointer,
        arrivals: Pointer,
        divisor: Real,
        moments: Pointer,
        variances: Pointer,
        weights: Pointer,
        biases: Pointer,
        eps: Real,
        layout: Sizes,
        walk: Sizes,
        batch: Sizes,
    ) -> None:
        table, found, sums = registers(real, room), registers(real, width), registers(real, width)
        scratch, (start, column, first, step, end, _) = shared(real, folding_room), own_images(walk)
        for lane in range(width):
            channel = divide(column + lane, layout[1])[0]
            scaling = scaling_of((moments, variances, weights, biases, eps, layout), channel)
            enter(table, lane, scaling, one / scaling[3] * scaling[4], scaling[5], layout[2])
        for number in range(start, batch[0], batch[1]):
            image = batch[0] - 1 - number  # the moments have left the last rows in the cache
            fill(sums, width, zero)
            for row in range(first, end, step):
                at = ((image + 1) * end - 1 - row) * walk[1] + column
                if row + AHEAD * step < end:
                    prefetch(x, at - AHEAD * step * walk[1])
                    if adds:
                        prefetch(addend, at - AHEAD * step * walk[1])
                values = read(x, at)
                others = read(addend, at) if adds else values
                for lane in range(width):
                    value = mixed(table, lane, values[lane])
                    found[lane] = activate(
                        value + others[lane] if adds else value, zero, zero, zero
                    )
                    sums[lane] += found[lane]
                write(out, at, found, 0)
            if pools:
                write_sums((pooled, partial, arrivals, divisor), sums, scratch, walk, image)

    parameters = f"*{dtype} " * 3, IMAGE_SUMS.format(dtype), CHANNELS.format(dtype), BATCH_WALK
    return Program(kernel, *parameters, most_threads=256, least_blocks=2)


@gpu_call(writes=2)
def _mix_into(
    gpu: Gpu,
    out: Array,
    pooled: Array | None,
    x: Array,
    addend: Array | None,
    activation: str | None,
    divisor: float,
    *channels: object,
) -> None:
    over = batch_walk(gpu, pooled.shape[0] if pooled else 1, x, out, addend)
    options = addend is not None, activation, pooled is not None
    sums = image_sums(pooled, over, divisor) if pooled else (None, None, None, 1)
    program = channel_mix(stored(x.dtype), over.walk.width, *options)
    gpu.launch(program, *over.grid, out, x, addend, *sums, *channels, *over.arguments)


@launcher("activated_batch_norm")
def _normalized(
    x: Array,
    *operands: Any,
    eps: float,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
    pooled: Array | None = None,
    divisor: float = 1,
) -> Array:
    """The operands are those of `activated_batch_norm`."""
    out = results_of(batch_norm.activated_batch_norm, x, *operands, eps, activation, dtype)
    center, variance, own, weight, bias, addend = operands
    result, planes, addend = (as_planes(x, each) for each in (out, x, addend))
    can_pool = x.size > 0 and planes.shape[2] == 1
    if x.size:
        arrays = result, pooled if can_pool else None, planes, addend
        channels = channels_of(planes, center, variance, own, weight, bias, eps)
        _mix_into(*arrays, activation, divisor, *channels)
    if pooled and not can_pool:
        sum_into(pooled, out, range(2, x.ndim), divisor)
    return out


@launcher("batch_norm")
def _plain(*operands: Any, **named: Any) -> Array:
    return _normalized(*operands, None, **named)


@launcher("pooled_batch_norm")
def _pooled(
    x: Array, *operands: Any, shape: Sizes, pooled_dtype: DTypeLike | None = None, **named: Any
) -> tuple[Array, Array]:
    pooled = empty(shape, x.dtype if pooled_dtype is None else pooled_dtype)
    return _normalized(x, *operands, pooled=pooled, **named), pooled
