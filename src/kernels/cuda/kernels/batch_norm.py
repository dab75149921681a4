"""Batch normalisation. The work for each channel, and the sums, are those of other variants."""

from __future__ import annotations

from ...arrays.array import Array, scalar
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.batch_norm import ACTIVATIONS, Operands
from ...launchers.elementwise import Formula, copy, full
from ...launchers.reductions import total
from ...launchers.spreads import Scaling, scaling_from, spread
from ...launchers.views import reshape, subscript
from ..language import Program, divide, grid_thread, grid_threads, specialised
from ..runtime.gpu import Gpu, variant
from .aliases import Pointer, Sizes

_ADD, _SUBTRACT = Formula("add", 2), Formula("subtract", 2)
_MULTIPLY, _DIVIDE, _SQRT = Formula("multiply", 2), Formula("divide", 2), Formula("sqrt", 1)
_ACTIVATIONS = {name: Formula(name, 1) for name in ACTIVATIONS if name}
_GRADIENTS = {name: Formula(f"{name}_grad", 2) for name in _ACTIVATIONS}


@specialised
def channel_mix(dtype: str) -> Program:
    """`(x * zoom - center) * slope + shift + other * gain`, with those five as a table's rows."""

    def kernel(out: Pointer, x: Pointer, other: Pointer, table: Pointer, sizes: Sizes) -> None:
        count, channels, inner, with_other = sizes
        for index in range(grid_thread(), count, grid_threads()):
            at = divide(divide(index, inner)[0], channels)[1]
            value = x[index] * table[at] - table[channels + at]
            value = value * table[2 * channels + at] + table[3 * channels + at]
            out[index] = value + other[index] * table[4 * channels + at] if with_other else value

    return Program(kernel, f"*{dtype} " * 4, "int64[4]")


@specialised
def channel_terms(dtype: str) -> Program:
    def kernel(out: Pointer, x: Pointer, g: Pointer, table: Pointer, sizes: Sizes) -> None:
        count, channels, inner = sizes
        for index in range(grid_thread(), count, grid_threads()):
            at = divide(divide(index, inner)[0], channels)[1]
            out[index] = (x[index] * table[at] - table[channels + at]) * g[index]

    return Program(kernel, f"*{dtype} " * 4, "int64[3]")


def _given(array: Array | None) -> Array:
    assert array is not None
    return array


def _scaling(operands: Operands, eps: float) -> Scaling:
    if operands.scaling is not None:
        return scaling_from(operands.scaling)
    mean, dtype = _given(operands.mean), operands.x.dtype
    deviation = _SQRT(_ADD(_given(operands.variance), scalar(eps, dtype)))
    return Scaling(full(mean.shape, 1, dtype), mean, full(mean.shape, 0, dtype), deviation)


def _weighted(operands: Operands, values: Array) -> Array:
    return values if operands.weight is None else _MULTIPLY(values, operands.weight)


def _fill_table(
    operands: Operands, scaling: Scaling, slope: Array, shift: Array, gain: Array
) -> None:
    if operands.scaling is not None:
        shift = _SUBTRACT(shift, _MULTIPLY(scaling.residual, slope))
    for number, row in enumerate((scaling.zoom, scaling.center, slope, shift, gain)):
        copy(row, subscript(_given(operands.table), (number,)))


def _fill_forward_table(operands: Operands, eps: float) -> None:
    scaling, one = _scaling(operands, eps), scalar(1, operands.x.dtype)
    slope = _weighted(operands, _DIVIDE(one, scaling.deviation))
    _fill_table(operands, scaling, slope, operands.bias or scalar(0, one.dtype), one)


def _mix(gpu: Gpu, operands: Operands, out: Array | None, other: Array | None) -> None:
    x = operands.x
    sizes = x.size, *x.shape[1:], other is not None
    gpu.launch_over(channel_mix(x.dtype.name), x.size, out, x, other, operands.table, sizes)


@variant("batch_norm", "channel_moments")
def _channel_moments(gpu: Gpu, launch: Launch) -> None:
    operands = Operands(*launch.operands)
    outer, _, inner = operands.x.shape
    with gpu.planned():
        variance, rows = spread(
            operands.x, (0, 2), False, outer * inner, False, launch.settings.eps
        )
        scaling = scaling_from(rows)
        _DIVIDE(scaling.center, scaling.zoom, out=operands.mean)
        copy(variance, operands.variance)
        copy(rows, operands.scaling)


@variant("batch_norm", "batch_norm")
def _batch_norm(gpu: Gpu, launch: Launch) -> None:
    operands = Operands(*launch.operands)
    with gpu.planned():
        _fill_forward_table(operands, launch.settings.eps)
    _mix(gpu, operands, operands.out, operands.addend)
    if activation := ACTIVATIONS[launch.settings.activation]:
        with gpu.planned():
            _ACTIVATIONS[activation](_given(operands.out), out=operands.out)


def _through_activation(gpu: Gpu, operands: Operands, activation: str | None) -> None:
    x, g, seen = operands.x, _given(operands.g), operands.rectified
    if seen is None and activation:
        _mix(gpu, operands, seen := planned(x.shape, x.dtype), None)
    with gpu.planned():
        for formula, by_image in (_MULTIPLY, operands.gate), (_ADD, operands.offset):
            if by_image is not None and x.size:
                images, channels = by_image.shape
                split = reshape(g, (images, x.shape[0] // images, *x.shape[1:]))
                g = reshape(formula(split, reshape(by_image, (images, 1, channels, 1))), x.shape)
        if seen is None:
            copy(g, operands.out)
        else:
            _GRADIENTS[activation or "relu"](g, seen, out=operands.out)


@variant("batch_norm", "batch_norm_sums")
def _batch_norm_sums(gpu: Gpu, launch: Launch) -> None:
    operands, eps = Operands(*launch.operands), launch.settings.eps
    with gpu.planned():
        _fill_forward_table(operands, eps)
    if operands.out is not None:
        _through_activation(gpu, operands, ACTIVATIONS[launch.settings.activation])
    x, g = operands.x, _given(operands.out or operands.g)
    terms, sizes = planned(x.shape, x.dtype), (x.size, *x.shape[1:])
    gpu.launch_over(channel_terms(x.dtype.name), x.size, terms, x, g, operands.table, sizes)
    with gpu.planned():
        scaling, by_bias = _scaling(operands, eps), copy(total(g, (0, 2), False), operands.by_bias)
        aligned = total(terms, (0, 2), False)
        if operands.scaling is not None:
            aligned = _SUBTRACT(aligned, _MULTIPLY(scaling.residual, by_bias))
        _DIVIDE(aligned, scaling.deviation, out=operands.by_weight)


@variant("batch_norm", "batch_norm_input_grad")
def _batch_norm_input_grad(gpu: Gpu, launch: Launch) -> None:
    operands = Operands(*launch.operands)
    outer, channels, inner = operands.x.shape
    with gpu.planned():
        scaling = _scaling(operands, launch.settings.eps)
        gain = _weighted(operands, _DIVIDE(scaling.zoom, scaling.deviation))
        if operands.scaling is None:
            _MULTIPLY(_given(operands.g), reshape(gain, (channels, 1)), out=operands.out)
        else:
            pull = _MULTIPLY(gain, scalar(-1 / max(outer * inner, 1), gain.dtype))
            slope = _MULTIPLY(_DIVIDE(_given(operands.by_weight), scaling.deviation), pull)
            _fill_table(operands, scaling, slope, _MULTIPLY(_given(operands.by_bias), pull), gain)
    if operands.scaling is not None:
        _mix(gpu, operands, operands.out, operands.g)
