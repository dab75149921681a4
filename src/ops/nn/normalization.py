"""Layer, RMS and batch normalisation."""

from __future__ import annotations

import math
from typing import Any

from ...core.batching import by_rows
from ...core.context import changed
from ...core.dispatch import Op, is_differentiated
from ...core.op import ANY_ONE_DTYPE, BY_DECOMPOSITION, in_place, with_activations
from ...core.promotion import promote_optional
from ...core.tensor import Tensor, Variable
from ...core.typing import Axes, Axis, TensorLike
from ...kernels.launchers import batch_norm as _batch_norm
from ...kernels.launchers import norms as _norms
from ...kernels.launchers.variance import Scaling
from ..arguments import named, real
from ..basic import RESHAPE
from ..math.arithmetic import clip, maximum, rsqrt, sqrt, square
from ..math.reductions import mean, sum
from ..math.variance import var, zoomed
from ..precision import narrowed, widened
from ..shape.creation import zeros

__all__ = ["batch_norm", "layer_norm", "rms_norm"]
_EPSILONS = {2: 2.0**-7, 4: 2.0**-23, 8: 2.0**-52}  # of the floats, by their size in bytes
_FARTHEST_STALL = 1e-4  # of a running statistic from its target, as a share of it
# Any operand may be bfloat16. A norm's result then has the dtype of x, and the rest are float32.
_MIXED = ANY_ONE_DTYPE._replace(mixes=True)
_NORM_DTYPES = with_activations("x", dtype=[0], base=_MIXED)
_GRADIENT_DTYPES = with_activations("g x", dtype=[0], base=_MIXED)


def affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def _standardized(x: Tensor, axes: Axes, centered: bool, eps: float) -> tuple[Tensor, Tensor]:
    """The standardised elements, and one over their standard deviation."""
    distances, zoom = zoomed(x, axes, centered, eps)
    deviation = sqrt(mean(square(distances), axes, True) + square(math.sqrt(eps) * zoom))
    return distances / deviation, zoom / deviation


def _through_moments(up: Tensor, unit: Tensor, axes: Axis, centered: bool) -> Tensor:
    """The gradient, minus its components through the mean and the variance."""
    rest = up - unit * mean(up * unit, axes, True)
    return rest - mean(up, axes, True) if centered else rest


def _rows(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centered: bool, eps: float
) -> Tensor:
    unit, _ = _standardized(widened(x), (x.ndim - 1,), centered, eps)
    return narrowed(affine(unit, widened(weight), widened(bias)), x.dtype)


def rows_grad(
    g: Tensor, x: Tensor, weight: Tensor | None, centered: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    g, x, weight = widened(g), widened(x), widened(weight)
    (unit, scale), rows = _standardized(x, (x.ndim - 1,), centered, eps), tuple(range(x.ndim - 1))
    by_x = _through_moments(affine(g, weight, None), unit, -1, centered) * scale
    return by_x, sum(g * unit, rows), sum(g, rows)


def column(vector: Tensor | None, x: Tensor) -> Any:
    return None if vector is None else RESHAPE(vector, (vector.size, *[1] * (x.ndim - 2)))


def channel_units(
    x: Tensor, center: Tensor, variance: Tensor, own: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    x = widened(x)
    if own is not None:
        return _standardized(x, (0, *range(2, x.ndim)), True, eps)
    scale = column(rsqrt(widened(variance) + eps), x)
    return (x - column(widened(center), x)) * scale, scale


def _channels(
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    unit, _ = channel_units(x, center, variance, own, eps)
    weight, bias = widened(weight), widened(bias)
    return narrowed(affine(unit, column(weight, x), column(bias, x)), x.dtype)


def _channels_grad(
    g: Tensor,
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (unit, scale), axes = channel_units(x, center, variance, own, eps), (0, *range(2, x.ndim))
    g, weight = widened(g), widened(weight)
    up = affine(g, column(weight, x), None)
    by_x = (up if own is None else _through_moments(up, unit, axes, True)) * scale
    return by_x, sum(g * unit, axes), sum(g, axes)


def _channels_rule(
    g: Tensor,
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    eps: float,
) -> list[Tensor | None]:
    by_x, by_weight, by_bias = BATCH_NORM_GRAD(g, x, center, variance, own, weight, eps)
    return [by_x, None, None, None, by_weight, by_bias]


def _moments_in_ops(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The Scaling is left as zeros, since only kernels read it."""
    x, axes = widened(x), (0, *range(2, x.ndim))
    values, zoom = zoomed(x, axes, False)
    rough = mean(values, axes, True)
    center = RESHAPE((rough + mean(values - rough, axes, True)) / zoom, x.shape[1:2])
    return center, var(x, axes), zeros((len(Scaling._fields), x.shape[1]), x.dtype)


def _rows_grad_op(name: str) -> Op:
    return Op(
        name,
        _norms.normalize_grad,
        "g x weight",
        "centered eps",
        vjp=BY_DECOMPOSITION,
        decomposition=rows_grad,
        dtypes=_GRADIENT_DTYPES,
    )


def _rows_op(name: str, gradient: Op) -> Op:
    return Op(
        name,
        _norms.normalize,
        "x weight bias",
        "centered eps",
        backward=gradient,
        decomposition=_rows,
        dtypes=_NORM_DTYPES,
        batch=by_rows,
    )


LAYER_NORM_GRAD, RMS_NORM_GRAD = _rows_grad_op("layer_norm_grad"), _rows_grad_op("rms_norm_grad")
LAYER_NORM, RMS_NORM = _rows_op("layer_norm", LAYER_NORM_GRAD), _rows_op("rms_norm", RMS_NORM_GRAD)
MOMENTS = Op(
    "channel_moments",
    _batch_norm.channel_moments,
    "x",
    "eps",
    label="batch_norm",
    decomposition=_moments_in_ops,
    dtypes=with_activations("x", base=_MIXED),
)
BATCH_NORM_GRAD = Op(
    "batch_norm_grad",
    _batch_norm.batch_norm_grad,
    "g x center variance own weight",
    "eps",
    vjp=BY_DECOMPOSITION,
    decomposition=_channels_grad,
    dtypes=_GRADIENT_DTYPES,
    overwrites=True,
)
# `own` is the input's Scaling, given if the moments are its own. The rule then goes through them.
BATCH_NORM = Op(
    "batch_norm",
    _batch_norm.batch_norm,
    "x center variance own weight bias",
    "eps",
    backward=in_place(_channels_rule),
    decomposition=_channels,
    dtypes=_NORM_DTYPES,
)


def check_vectors(x: Tensor, axis: int, eps: float, **vectors: Tensor | None) -> float:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"shape {x.shape} has too few axes")
    for what, vector in vectors.items():
        if vector is not None and vector.shape != (x.shape[axis],):
            raise ValueError(f"{what} of shape {vector.shape} does not fit shape {x.shape}")
    if not real("eps", eps) >= 0:
        raise ValueError(f"eps must not be negative, as {eps} is")
    return float(eps)


def move_average(average: Variable, target: Tensor, momentum: float) -> None:
    """Move a running statistic by `momentum` of its distance from `target`.

    A step of less than half an ulp is lost in rounding, so the average would stall before its
    target. If the momentum is small enough for that to matter, a step is at least one ulp.
    """
    epsilon = _EPSILONS[average.dtype.itemsize]
    with changed(recorders=()):
        start = average if average.dtype == target.dtype else average.astype(target.dtype)
        distance = target - start
        step = momentum * distance
        if 0 < momentum < epsilon / _FARTHEST_STALL:
            longest = maximum(abs(step), abs(start) * (0.51 * epsilon))
            step = clip(distance, -longest, longest)
        moved = start + step
    average.assign(moved)


@named
def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last axis mean 0 and variance 1, then scale and shift each element."""
    x, weight, bias = promote_optional("layer_norm", x, weight, bias)
    return LAYER_NORM(x, weight, bias, True, check_vectors(x, -1, eps, weight=weight, bias=bias))


@named
def rms_norm(x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-5) -> Tensor:
    """Divide the last axis by its root mean square, then scale each element."""
    x, weight = promote_optional("rms_norm", x, weight)
    return RMS_NORM(x, weight, None, False, check_vectors(x, -1, eps, weight=weight))


@named
def batch_norm(
    x: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel (axis 1), then scale and shift it.

    In `training`, or with no running statistics, this uses the batch's own. Running ones must then
    be Variables, and move towards those by `momentum`.
    """
    running = running_mean, running_var
    x, center, variance, weight, bias = promote_optional("batch_norm", x, *running, weight, bias)
    eps = check_vectors(
        x, 1, eps, running_mean=center, running_var=variance, weight=weight, bias=bias
    )
    if (center is None) != (variance is None):
        raise ValueError("give both running_mean and running_var, or neither")
    if center is not None and not training:
        exact = is_differentiated(center) or is_differentiated(variance)
        return (_channels if exact else BATCH_NORM)(x, center, variance, None, weight, bias, eps)
    count, momentum = x.size // max(x.shape[1], 1), real("momentum", momentum)
    if count < 2:
        raise ValueError(
            f"training needs more than one value for each channel, not shape {x.shape}"
        )
    if center is not None and not all(isinstance(each, Variable) for each in running):
        raise TypeError("in training, running_mean and running_var must be Variables")
    own_mean, own_variance, scaling = MOMENTS(x, eps)
    out = BATCH_NORM(x, own_mean, own_variance, scaling, weight, bias, eps)
    if isinstance(running_mean, Variable) and isinstance(running_var, Variable):
        with changed(recorders=()):
            unbiased = own_variance * (count / (count - 1))
        move_average(running_mean, own_mean, momentum)
        move_average(running_var, unbiased, momentum)
    return out
