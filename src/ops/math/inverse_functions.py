"""The inverse trigonometric and hyperbolic functions, and logarithms to other bases.

Each loop adds to the size of the wheel, so most of these are composed of a few formulas.
"""

from __future__ import annotations

import math

from ...core.promotion import Promoting, as_float
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..basic import filled_like
from ..formulas import float_function, fma, formula, polynomial
from ..precision import rounded_once
from ..shape.creation import stop_gradient
from .arithmetic import abs, copy_sign, div_no_nan, log, maximum, minimum, round, sign, sqrt
from .logic import isfinite, where
from .transcendental import log1p

# A Chebyshev fit of (atan(r) / r - 1) / r**2 in r**2, for r up to tan(pi / 8).
_ATAN_SERIES = (
    -0.3333333333333333, 0.1999999999999555, -0.142857142846703, 0.1111111101539884,
    -0.09090904578363243, 0.07692183084988473, -0.06664508587737544, 0.05858113611572696,
    -0.0508521650971275, 0.03922367097955391, -0.019165732840266198,
)  # fmt: skip
_HUGE = 1e9  # beside its square, one is lost in rounding


@formula(
    cost=2,
    vjp=[
        lambda g, a, b: g * (sign(a) * _COPYSIGN(filled_like(b, 1), b)),
        lambda g: filled_like(g, 0),
    ],
)
def _COPYSIGN(a: Tensor, b: Tensor) -> Tensor:
    return copy_sign(a, b)


@formula(
    cost=3,
    vjp=[lambda g, out, a: g * div_no_nan(a, out), lambda g, out, b: g * div_no_nan(b, out)],
)
def _HYPOT(a: Tensor, b: Tensor) -> Tensor:
    large = maximum(abs(a), abs(b))
    ratio = div_no_nan(minimum(abs(a), abs(b)), large)
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return where(is_infinite, math.inf, large * sqrt(fma(ratio, ratio, 1)))


def _over_squares(top: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`top / (a**2 + b**2)`, without overflow."""
    length = _HYPOT(a, b)
    return top / length / length


@formula(
    cost=8,
    compact=True,
    vjp=[lambda g, y, x: g * _over_squares(x, y, x), lambda g, y, x: -g * _over_squares(y, y, x)],
)
def _ATAN2(y: Tensor, x: Tensor) -> Tensor:
    small = minimum(abs(y), abs(x))
    large = maximum(abs(y), abs(x))
    ratio = where(small == math.inf, 1, div_no_nan(small, large))
    # The series is for angles within pi / 8 of zero, or of the diagonal.
    is_diagonal = ratio > math.sqrt(2) - 1
    ratio = where(is_diagonal, (ratio - 1) / (ratio + 1), ratio)
    squared = ratio * ratio
    angle = fma(ratio * squared, polynomial(squared, _ATAN_SERIES), ratio)
    angle = where(is_diagonal, math.pi / 4 + angle, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copy_sign(where(copy_sign(1, x) < 0, math.pi - angle, angle), y)


copying_sign = Promoting(_COPYSIGN, "float32")
taking_length = Promoting(_HYPOT, "float32")
_taking_angle = Promoting(_ATAN2, "float32")


def atan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi."""
    return _taking_angle(y, x)


def atan(x: TensorLike) -> Tensor:
    """The inverse of `tan`, from -pi / 2 to pi / 2."""
    return _taking_angle(as_float("atan", x), 1)


def _other_side(x: Tensor) -> Tensor:
    """`sqrt(1 - x**2)`, in a form that keeps its digits and its infinite slope at either end."""
    return sqrt(1 - x) * sqrt(1 + x)


@rounded_once
def asin(x: TensorLike) -> Tensor:
    """The inverse of `sin`, from -pi / 2 to pi / 2."""
    x = as_float("asin", x)
    return _ATAN2(x, _other_side(x))


@rounded_once
def acos(x: TensorLike) -> Tensor:
    """The inverse of `cos`, from 0 to pi."""
    x = as_float("acos", x)
    return _ATAN2(_other_side(x), x)


@float_function(cost=12, compact=True, vjp=[lambda g, x: g / taking_length(x, 1)])
def asinh(x: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    size = abs(x)
    is_huge = size > _HUGE  # and then this is log(size) + log(2)
    gain = where(is_huge, -1, size * size / (1 + sqrt(fma(size, size, 1))))
    near = log1p(size + gain)
    return copy_sign(where(is_huge, near + math.log(2), near), x)


@rounded_once
def acosh(x: TensorLike) -> Tensor:
    """The inverse of `cosh` that is not negative."""
    return 2 * asinh(sqrt(0.5 * (as_float("acosh", x) - 1)))


@rounded_once
def atanh(x: TensorLike) -> Tensor:
    """The inverse of `tanh`."""
    x = as_float("atanh", x)
    return 0.5 * (log1p(x) - log1p(-x))


def _logarithm(x: Tensor, base: int) -> Tensor:
    near = log(x) / math.log(base)
    # People count digits and bits with these, so a whole power must not be off by a rounding.
    fixed = stop_gradient(near)
    whole = round(fixed)
    return near - where((base**whole == x) & isfinite(whole), fixed - whole, 0)


@rounded_once
def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2, which is exact for a power of 2."""
    return _logarithm(as_float("log2", x), 2)


@rounded_once
def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(as_float("log10", x), 10)
