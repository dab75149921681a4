"""Exponential, logarithmic, trigonometric and hyperbolic functions, and their relatives."""

from __future__ import annotations

import math

from ...core.op import BY_DECOMPOSITION, in_place
from ...core.promotion import Promoting
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..formulas import float_function, fma, formula, hand_written, inlined
from .arithmetic import STRONG_MULTIPLY, abs, copy_sign, log, maximum, pow, round, square
from .logic import isinf, where

__all__ = [
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "sigmoid",
    "sin",
    "sinh",
    "tan",
    "tanh",
]


@float_function(cost=4, vjp=[in_place(lambda g, out: STRONG_MULTIPLY(g, out))])
def exp(x: Tensor) -> Tensor:
    """e to the power `x`."""
    return hand_written()


@float_function(cost=5, vjp=[lambda g, x: g * exp(x)])
def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return hand_written()


@float_function(cost=8, vjp=[lambda g, x: g / (1 + x)])
def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return hand_written()


@inlined
def _whole_at_powers(logarithm: Tensor, x: Tensor, base: float) -> Tensor:
    """People count bits and digits with logarithms, so that of a power must be a whole number."""
    whole = round(logarithm)
    return where((abs(logarithm - whole) < 1e-4) & (pow(base, whole) == x), whole, logarithm)


@float_function(cost=6, vjp=[lambda g, x: g / x * (1 / math.log(2))])
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2, which is exact for a power of 2."""
    return _whole_at_powers(log(x) / math.log(2), x, 2)


@float_function(cost=6, vjp=[lambda g, x: g * (1 / math.log(10)) / x])
def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10, which is exact for a power of 10."""
    return _whole_at_powers(log(x) / math.log(10), x, 10)


@formula(cost=10, vjp=BY_DECOMPOSITION)
def XLOGY(x: Tensor, y: Tensor) -> Tensor:
    # Only a logarithm that is not finite is replaced, so that the gradient by `x` stays right.
    return x * log(where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


@inlined
def exp_nonpositive(x: Tensor) -> Tensor:
    """`exp(x)` where `x <= 0`. The CPU's is faster for that, and gives zero for a subnormal."""
    return exp(x)


@formula(cost=1, vjp=BY_DECOMPOSITION)
def _SIGMOID_GRAD(g: Tensor, out: Tensor) -> Tensor:
    return g * (out * (1 - out))


@float_function(cost=5, vjp=[_SIGMOID_GRAD])
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    decay = exp_nonpositive(-abs(x))
    return where(x < 0, decay, 1) / (1 + decay)


@float_function(cost=14, vjp=[lambda g, x: g / (x * (1 - x))])
def logit(x: Tensor) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`."""
    is_central = abs(x - 0.5) < 0.25  # there the ratio is near one, and would lose digits
    ratio = where(is_central, 2 * x - 1, x) / (1 - x)
    return where(is_central, log1p(ratio), log(ratio))


def _share_of_sum(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """exp(a) / (exp(a) + exp(b)) of `g`, which is half for equal infinities too."""
    tied = isinf(a) & (a == b)
    return g * sigmoid(where(tied, 0, a) - where(tied, 0, b))


@formula(cost=12, vjp=[_share_of_sum, lambda g, a, b: _share_of_sum(g, b, a)])
def _LOGADDEXP(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a, b) + log1p(exp_nonpositive(where(a == b, 0, -abs(a - b))))


_adding_logs = Promoting(_LOGADDEXP, "float32")


def logaddexp(a: TensorLike, b: TensorLike) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return _adding_logs(a, b)


@float_function(cost=10, vjp=[lambda g, x: g * (exp(-square(x)) * (2 / math.sqrt(math.pi)))])
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return hand_written()


@float_function(cost=6, vjp=[lambda g, x: g * cos(x)])
def sin(x: Tensor) -> Tensor:
    """The sine of an angle in radians."""
    return hand_written()


@float_function(cost=6, vjp=[lambda g, x: -g * sin(x)])
def cos(x: Tensor) -> Tensor:
    """The cosine of an angle in radians."""
    return hand_written()


@float_function(cost=9, vjp=[lambda g, out: g * (1 + square(out))])
def tan(x: Tensor) -> Tensor:
    """The tangent of an angle in radians."""
    return sin(x) / cos(x)


@float_function(cost=7, vjp=[lambda g, x: g * cosh(x)])
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    # exp(|x|) overflows before exp(|x|) / 2 does, so for a large x it is exp(|x| / 2) squared.
    # There, exp(-|x|) and the 1 that expm1 subtracts are both too small to matter.
    near = abs(x) < 80
    grown = expm1(where(near, abs(x), 0.5 * abs(x)))
    return copy_sign(where(near, 0.5 * (grown + grown / (grown + 1)), 0.5 * grown * grown), x)


@float_function(cost=6, vjp=[lambda g, x: g * sinh(x)])
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    root = exp(0.5 * abs(x))  # exp(|x|) itself overflows before its half does
    return 0.5 * root * root + 0.5 / (root * root)


@formula(cost=1, vjp=BY_DECOMPOSITION)
def _TANH_GRAD(g: Tensor, out: Tensor) -> Tensor:
    return g * fma(-out, out, 1)


@float_function(cost=6, vjp=[_TANH_GRAD])
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return hand_written()
