"""The inverse trigonometric and hyperbolic functions."""

from __future__ import annotations

import math

from ...core.op import BY_DECOMPOSITION
from ...core.promotion import Promoting
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..formulas import float_function, fma, formula, inlined, polynomial
from .arithmetic import abs, copy_sign, div_no_nan, hypot, maximum, minimum, sqrt
from .logic import where
from .transcendental import log1p

__all__ = ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh"]

# Chebyshev fits of (asin(r) / r - 1) / r**2 in r**2, for r up to 1 / 2.
_ASIN_SERIES = (
    0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247,
    0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906,
    0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204,
    0.028757851367421566,
)  # fmt: skip
_ASIN_SERIES_FLOAT32 = 0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236
# Chebyshev fits of (atan(r) / r - 1) / r**2 in r**2, for r up to tan(pi / 8).
_ATAN_SERIES = (
    -0.3333333333333333, 0.1999999999999555, -0.142857142846703, 0.1111111101539884,
    -0.09090904578363243, 0.07692183084988473, -0.06664508587737544, 0.05858113611572696,
    -0.0508521650971275, 0.03922367097955391, -0.019165732840266198,
)  # fmt: skip
_ATAN_SERIES_FLOAT32 = -0.333333318, 0.199995405, -0.142639556, 0.107437315, -0.0645192821
_HUGE = 1e9  # above this, x**2 + 1 rounds to x**2


@inlined
def _reduced_asin(size: Tensor) -> Tensor:
    """`asin(size)` below 1 / 2, and `acos(size) / 2` from there on."""
    squared = where(size < 0.5, size * size, fma(size, -0.5, 0.5))
    sine = where(size < 0.5, size, sqrt(squared))
    return fma(sine * squared, polynomial(squared, _ASIN_SERIES, _ASIN_SERIES_FLOAT32), sine)


@formula(cost=3, vjp=BY_DECOMPOSITION)
def _ASIN_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return g / sqrt((1 - x) * (1 + x))  # 1 - x**2 would lose digits near the ends


@float_function(cost=6, vjp=[_ASIN_GRAD])
def asin(x: Tensor) -> Tensor:
    """The inverse of `sin`, from -pi / 2 to pi / 2."""
    angle = _reduced_asin(abs(x))
    return copy_sign(where(abs(x) < 0.5, angle, fma(angle, -2, math.pi / 2)), x)


@float_function(cost=6, vjp=[lambda g, x: -_ASIN_GRAD(g, x)])
def acos(x: Tensor) -> Tensor:
    """The inverse of `cos`, from 0 to pi."""
    angle = _reduced_asin(abs(x))
    near_an_end = where(x < 0, fma(angle, -2, math.pi), 2 * angle)
    return where(abs(x) < 0.5, math.pi / 2 - copy_sign(angle, x), near_an_end)


@inlined
def _small_atan(r: Tensor) -> Tensor:
    """`atan(r)` for angles within pi / 8 of zero."""
    squared = r * r
    return fma(r * squared, polynomial(squared, _ATAN_SERIES, _ATAN_SERIES_FLOAT32), r)


def _over_squares(top: Tensor, a: Tensor, b: Tensor | float) -> Tensor:
    """`top / (a**2 + b**2)`, without overflow."""
    length = hypot(a, b)
    return top / length / length


@float_function(cost=6, vjp=[lambda g, x: _over_squares(g, x, 1)])
def atan(x: Tensor) -> Tensor:
    """The inverse of `tan`, from -pi / 2 to pi / 2."""
    # The angle is measured from the nearest of 0, pi / 4 and pi / 2.
    size = abs(x)
    is_flat = size < math.sqrt(2) - 1
    is_steep = size > math.sqrt(2) + 1
    tangent = where(is_steep, -1, size - 1) / where(is_steep, size, size + 1)
    angle = _small_atan(where(is_flat, size, tangent))
    angle = where(is_steep, math.pi / 2 + angle, where(is_flat, angle, math.pi / 4 + angle))
    return copy_sign(angle, x)


@formula(
    cost=8,
    vjp=[lambda g, y, x: g * _over_squares(x, y, x), lambda g, y, x: -g * _over_squares(y, y, x)],
)
def _ATAN2(y: Tensor, x: Tensor) -> Tensor:
    small = minimum(abs(y), abs(x))
    large = maximum(abs(y), abs(x))
    ratio = where(small == math.inf, 1, div_no_nan(small, large))
    is_diagonal = ratio > math.sqrt(2) - 1  # and then the angle is measured from pi / 4
    angle = _small_atan(where(is_diagonal, (ratio - 1) / (ratio + 1), ratio))
    angle = where(is_diagonal, math.pi / 4 + angle, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copy_sign(where(copy_sign(1, x) < 0, math.pi - angle, angle), y)


_taking_angle = Promoting(_ATAN2, "float32")


def atan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi."""
    return _taking_angle(y, x)


@float_function(cost=12, vjp=[lambda g, x: g / hypot(x, 1)])
def asinh(x: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    size = abs(x)
    is_huge = size > _HUGE  # and then this is log(size) + log(2)
    gain = where(is_huge, -1, size * size / (1 + sqrt(fma(size, size, 1))))
    near = log1p(size + gain)
    return copy_sign(where(is_huge, near + math.log(2), near), x)


@formula(cost=3, vjp=BY_DECOMPOSITION)
def _ACOSH_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return g / (sqrt(x - 1) * sqrt(x + 1))  # x**2 could overflow


@float_function(cost=10, vjp=[_ACOSH_GRAD])
def acosh(x: Tensor) -> Tensor:
    """The inverse of `cosh` that is not negative."""
    is_huge = x > _HUGE  # and then this is log(x) + log(2)
    near = log1p((x - 1) + where(is_huge, 0, sqrt((x - 1) * (x + 1))))
    return where(x < 1, math.nan, where(is_huge, near + math.log(2), near))


@formula(cost=2, vjp=BY_DECOMPOSITION)
def _ATANH_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return g / ((1 - x) * (1 + x))


@float_function(cost=10, vjp=[_ATANH_GRAD])
def atanh(x: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    size = abs(x)
    return copy_sign(0.5 * log1p(2 * size / (1 - size)), x)
