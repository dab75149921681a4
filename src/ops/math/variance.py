"""Variances, standard deviations and norms. They overflow or underflow only if the result does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import ASTYPE, as_float
from ...core.tensor import Tensor
from ...core.typing import Axes, Axis, TensorLike
from ...kernels.arrays.array import float_info
from ...kernels.launchers import variance as _variance
from ..arguments import distinct_axes, flag, named, real
from ..basic import elementwise
from ..formulas import loop_only
from ..precision import rounded_once
from ..shape.creation import ones, stop_gradient, zeros
from . import reductions as reduce
from .arithmetic import abs, clip, div_no_nan, floor, log, maximum, sqrt, square
from .logic import isinf, where
from .reductions import SUM, in_reduced_shape, reduced_count, with_kept_axes

__all__ = ["norm", "std", "var"]
SHRINK = 2.0**-16  # scaled by this, the norm of up to 2**32 elements cannot overflow


class Zoomed(NamedTuple):
    """Distances from the mean or from zero, times a power of two that makes them safe to square."""

    distances: Tensor
    zoom: Tensor


def zoomed(x: Tensor, axes: Axes, centered: bool, eps: float = 0) -> Zoomed:
    """What the kernels do for extreme values, in simple ops and for all values."""
    if not x.size:
        return Zoomed(x, ones((), x.dtype, device=x.device))
    fixed = stop_gradient(x)
    high, low = reduce.max(fixed, axes, True), reduce.min(fixed, axes, True)
    size = maximum(maximum(high, -low), math.sqrt(eps))
    # The limit leaves room for gradients, which are divided by the zoom.
    limit = float_info(x.dtype).maxexp * 3 // 4
    exponent = clip(floor(log(where(size > 0, size, 1)) / math.log(2)), -limit, limit)
    if not centered:
        zoom = 2.0**-exponent
        return Zoomed(x * zoom, zoom)
    # If the elements are equal, the variance is just `eps`, which scaling must not underflow.
    equal = high == low
    zoom = 2.0 ** where(equal, 0, -exponent)
    rough = x * zoom - where(equal, high, reduce.mean(where(equal, 0, fixed * zoom), axes, True))
    return Zoomed(rough - reduce.mean(rough, axes, True), zoom)


def _root(x: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def _unfused_norm(x: Tensor, axes: Axes, keep: bool, shrink: float) -> Tensor:
    distances, zoom = zoomed(x, axes, False)
    length = _root(SUM(square(distances), axes, keepdims=True))
    return in_reduced_shape((length if shrink == 1 else length * shrink) / zoom, x, axes, keep)


def _unfused_spread(
    x: Tensor, axes: Axes, keep: bool, divisor: float, root: bool
) -> tuple[Tensor, Tensor]:
    """The Scaling is left as zeros, since only kernels read it."""
    distances, zoom = zoomed(x, axes, True)
    variance = SUM(square(distances), axes, keepdims=True, divisor=divisor)
    result = (_root(variance) if root else variance / zoom) / zoom
    rows = zeros((len(_variance.Scaling._fields), result.size), x.dtype, device=x.device)
    return in_reduced_shape(result, x, axes, keep), rows


def _unfused_spread_grad(
    g: Tensor, x: Tensor, _rows: Tensor, axes: Axes, divisor: float, root: bool
) -> Tensor:
    (distances, zoom), g = zoomed(x, axes, True), with_kept_axes(g, x, axes)
    if root:
        return (
            div_no_nan(
                distances, _root(SUM(square(distances), axes, keepdims=True, divisor=divisor))
            )
            * g
        )
    return distances * g / zoom


def _spread_rule(
    g: Sequence[Tensor], out: Sequence[Tensor], x: Tensor, axes: Axes, divisor: float, root: bool
) -> list[Tensor]:
    _, scaling = out
    return [
        _SPREAD_GRAD(g[0] / (divisor if root else divisor / 2), x, scaling, axes, divisor, root)
    ]


_SPREAD_GRAD = Op(
    "var_grad",
    lambda g, x, scaling, axes, divisor, root: _variance.spread_grad(g, x, scaling, axes, root),
    "g x scaling",
    "axes divisor root",
    vjp=BY_DECOMPOSITION,
    decomposition=_unfused_spread_grad,
)
_SPREAD = Op(
    "var",
    _variance.spread,
    "x",
    "axes keepdims divisor root",
    backward=_spread_rule,
    decomposition=_unfused_spread,
)


@loop_only(cost=2)
def _SCALED_RATIO(x: Tensor, length: Tensor, g: Tensor) -> Tensor:
    """It divides first, since `g` over a huge or tiny norm may be out of range."""
    return div_no_nan(x, length) * g


SCALED_RATIO: Op = elementwise(
    "scaled_ratio",
    "x length factor",
    [
        lambda g, length, factor: SCALED_RATIO(g, length, factor),
        lambda g, out, length: SCALED_RATIO(g, -length, out),
        lambda g, x, length: SCALED_RATIO(x, length, g),
    ],
    decomposition=_SCALED_RATIO,
)


def _norm_rule(g: Tensor, out: Tensor, x: Tensor, axes: Axes, shrink: float) -> Tensor:
    length, g = with_kept_axes(out, x, axes), with_kept_axes(g, x, axes)
    if shrink != 1:  # which is undone as far as the range allows, or the factor could underflow
        room = float(float_info(x.dtype).max) / 2 / stop_gradient(length)
        zoom = clip(room, 1, 1 / shrink)
        return SCALED_RATIO(x, length * zoom, g * (zoom * shrink**2))
    overflowed = isinf(length)
    length = where(overflowed, NORM(x, axes, True, SHRINK), length)
    return SCALED_RATIO(x, length, where(overflowed, g * SHRINK, g))


# The Euclidean norm times `shrink`, which is a power of two that can keep it from overflowing.
NORM: Op = Op(
    "norm",
    _variance.norm,
    "x",
    "axes keepdims shrink",
    vjp=[_norm_rule],
    decomposition=_unfused_norm,
    batch=with_leading_axis,
)


def _spread(
    name: str, x: TensorLike, axis: Axis, keep: bool, correction: float, ddof: float
) -> Tensor:
    x = as_float(name, x)
    axes = distinct_axes(name, axis, x.ndim)
    if correction and ddof:
        raise ValueError("give correction or ddof, not both")
    freedom = reduced_count(x, axes) - real("correction", correction or ddof)
    return _SPREAD(x, axes, flag("keepdims", keep), max(freedom, 0), name == "std")[0]


@named
def var(
    x: TensorLike,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    correction: float = 0,
    ddof: float = 0,
) -> Tensor:
    """The variance, divided by the count less `correction` (or `ddof`, its name in NumPy)."""
    return _spread("var", x, axis, keepdims, correction, ddof)


@named
@rounded_once
def std(
    x: TensorLike,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    correction: float = 0,
    ddof: float = 0,
) -> Tensor:
    """The standard deviation, with the arguments of `var`. At zero its gradient is zero."""
    return _spread("std", x, axis, keepdims, correction, ddof)


def _power_norm(x: Tensor, axes: Axes, order: float) -> Tensor:
    """Of any finite order but 0, with the axes kept."""
    sizes, unit = abs(x), None
    if x.size and not 0 < order < 1:  # a power between 0 and 1 is never out of range
        # Divided by the dominant element, no term is above one.
        chief = (reduce.max if order > 0 else reduce.min)(stop_gradient(sizes), axes, True)
        unit = where((chief == 0) | isinf(chief), 1, chief)
        sizes = sizes / unit
    if order > 2:
        terms = sizes**order
    else:  # the power's first or second derivative at zero is infinite
        absent = sizes == 0
        terms = where(absent, 0 if order > 0 else math.inf, where(absent, 1, sizes) ** order)
    total = SUM(terms, axes, keepdims=True)
    vanishes = total == (0 if order > 0 else math.inf)
    result = where(vanishes, 0, where(vanishes, 1, total) ** (1 / order))
    return result if unit is None else result * unit


@named
@rounded_once
def norm(x: TensorLike, axis: Axis = None, keepdims: bool = False, *, ord: float = 2) -> Tensor:
    """The vector norm of order `ord` over the given axes. At zero its gradient is zero."""
    x, order = as_float("norm", x), real("ord", ord)
    axes, keepdims = distinct_axes("norm", axis, x.ndim), flag("keepdims", keepdims)
    if order == 2:
        return NORM(x, axes, keepdims, 1)
    if math.isinf(order):
        return (reduce.max if order > 0 else reduce.min)(abs(x), axes, keepdims)
    if order in (0, 1):
        return reduce.sum(abs(x) if order else ASTYPE(x != 0, x.dtype), axes, keepdims)
    return in_reduced_shape(_power_norm(x, axes, order), x, axes, keepdims)
