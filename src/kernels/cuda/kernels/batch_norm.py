"""Batch normalisation with its addend and activation, in three launches each way.

The input is a matrix with a column for each channel and inner place. A thread keeps to a few
columns, so it works out their channels' constants once.
"""

from __future__ import annotations

import functools

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.batch_norm import ACTIVATIONS, Operands
from ...launchers.views import reshape
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes
from ..common.formulas import formulas_for
from ..common.lanes import (
    FOLDING_ROOM,
    Walk,
    fill,
    lanes,
    own_columns,
    sums_writer,
    walk_for,
    width_for,
)
from ..common.rows import LONGEST_FOR_A_WARP, MOST_WARPS, launch_rows, team
from ..language import (
    Program,
    device_function,
    divide,
    maths,
    registers,
    shared,
    specialised,
    stored,
)
from ..runtime.gpu import Gpu, variant
from .variance import rescaling, trust

_RELU, _SILU = ACTIVATIONS.index("relu"), ACTIVATIONS.index("silu")
# The `Scaling` if the moments are the input's own, or else the mean. Then the variance, the weight,
# the bias, epsilon and the `Layout`.
Channels = tuple[Pointer, Pointer, Pointer, Pointer, Real, Sizes]
# A `Layout` is the channels, the inner places, and whether there is a Scaling, a weight and a bias.
_CHANNELS = "{0} {0} {0} {0} {1} int64[5]"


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


@functools.cache
def _joining(dtype: str) -> DeviceFunction:
    """A device function that a whole block calls, for a channel's two sums."""
    zero, (place, total, _) = np.dtype(dtype).type(0), team(True)

    @device_function
    def join(partial: Pointer, channel: int, sizes: Sizes, scratch: Pointer) -> tuple[Real, Real]:
        (_, channels, inner, splits), (_, _, member, size) = sizes, place()
        first = second = zero
        for number in range(member, splits * inner, size):
            split, within = divide(number, inner)
            at = (2 * split * channels + channel) * inner + within
            first, second = first + partial[at], second + partial[at + channels * inner]
        return total(first, scratch), total(second, scratch)

    return join


@specialised
def finish_moments(dtype: str) -> Program:
    real, place = np.dtype(dtype).type, team(True).place
    zero, one, farthest = real(0), real(1), real(16)
    guess, join = _guessing(dtype), _joining(dtype)
    trusted, find_scaling = trust(dtype), rescaling(dtype, True)

    def kernel(
        means: Pointer,
        variances: Pointer,
        scalings: Pointer,
        partial: Pointer,
        x: Pointer,
        eps: Real,
        sizes: Sizes,
    ) -> None:
        scratch, (start, stride, member, _) = shared(real, MOST_WARPS), place()
        rows, channels, inner, _ = sizes
        count = real(rows * inner)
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
                means[at], variances[at] = center / zoom, variance / zoom / zoom
                scalings[at], scalings[channels + at] = zoom, center
                scalings[2 * channels + at] = residual
                scalings[3 * channels + at] = maths.sqrt(variance + eps * zoom * zoom)

    return Program(kernel, f"*{dtype} " * 5, dtype, "int64[4]")


@functools.cache
def _constants(dtype: str) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions. A thread's table has four numbers for each of its columns."""
    real = np.dtype(dtype).type
    zero, one = real(0), real(1)

    @device_function
    def scaling_of(given: Channels, at: int) -> tuple[Real, ...]:
        """A channel's zoom, center, residual, deviation, weight and bias."""
        rows, variances, weights, biases, eps, (channels, _, own, weighted, biased) = given
        weight, bias = weights[at] if weighted else one, biases[at] if biased else zero
        if not own:
            return one, rows[at], zero, maths.sqrt(variances[at] + eps), weight, bias
        residual, deviation = rows[2 * channels + at], rows[3 * channels + at]
        return rows[at], rows[channels + at], residual, deviation, weight, bias

    @device_function
    def enter(
        table: Pointer, lane: int, scaling: Sizes, slope: Real, shift: Real, own: int
    ) -> None:
        table[4 * lane], table[4 * lane + 1], table[4 * lane + 2] = scaling[0], scaling[1], slope
        table[4 * lane + 3] = shift - scaling[2] * slope if own else shift

    @device_function
    def mixed(table: Pointer, lane: int, value: Real) -> Real:
        centered = value * table[4 * lane] - table[4 * lane + 1]
        return centered * table[4 * lane + 2] + table[4 * lane + 3]

    return scaling_of, enter, mixed


@specialised
def channel_mix(dtype: str, width: int, backward: bool) -> Program:
    """Forward, `other` is the addend. Backward, it is the gradient, and `biases` are the bias's."""
    real, (read, write, _), formulas = np.dtype(dtype).type, lanes(width), formulas_for(dtype)
    zero, one, room = real(0), real(1), 4 * width
    (scaling_of, enter, mixed), relu, silu = _constants(dtype), formulas["relu"], formulas["silu"]

    def kernel(
        out: Pointer,
        x: Pointer,
        other: Pointer,
        by_weight: Pointer,
        moments: Pointer,
        variances: Pointer,
        weights: Pointer,
        biases: Pointer,
        eps: Real,
        layout: Sizes,
        walk: Sizes,
        has_other: int,
        activation: int,
    ) -> None:
        table, gains, found = registers(real, room), registers(real, width), registers(real, width)
        (column, first, step, end, _), own = own_columns(walk), layout[2]
        for lane in range(width):
            channel = divide(column + lane, layout[1])[0]
            scaling = scaling_of((moments, variances, weights, biases, eps, layout), channel)
            zoom, _, _, deviation, weight, bias = scaling
            gains[lane] = zoom / deviation * weight if backward else one
            if not backward:
                enter(table, lane, scaling, one / deviation * weight, bias, own)
            elif own:
                pull = -gains[lane] / real(walk[0] * layout[1])
                enter(table, lane, scaling, by_weight[channel] / deviation * pull, bias * pull, own)
        for row in range(first, end, step):
            at = (end - 1 - row) * walk[1] + column  # the sums have left the last rows in the cache
            values = read(x, at)
            others = read(other, at) if has_other else values
            for lane in range(width):
                value = mixed(table, lane, values[lane]) if own or not backward else zero
                found[lane] = value + others[lane] * gains[lane] if has_other else value
                if not backward and activation == _RELU:
                    found[lane] = relu(found[lane], zero, zero, zero)
                elif not backward and activation == _SILU:
                    found[lane] = silu(found[lane], zero, zero, zero)
            write(out, at, found, 0)

    channels = _CHANNELS.format(f"*{dtype}", dtype)
    return Program(kernel, f"*{dtype} " * 4, channels, "int64[6] int64 int64")


@specialised
def gradient_sums(dtype: str, width: int) -> Program:
    """Takes `g` back through the gate and the activation, and sums it as (splits, 2, columns)."""
    real, (read, write, _), write_sums = np.dtype(dtype).type, lanes(width), sums_writer(width)
    zero, one, both, room = real(0), real(1), 2 * width, 4 * width
    (scaling_of, enter, mixed), formulas = _constants(dtype), formulas_for(dtype)
    relu_grad, silu_grad = formulas["relu_grad"], formulas["silu_grad"]

    def kernel(
        partial: Pointer,
        out: Pointer,
        x: Pointer,
        g: Pointer,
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
        options: Sizes,
    ) -> None:
        scratch, sums = shared(real, FOLDING_ROOM), registers(real, both)
        table, found = registers(real, room), registers(real, width)
        channels, (column, first, step, end, split) = registers(np.int64, width), own_columns(walk)
        has_out, has_rectified, has_gate, has_offset, image_rows, activation = options
        fill(sums, both, zero)
        for lane in range(width):
            channels[lane] = divide(column + lane, layout[1])[0]
            scaling = scaling_of((moments, variances, weights, biases, eps, layout), channels[lane])
            enter(table, lane, scaling, one / scaling[3] * scaling[4], scaling[5], layout[2])
        for row in range(first, end, step):
            at = row * walk[1] + column
            values, upstream = read(x, at), read(g, at)
            results = read(rectified, at) if has_rectified else values
            image = divide(row, image_rows)[0] * layout[0] if has_gate or has_offset else 0
            for lane in range(width):
                up = upstream[lane] * gate[image + channels[lane]] if has_gate else upstream[lane]
                up = up + offset[image + channels[lane]] if has_offset else up
                seen = results[lane] if has_rectified else mixed(table, lane, values[lane])
                if activation == _SILU:
                    up = silu_grad(up, seen, zero, zero)
                elif activation == _RELU or has_rectified:
                    up = relu_grad(up, seen, zero, zero)
                found[lane] = up
                sums[lane] += up
                sums[width + lane] += (values[lane] * table[4 * lane] - table[4 * lane + 1]) * up
            if has_out:
                write(out, at, found, 0)
        write_sums(partial, sums, scratch, walk, column, split)

    channels = _CHANNELS.format(f"*{dtype}", dtype)
    return Program(kernel, f"*{dtype} " * 7, channels, "int64[6] int64[6]")


@specialised
def finish_gradients(dtype: str) -> Program:
    real, place = np.dtype(dtype).type, team(True).place
    join, scaling_of = _joining(dtype), _constants(dtype)[0]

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

    return Program(kernel, f"*{dtype} " * 3, _CHANNELS.format(f"*{dtype}", dtype), "int64[4]")


def _walk(gpu: Gpu, given: Operands) -> Walk:
    rows, columns = given.x.shape[0], given.x.shape[1] * given.x.shape[2]
    if not given.x.size:
        return Walk(0, 1, 1, 0, 1, 1)
    large = given.x, given.out, given.addend, given.g, given.rectified
    width = width_for(gpu, *(x and reshape(x, (rows, columns)) for x in large))
    return walk_for(gpu, rows, columns, width)


def _channels(given: Operands, bias: Array | None, eps: float) -> tuple[object, ...]:
    has = [x is not None for x in (given.scaling, given.weight, bias)]
    layout = *given.x.shape[1:], *has
    return given.scaling or given.mean, given.variance, given.weight, bias, eps, layout


def _operands(gpu: Gpu, launch: Launch) -> Operands:
    return Operands(*map(gpu.resident, launch.operands))


def _sum_columns(gpu: Gpu, program: Program, walk: Walk, x: Array, *arguments: object) -> Array:
    partial = planned((walk.splits, 2, walk.columns), x.dtype)
    if walk.splits:
        gpu.launch(program, *walk.grid, partial, *arguments)
    return partial


def _for_each_channel(gpu: Gpu, program: Program, x: Array, walk: Walk, *arguments: object) -> None:
    sizes = *x.shape, walk.splits
    launch_rows(gpu, program, x.shape[1], LONGEST_FOR_A_WARP + 1, *arguments, sizes)


@variant("batch_norm", "channel_moments")
def _channel_moments(gpu: Gpu, launch: Launch) -> None:
    given = _operands(gpu, launch)
    x, walk, results = given.x, _walk(gpu, given), (given.mean, given.variance, given.scaling)
    program = distance_sums(stored(x.dtype), walk.width)
    partial = _sum_columns(gpu, program, walk, x, x, x.shape[2], walk)
    arguments = *results, partial, x, launch.settings.eps
    _for_each_channel(gpu, finish_moments(stored(x.dtype)), x, walk, *arguments)


@variant("batch_norm", "batch_norm", "batch_norm_input_grad")
def _mix(gpu: Gpu, launch: Launch) -> None:
    given, backward = _operands(gpu, launch), launch.kernel.name != "batch_norm"
    other, bias = (given.g, given.by_bias) if backward else (given.addend, given.bias)
    if (walk := _walk(gpu, given)).splits:
        gpu.launch(
            *(channel_mix(stored(given.x.dtype), walk.width, backward), *walk.grid),
            *(given.out, given.x, other, given.by_weight),
            *_channels(given, bias, launch.settings.eps),
            *(walk, other is not None, launch.settings.activation),
        )


@variant("batch_norm", "batch_norm_sums")
def _batch_norm_sums(gpu: Gpu, launch: Launch) -> None:
    given = _operands(gpu, launch)
    x, walk, by_image = given.x, _walk(gpu, given), given.gate or given.offset
    channels = _channels(given, given.bias, launch.settings.eps)
    has = [each is not None for each in (given.out, given.rectified, given.gate, given.offset)]
    image_rows = x.shape[0] // by_image.shape[0] if by_image and x.size else 1
    partial = _sum_columns(
        *(gpu, gradient_sums(stored(x.dtype), walk.width), walk, x),
        *(given.out, x, given.g, given.rectified, given.gate, given.offset, *channels),
        *(walk, (*has, image_rows, launch.settings.activation)),
    )
    arguments = given.by_weight, given.by_bias, partial, *channels
    _for_each_channel(gpu, finish_gradients(stored(x.dtype)), x, walk, *arguments)
