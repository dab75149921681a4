"""Layer, RMS and batch normalisation on arrays."""

import math

from ._array import Array, empty, scalar
from ._elementwise import Formula, contiguous, full
from ._launch import Kernel
from ._reductions import squares, total
from ._views import move_axis, reshape, subscript

_NORMALIZE = Kernel("norms", "normalize")
_NORMALIZE_GRAD = Kernel("norms", "normalize_grad")
_MIX, _SUM = Kernel("norms", "mix_channels"), Kernel("norms", "sum_channels")
_ADD, _MULTIPLY, _RSQRT = Formula("add", 2), Formula("multiply", 2), Formula("rsqrt", 1)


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
    _NORMALIZE(_dense_rows(out), *operands, ints=(centered,), reals=(eps,), op_name=name)
    return out


def normalize_grad(
    g: Array, x: Array, weight: Array | None, centered: bool, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    out, rows = empty(x.shape, x.dtype), _dense_rows(x)
    partial = _partial_sums(x, *rows.shape)
    operands = _dense_rows(out), partial, _dense_rows(g), rows, _dense(weight)
    name = "layer_norm_grad" if centered else "rms_norm_grad"
    _NORMALIZE_GRAD(*operands, ints=(centered,), reals=(eps,), op_name=name)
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


def channel_moments(x: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel, which is axis 1."""
    axes, count = (0, *range(2, x.ndim)), x.size // max(x.shape[1], 1)
    mean = total(x, axes, False, count)
    return mean, squares(x, mean, axes, False, count)


def _scales(variance: Array, weight: Array | None, eps: float) -> tuple[Array, Array]:
    inverse = _RSQRT(_ADD(variance, scalar(eps, variance.dtype)))
    return inverse, inverse if weight is None else _MULTIPLY(inverse, weight)


def batch_norm(
    x: Array, mean: Array, variance: Array, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    out, scale = _empty_as(x), contiguous(_scales(variance, weight, eps)[1])
    shift = full(mean.shape, 0, x.dtype) if bias is None else contiguous(bias)
    planes = _by_channels(out, x), _by_channels(x, x)
    _MIX(*planes, contiguous(mean), scale, shift, None, None, op_name="batch_norm")
    return out


def batch_norm_grad(
    g: Array, x: Array, mean: Array, variance: Array, weight: Array | None, eps: float, own: bool
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias. `own` says that the moments are those of x."""
    planes, upstream, mean = _by_channels(x, x), _by_channels(g, x), contiguous(mean)
    outer, channels, inner = planes.shape
    partial = _partial_sums(x, outer if inner == 1 else outer * channels, channels)
    _SUM(partial, planes, upstream, mean, op_name="batch_norm_grad")
    aligned, plain = _joined(partial)
    inverse, scale = _scales(variance, weight, eps)
    by_weight, out = _MULTIPLY(aligned, inverse), _empty_as(x)
    if own:
        pull = _MULTIPLY(scale, scalar(-1 / max(outer * inner, 1), x.dtype))
        slope, shift = _MULTIPLY(_MULTIPLY(by_weight, inverse), pull), _MULTIPLY(plain, pull)
        operands = planes, mean, slope, shift, upstream, contiguous(scale)
        _MIX(_by_channels(out, x), *operands, op_name="batch_norm_grad")
    else:
        _MULTIPLY(upstream, reshape(scale, (channels, 1)), out=_by_channels(out, x))
    return out, by_weight, plain
