"""The mean and variance of each channel, and the running statistics that follow them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....arrays.array import Array
from ....arrays.planning import planned
from ....launchers import batch_norm
from ...common.aliases import DeviceFunction, Pointer, Real, Sizes
from ...common.lanes import FOLDING_ROOM, fill, lanes, own_columns, sums_writer
from ...common.rows import MOST_WARPS, team
from ...language import (
    Program,
    device_function,
    divide,
    maths,
    registers,
    rounded,
    shared,
    specialised,
    stored,
)
from ...runtime.costs import Work, bytes_of
from ...runtime.gpu import Gpu, gpu_call, launcher, results_of
from ..variance import rescaling, trust
from .walks import batch_walk, channel_grid, joining


@functools.cache
def _guessing(dtype: str) -> DeviceFunction:
    """A device function that gives the mean of four of a channel's elements.

    The squared distances from that give the variance in one pass, with little cancellation.
    """
    real = np.dtype(dtype).type
    zero, quarter = real(0), real(0.25)

    @device_function
    def guess(x: Pointer, channel: int, rows: int, columns: int, inner: int) -> Real:
        first, distances = x[channel * inner], zero
        for share in (77, 151, 227):
            place = (rows * share >> 8) * columns + channel * inner + (inner * share >> 8)
            distances += x[place] - first
        found = first + distances * quarter
        return found if maths.isfinite(found) else zero

    return guess


@specialised
def distance_sums(dtype: str, width: int) -> Program:
    """Of the distances from the guess, and of their squares, as (splits, 2, columns)."""
    real, read, guess = np.dtype(dtype).type, lanes(width).read, _guessing(dtype)
    zero, both, write_sums = real(0), 2 * width, sums_writer(width)

    def kernel(partial: Pointer, x: Pointer, inner: int, walk: Sizes) -> None:
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, both)
        centers, (column, first, step, end, split) = registers(real, width), own_columns(walk)
        fill(sums, both, zero)
        for lane in range(width):
            centers[lane] = guess(x, divide(column + lane, inner)[0], walk[0], walk[1], inner)
        for row in range(first, end, step):
            values = read(x, row * walk[1] + column)
            for lane in range(width):
                distance = values[lane] - centers[lane]
                sums[lane] += distance
                sums[width + lane] += distance * distance
        write_sums(partial, sums, scratch, walk, column, split)

    return Program(kernel, f"*{dtype} *{dtype} int64 int64[6]")


@specialised
def finish_moments(dtype: str) -> Program:
    real, place = np.dtype(dtype).type, team(True).place
    zero, one, farthest = real(0), real(1), real(16)
    guess, join = _guessing(dtype), joining(dtype)
    trusted, find_scaling = trust(dtype), rescaling(dtype, True)

    def kernel(
        means: Pointer,
        variances: Pointer,
        scalings: Pointer,
        running_means: Pointer,
        running_variances: Pointer,
        batches: Pointer,
        correction: Pointer,
        mean_rate: Pointer,
        variance_rate: Pointer,
        tick: Pointer,
        partial: Pointer,
        x: Pointer,
        eps: Real,
        sizes: Sizes,
        tracks: int,
        counts: int,
    ) -> None:
        scratch, (start, stride, member, _) = shared(real, MOST_WARPS), place()
        rows, channels, inner, _ = sizes
        count = real(rows * inner)
        if counts and start == 0 and member == 0:
            batches[0] += tick[0]
        for at in range(start, channels, stride):
            center = guess(x, at, rows, channels * inner, inner) if rows * inner else zero
            distances, squares = join(partial, at, sizes, scratch)
            missed, zoom, residual = distances / count, one, zero
            center, variance = center + missed, squares / count - missed * missed
            if not (trusted(center, variance + eps) and missed * missed <= farthest * variance):
                line = at * inner, rows * inner, (rows, inner), (channels * inner, 1)
                found = find_scaling(x, line, 1, eps, scratch)
                if found[0] != zero:
                    zoom, center, residual = found[0], found[1], found[2]
                    variance = found[3] / count
            if member == 0:
                mean, spread = center / zoom, variance / zoom / zoom
                means[at], variances[at] = mean, spread
                if tracks:  # rounded at each step, as the ops of `move_average` are
                    distance = rounded(spread * correction[0]) - running_variances[at]
                    running_means[at] += rounded(mean_rate[0] * (mean - running_means[at]))
                    running_variances[at] += rounded(variance_rate[0] * distance)
                scalings[at], scalings[channels + at] = zoom, center
                scalings[2 * channels + at] = residual
                scalings[3 * channels + at] = maths.sqrt(variance + eps * zoom * zoom)

    pointers = (f"*{dtype} " * 5, "*int64", f"*{dtype} " * 3, "*int64", f"*{dtype} " * 2)
    return Program(kernel, *pointers, dtype, "int64[4] int64 int64")


@gpu_call(writes=6)
def _moments_into(gpu: Gpu, *arrays: Any, eps: float) -> None:
    """The arrays are three results, three running statistics, their four scalars, and the input."""
    *vectors, x = arrays
    over, dtype, running = batch_walk(gpu, 1, x), stored(x.dtype), vectors[3:6]
    partial = planned((over.splits, 2, over.walk.columns), dtype)
    if x.size:
        program = distance_sums(dtype, over.walk.width)
        gpu.launch(program, *over.grid, partial, x, x.shape[2], over.walk)
    program, has = finish_moments(dtype), [each is not None for each in running[1:]]
    # It reads only four elements of a channel, unless that has extreme values.
    work = Work(program.name, bytes_of(*vectors, *running, partial))
    arguments = *vectors, partial, x, eps, (*x.shape, over.splits), *has
    gpu.launch(program, *channel_grid(gpu, x), *arguments, work=work)


@launcher("channel_moments")
@launcher("tracked_moments")
def _moments(
    x: Array, *scalars: Array | None, eps: float, updated: Sequence[Array] = ()
) -> tuple[Array, Array, Array]:
    results = results_of(batch_norm.channel_moments, x, eps)
    running, scalars = [*updated, None, None, None][:3], scalars or (None,) * 4
    _moments_into(*results, *running, *scalars, batch_norm.as_planes(x, x), eps=eps)
    return results
