"""Unit vectors, and the cosine between two."""

from __future__ import annotations

from ...core.dispatch import Op
from ...core.promotion import as_float, convert, promote_floats
from ...core.tensor import Tensor
from ...core.typing import Axes, TensorLike
from ..arguments import distinct_axes, integer, named, real
from ..basic import BROADCAST, elementwise
from ..formulas import loop_only
from ..math.arithmetic import maximum
from ..math.reductions import sum
from ..math.variance import NORM, SCALED_RATIO, SHRINK, norm, zoomed
from ..precision import rounded_once
from ..shape.creation import stop_gradient

__all__ = ["cosine_similarity", "normalize"]
_LEAST_QUICK_EPS = 1e-20  # below it, scaling by SHRINK could make a relevant norm subnormal
_SHRINK_SQUARED = 2.0**-32


@loop_only(cost=1)
def _SHRUNK_PRODUCT(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b` comes first, since one is as large as the other is small."""
    return a * b * _SHRINK_SQUARED * c


SHRUNK_PRODUCT: Op = elementwise(
    "shrunk_product",
    "a b c",
    [
        lambda g, b, c: SHRUNK_PRODUCT(g, c, b),
        lambda g, a, c: SHRUNK_PRODUCT(g, c, a),
        lambda g, a, b: SHRUNK_PRODUCT(a, b, g),
    ],
    decomposition=_SHRUNK_PRODUCT,
)


def _shrunk_length(x: Tensor, axes: Axes, eps: float) -> Tensor:
    return maximum(NORM(x, axes, True, SHRINK), eps * SHRINK)


def _unit(x: Tensor, axes: Axes, order: float, eps: float) -> Tensor:
    if order == 2 and eps >= _LEAST_QUICK_EPS:
        return SCALED_RATIO(x, _shrunk_length(x, axes, eps), convert("normalize", SHRINK, x.dtype))
    if order <= 0:  # such a norm is no more than the count, or than the least element
        return x / maximum(norm(x, axes, True, ord=order), eps)
    values, zoom = zoomed(x, axes, False)
    return values / maximum(norm(values, axes, True, ord=order), eps * zoom)


@named
@rounded_once
def normalize(x: TensorLike, axis: int = -1, *, ord: float = 2, eps: float = 1e-12) -> Tensor:
    """Divide each vector along an axis by its norm, or by `eps` if that is more."""
    x = as_float("normalize", x)
    axes = distinct_axes("normalize", integer("axis", axis), x.ndim)
    return _unit(x, axes, real("ord", ord), real("eps", eps))


@named
@rounded_once
def cosine_similarity(a: TensorLike, b: TensorLike, axis: int = -1, *, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along an axis. A norm counts as at least `eps`."""
    (a, b), eps = promote_floats("cosine_similarity", a, b), real("eps", eps)
    if a.shape != b.shape:
        shape = (a == b).shape
        a, b = BROADCAST(a, shape), BROADCAST(b, shape)
    axes = distinct_axes("cosine_similarity", integer("axis", axis), a.ndim)
    if eps < _LEAST_QUICK_EPS:
        return sum(_unit(a, axes, 2, eps) * _unit(b, axes, 2, eps), axes)
    # One side is scaled first, so that no product overflows. A constant does that more cheaply.
    of_a, of_b = _shrunk_length(a, axes, eps), _shrunk_length(b, axes, eps)
    inverse = 1 / stop_gradient(of_a)
    total = sum(SHRUNK_PRODUCT(a, inverse, b), axes, True)
    return (total / of_b / (of_a * inverse)).squeeze(axes)
