"""Layer, RMS and batch normalisation on arrays."""

import math

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel
from .elementwise import Formula, contiguous, full
from .reductions import total
from .spreads import scaling_from, spread
from .views import move_axis, reshape, subscript

_NORMALIZE = Kernel("norms", "normalize")
_NORMALIZE_GRAD = Kernel("norms", "normalize_grad")
_MIX, _SUM = Kernel("norms", "mix_channels"), Kernel("norms", "sum_channels")
_ADD, _MULTIPLY, _RSQRT = Formula("add", 2), Formula("multiply", 2), Formula("rsqrt", 1)
_SUBTRACT, _DIVIDE = Formula("subtract", 2), Formula("divide", 2)
_RECIPROCAL = Formula("reciprocal", 1)


def _dense_rows(x: Array) -> Array:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return rows if rows.strides[1] == 1 else contiguous(rows)


def _dense(vector: Array | None) -> Array | None:
    return None if vector is None else contiguous(vector)


def _partial_sums(x: Array, runs: int, count: int) -> Array:
    """Room for two sums of `count` from each chunk of the runs. The shape alone sets the chunks."""
    return empty(
        (max(1, min(runs // 8, x.size // 16384, max(64, runs // 1024))), 2, count), x.dtype
    )


def _joined(partial: Array) -> tuple[Array, Array]:
    sums = total(partial, (0,), False)
    return subscript(sums, (0,)), subscript(sums, (1,))


def normalize(
    x: Array, weight: Array | None, bias: Array | None, centered: bool, eps: float
) -> Array:
    """Over the last axis: layer normalisation, or RMS normalisation if not `centered`."""
    out, operands = empty(x.shape, x.dtype), (_dense_rows(x), _dense(weight), _dense(bias))
    name = "layer_norm" if centered else "rms_norm"
    _NORMALIZE(_dense_rows(out), *operands, centered=centered, eps=eps, op_name=name)
    return out


def normalize_grad(
    g: Array, x: Array, weight: Array | None, centered: bool, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    out, rows = empty(x.shape, x.dtype), _dense_rows(x)
    partial = _partial_sums(x, *rows.shape)
    operands = _dense_rows(out), partial, _dense_rows(g), rows, _dense(weight)
    name = "layer_norm_grad" if centered else "rms_norm_grad"
    _NORMALIZE_GRAD(*operands, centered=centered, eps=eps, op_name=name)
    return out, *_joined(partial)


def _by_channels(x: Array, like: Array) -> Array:
    """Row-major (outer, channels, inner), with the channels last if `like` has them so."""
    batch, channels, *rest = x.shape
    if like.strides[1] == 1:
        return reshape(
            contiguous(move_axis(x, 1, x.ndim - 1)), (batch * math.prod(rest), channels, 1)
        )
    return reshape(contiguous(x), (batch, channels, math.prod(rest)))


def _empty_as(x: Array) -> Array:
    if x.strides[1] != 1:
        return empty(x.shape, x.dtype)
    return move_axis(empty(move_axis(x, 1, x.ndim - 1).shape, x.dtype), x.ndim - 1, 1)


def channel_moments(x: Array, eps: float) -> tuple[Array, Array, Array]:
    """The mean, the variance and the rows of the Scaling of each channel, which is axis 1."""
    axes, count = (0, *range(2, x.ndim)), x.size // max(x.shape[1], 1)
    variance, rows = spread(x, axes, False, count, False, eps)
    scaling = scaling_from(rows)
    return _DIVIDE(scaling.center, scaling.zoom), variance, rows


def _weighted(inverse: Array, weight: Array | None) -> Array:
    return contiguous(inverse if weight is None else _MULTIPLY(inverse, weight))


def _inverse_deviation(variance: Array, eps: float) -> Array:
    return _RSQRT(_ADD(variance, scalar(eps, variance.dtype)))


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
    out, zoom = _empty_as(x), None
    shift = full(mean.shape, 0, x.dtype) if bias is None else contiguous(bias)
    if own is None:
        center, scale = contiguous(mean), _weighted(_inverse_deviation(variance, eps), weight)
    else:
        zoom, center, residual, deviation = scaling_from(own)
        scale = _weighted(_RECIPROCAL(deviation), weight)
        shift = _SUBTRACT(shift, _MULTIPLY(residual, scale))
    planes = _by_channels(out, x), _by_channels(x, x)
    _MIX(*planes, center, scale, shift, None, None, zoom, op_name="batch_norm")
    return out


def _channel_sums(
    planes: Array, upstream: Array, center: Array, zoom: Array | None
) -> tuple[Array, Array]:
    """Of `g * (x * zoom - center)`, and of `g`."""
    outer, channels, inner = planes.shape
    partial = _partial_sums(planes, outer if inner == 1 else outer * channels, channels)
    _SUM(partial, planes, upstream, center, zoom, op_name="batch_norm_grad")
    return _joined(partial)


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
    out, planes, upstream = _empty_as(x), _by_channels(x, x), _by_channels(g, x)
    outer, channels, inner = planes.shape
    if own is None:
        aligned, unweighted = _channel_sums(planes, upstream, contiguous(mean), None)
        inverse = _inverse_deviation(variance, eps)
        scale = reshape(_weighted(inverse, weight), (channels, 1))
        _MULTIPLY(upstream, scale, out=_by_channels(out, x))
        return out, _MULTIPLY(aligned, inverse), unweighted
    zoom, center, residual, deviation = scaling_from(own)
    aligned, unweighted = _channel_sums(planes, upstream, center, zoom)
    by_weight = _DIVIDE(_SUBTRACT(aligned, _MULTIPLY(residual, unweighted)), deviation)
    scale = _weighted(_DIVIDE(zoom, deviation), weight)
    pull = _MULTIPLY(scale, scalar(-1 / max(outer * inner, 1), x.dtype))
    slope = _MULTIPLY(_DIVIDE(by_weight, deviation), pull)
    shift = _SUBTRACT(_MULTIPLY(unweighted, pull), _MULTIPLY(residual, slope))
    operands = planes, center, slope, shift, upstream, scale, zoom
    _MIX(_by_channels(out, x), *operands, op_name="batch_norm_grad")
    return out, by_weight, unweighted
