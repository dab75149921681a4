"""Batch normalisation on arrays, whose channels are axis 1."""

import math
from typing import NamedTuple

import numpy as np

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .spreads import Scaling
from .views import move_axis, reshape

_MOMENTS, _FORWARD = Kernel("batch_norm", "channel_moments"), Kernel("batch_norm", "batch_norm")
_SUMS = Kernel("batch_norm", "batch_norm_sums")
_INPUT_GRAD = Kernel("batch_norm", "batch_norm_input_grad")
ACTIVATIONS = (None, "relu", "silu")  # in the order of the kernels' numbers for them
_TABLE_ROWS = 5


class Operands(NamedTuple):
    """The row-major operands of the kernels, each of which takes only some.

    `x`, `out`, `addend`, `g` and `rectified` are (outer, channels, inner). Those that say nothing
    else have an element for each channel.
    """

    x: Array
    out: Array | None = None
    mean: Array | None = None
    variance: Array | None = None
    scaling: Array | None = None  # the rows of a Scaling, if the moments are those of `x`
    weight: Array | None = None
    bias: Array | None = None
    table: Array | None = None  # room for the kernel's five numbers for each channel
    addend: Array | None = None
    g: Array | None = None
    by_weight: Array | None = None
    by_bias: Array | None = None
    partial: Array | None = None  # room for (chunks, 2, channels) sums in float64
    rectified: Array | None = None  # the result of a relu, which masks the gradient
    gate: Array | None = None  # (images, channels)
    offset: Array | None = None  # (images, channels)


class _Order:
    """How the kernels see an input and the arrays of its shape: with the channels last, or not."""

    def __init__(self, x: Array) -> None:
        batch, channels, *rest = self._shape = x.shape
        pixels = math.prod(rest)
        self._channels_last = x.strides[1] == 1 and channels > 1
        self._planes = (
            (batch * pixels, channels, 1) if self._channels_last else (batch, channels, pixels)
        )
        self._dtype = x.dtype

    def planes(self, array: Array) -> Array:
        """The array as (outer, channels, inner), which is a copy if it lies another way."""
        if self._channels_last:
            array = move_axis(array, 1, array.ndim - 1)
        return reshape(contiguous(array), self._planes)

    def result(self, donor: Array | None = None) -> Array:
        """A new array that lies as the input does, or else a donated one."""
        if donor is not None and donor.donated:
            moved = move_axis(donor, 1, donor.ndim - 1) if self._channels_last else donor
            if moved.contiguous:
                donor.donated = False
                return donor
        if not self._channels_last:
            return empty(self._shape, self._dtype)
        batch, channels, *rest = self._shape
        return move_axis(empty((batch, *rest, channels), self._dtype), len(rest) + 1, 1)


def _dense(array: Array | None) -> Array | None:
    return None if array is None else contiguous(array)


def _partial_sums(planes: Array) -> Array:
    """The shape alone sets the chunks. Each reads far more than its sums take to write and join."""
    outer, channels, inner = planes.shape
    values = outer * inner
    chunks = min(max(values // 64, min(values // 8, 4)), planes.size // 16384, 64)
    return empty((max(chunks, 1), 2, channels), np.float64)


def channel_moments(x: Array, eps: float) -> tuple[Array, Array, Array]:
    """The mean, the variance and the rows of the Scaling of each channel."""
    planes, channels, dtype = _Order(x).planes(x), x.shape[1], x.dtype
    mean, variance = empty((channels,), dtype), empty((channels,), dtype)
    scaling = empty((len(Scaling._fields), channels), dtype)
    operands = Operands(planes, None, mean, variance, scaling, partial=_partial_sums(planes))
    _MOMENTS(*operands, eps=eps, op_name="batch_norm")
    return mean, variance, scaling


def _operands(
    order: _Order, x: Array, out: Array, *by_channel: Array | None, **others: Array | None
) -> Operands:
    """`by_channel` holds the mean, the variance, the Scaling, the weight and perhaps the bias."""
    others["table"] = empty((_TABLE_ROWS, x.shape[1]), x.dtype)
    return Operands(order.planes(x), order.planes(out), *map(_dense, by_channel), **others)


def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> Array:
    """`own` holds the Scaling of `x`, if the moments are its own."""
    return activated_batch_norm(x, mean, variance, own, weight, bias, None, eps, None)


def activated_batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    addend: Array | None,
    eps: float,
    activation: str | None,
) -> Array:
    order = _Order(x)
    out, addend = order.result(), addend and order.planes(addend)
    operands = _operands(order, x, out, mean, variance, own, weight, bias, addend=addend)
    _FORWARD(*operands, eps=eps, activation=ACTIVATIONS.index(activation), op_name="batch_norm")
    return out


def _by_image(array: Array | None, x: Array) -> Array | None:
    return array and reshape(contiguous(array), x.shape[:2])


def batch_norm_sums(
    g: Array,
    gate: Array | None,
    offset: Array | None,
    rectified: Array | None,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    activation: str | None,
) -> tuple[Array, Array, Array]:
    """The gradients of the norm's result, its weight and its bias.

    `g * gate + offset` is that of the activation's result. Relu's is masked by `rectified`, if the
    relu's input was not the norm's result alone.
    """
    order = _Order(x)
    out = order.result(g)
    by_weight, by_bias = empty(mean.shape, x.dtype), empty(mean.shape, x.dtype)
    operands = _operands(order, x, out, mean, variance, own, weight, bias)
    operands = operands._replace(
        g=order.planes(g),
        by_weight=by_weight,
        by_bias=by_bias,
        partial=_partial_sums(operands.x),
        rectified=rectified and order.planes(rectified),
        gate=_by_image(gate, x),
        offset=_by_image(offset, x),
    )
    _SUMS(*operands, eps=eps, activation=ACTIVATIONS.index(activation), op_name="batch_norm_grad")
    return out, by_weight, by_bias


def batch_norm_input_grad(
    g: Array,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    by_weight: Array,
    by_bias: Array,
    eps: float,
) -> Array:
    """From the three results of `batch_norm_sums`."""
    order = _Order(x)
    out, sums = order.result(g), {"by_weight": _dense(by_weight), "by_bias": _dense(by_bias)}
    operands = _operands(order, x, out, mean, variance, own, weight, g=order.planes(g), **sums)
    _INPUT_GRAD(*operands, eps=eps, activation=0, op_name="batch_norm_grad")
    return out


def batch_norm_grad(
    g: Array,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    eps: float,
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    order = _Order(x)
    out, by_weight, by_bias = (
        order.result(g),
        empty(mean.shape, x.dtype),
        empty(mean.shape, x.dtype),
    )
    others = {"g": order.planes(g), "by_weight": by_weight, "by_bias": by_bias}
    operands = _operands(order, x, out, mean, variance, own, weight, **others)
    summing = operands._replace(out=None, partial=_partial_sums(operands.x))
    _SUMS(*summing, eps=eps, activation=0, op_name="batch_norm_grad")
    _INPUT_GRAD(*operands, eps=eps, activation=0, op_name="batch_norm_grad")
    return out, by_weight, by_bias
