"""Elementwise arithmetic and functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from ..core.dispatch import IDENTITY, Op
from ..core.op import BY_DECOMPOSITION, PASS, in_place
from ..core.promotion import (
    ASTYPE,
    Promoting,
    apply_to_float,
    as_dtype,
    as_tensor,
    convert,
    promote,
)
from ..core.tensor import Tensor
from .arguments import named
from .basic import ADD, MULTIPLY, NEGATIVE, SUBTRACT, elementwise, filled_like
from .logic import isinf, where

__all__ = [
    "abs",
    "add",
    "astype",
    "ceil",
    "clip",
    "cos",
    "div_no_nan",
    "divide",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "log",
    "log1p",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "tanh",
]


def fused_rule(name: str, saved: str, decomposition: Callable[..., Tensor]) -> Op:
    """An op of `g` and one saved tensor, which is a derivative rule in one pass."""
    return elementwise(name, f"g {saved}", BY_DECOMPOSITION, decomposition=decomposition)


def _stepwise(name: str, inputs: str = "x") -> Op:
    return elementwise(name, inputs, [lambda g: filled_like(g, 0)] * len(inputs.split()))


def _share_of_larger(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, 0, where(a == b, g * 0.5, g))


def _share_of_sum(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """exp(a) / (exp(a) + exp(b)) of `g`, which is half for equal infinities too."""
    tied = isinf(a) & (a == b)
    return g * SIGMOID(where(tied, 0, a) - where(tied, 0, b))


# A product in which zero times an infinity is zero. A probability of zero has an infinite
# logarithm, and often an infinite gradient, neither of which counts.
STRONG_MULTIPLY: Op = elementwise(
    "strong_multiply",
    "a b",
    [in_place(lambda g, b: STRONG_MULTIPLY(g, b)), in_place(lambda g, a: STRONG_MULTIPLY(g, a))],
)
_TANH_GRAD = fused_rule("tanh_grad", "out", lambda g, y: g * (1 - y * y))
_SIGMOID_GRAD = fused_rule("sigmoid_grad", "out", lambda g, y: g * (y * (1 - y)))
SIGMOID = elementwise("sigmoid", "x", [_SIGMOID_GRAD])
_DIVIDE = elementwise("divide", "a b", [lambda g, b: g / b, lambda g, out, b: -(g / b) * out])
_DIV_NO_NAN = elementwise(
    "div_no_nan", "a b", [lambda g, b: div_no_nan(g, b), lambda g, out, b: -div_no_nan(g, b) * out]
)
_POW = elementwise(
    "pow",
    "a b",
    [
        lambda g, a, b: g * (b * a ** where((a == 0) & (b == 0), 1, b - 1)),
        lambda g, out, a: g * (out * log(where(a == 0, 1, a))),
    ],
)
_LOGADDEXP = elementwise(
    "logaddexp", "a b", [_share_of_sum, lambda g, a, b: _share_of_sum(g, b, a)]
)
_MAXIMUM = elementwise(
    "maximum", "a b", [_share_of_larger, lambda g, a, b: _share_of_larger(g, b, a)]
)
_MINIMUM = elementwise(
    "minimum", "a b", [lambda g, a, b: _share_of_larger(g, b, a), _share_of_larger]
)
_CLIP = elementwise(
    "clip",
    "x low high",
    [
        lambda g, x, low, high: where((x < low) | (x > high), 0, g),
        lambda g, x, low, high: where((x < low) & (low <= high), g, 0),
        lambda g, x, low, high: where((x > high) | (low > high), g, 0),
    ],
)
_REMAINDER = elementwise("remainder", "a b", [PASS, lambda g, a, b: -g * (a // b)])
_SQUARE = elementwise("square", "x", [lambda g, x: g * (2 * x)])
_CUBE = elementwise("cube", "x", [lambda g, x: g * (3 * square(x))], label="pow")
_SQRT = elementwise("sqrt", "x", [lambda g, out: g / (2 * out)])
_RSQRT = elementwise("rsqrt", "x", [lambda g, out: (-0.5 * g * out) * square(out)])
_RECIPROCAL = elementwise("reciprocal", "x", [lambda g, out: -(g * out) * out])
_EXP = elementwise("exp", "x", [in_place(lambda g, out: STRONG_MULTIPLY(g, out))])
_EXPM1 = elementwise("expm1", "x", [lambda g, x: g * exp(x)])
_LOG = elementwise("log", "x", [lambda g, x: g / x])
_LOG1P = elementwise("log1p", "x", [lambda g, x: g / (1 + x)])
_SIN = elementwise("sin", "x", [lambda g, x: g * cos(x)])
_COS = elementwise("cos", "x", [lambda g, x: -g * sin(x)])
_TANH = elementwise("tanh", "x", [_TANH_GRAD])
_ERF = elementwise("erf", "x", [lambda g, x: g * (exp(-square(x)) * (2 / math.sqrt(math.pi)))])
_ABS = elementwise("abs", "x", [lambda g, x: g * sign(x)])
_SIGN, _FLOOR, _CEIL, _ROUND = map(_stepwise, ("sign", "floor", "ceil", "round"))

# Booleans count as int64 in arithmetic, unless they stand beside another dtype.
adding, subtracting, multiplying = (Promoting(op, "int64") for op in (ADD, SUBTRACT, MULTIPLY))
dividing = Promoting(_DIVIDE, "float32")
_dividing_safely, _adding_logs = Promoting(_DIV_NO_NAN, "float32"), Promoting(_LOGADDEXP, "float32")
_dividing_down = Promoting(_stepwise("floor_divide", "a b"), "int64")
_taking_remainder, _raising = Promoting(_REMAINDER, "int64"), Promoting(_POW, "int64")
_taking_larger, _taking_smaller = Promoting(_MAXIMUM, bool), Promoting(_MINIMUM, bool)
_POWERS = {1: IDENTITY, 2: _SQUARE, 3: _CUBE, -1: _RECIPROCAL}


def pow(a: Any, b: Any) -> Tensor:
    """`a ** b`. A negative power of an integer has its fraction dropped."""
    if type(b) in (int, float) and b in _POWERS and isinstance(a, Tensor) and a.dtype.kind == "f":
        return _POWERS[b](a)
    return _raising(a, b)


@named
def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Limit `x` to a range. At a limit itself, the gradient goes to `x`."""
    x, *limits = promote("clip", x, *(limit for limit in (min, max) if limit is not None))
    if x.dtype.kind == "f":
        low, high = -math.inf if min is None else limits[0], math.inf if max is None else limits[-1]
        return _CLIP(*promote("clip", x, low, high))
    x = IDENTITY(x) if min is None else maximum(x, limits[0])
    return x if max is None else minimum(x, limits[-1])


def astype(x: Any, dtype: DTypeLike) -> Tensor:
    """Convert to another dtype as NumPy does. Gradients pass between the two float types."""
    dtype = as_dtype("astype", dtype)
    return ASTYPE(convert("astype", x, dtype if dtype.kind == "f" else None), dtype)


def negative(x: Any) -> Tensor:
    """`-x`."""
    x = as_tensor("negative", x)
    return NEGATIVE(x) if x.dtype.kind == "f" else 0 - x


def square(x: Any) -> Tensor:
    """`x * x`."""
    x = as_tensor("square", x)
    return _SQUARE(x) if x.dtype.kind == "f" else x * x


def abs(x: Any) -> Tensor:
    """The absolute value. Its gradient at zero is zero."""
    x = as_tensor("abs", x)
    return _ABS(x) if x.dtype.kind == "f" else maximum(x, 0 - x) if x.dtype.kind == "i" else +x


def sign(x: Any) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    x = as_tensor("sign", x)
    return _SIGN(x) if x.dtype.kind == "f" else clip(x, -1 if x.dtype.kind == "i" else 0, 1)


def floor(x: Any) -> Tensor:
    """Round down."""
    x = as_tensor("floor", x)
    return _FLOOR(x) if x.dtype.kind == "f" else +x


def ceil(x: Any) -> Tensor:
    """Round up."""
    x = as_tensor("ceil", x)
    return _CEIL(x) if x.dtype.kind == "f" else +x


def round(x: Any) -> Tensor:
    """Round to the nearest whole number, and halves to the even one."""
    x = as_tensor("round", x)
    return _ROUND(x) if x.dtype.kind == "f" else +x


def add(a: Any, b: Any) -> Tensor:
    """`a + b`, with broadcasting."""
    return adding(a, b)


def subtract(a: Any, b: Any) -> Tensor:
    """`a - b`, with broadcasting."""
    return subtracting(a, b)


def multiply(a: Any, b: Any) -> Tensor:
    """`a * b`, with broadcasting."""
    return multiplying(a, b)


def divide(a: Any, b: Any) -> Tensor:
    """`a / b`. Integers give float32."""
    return dividing(a, b)


def div_no_nan(a: Any, b: Any) -> Tensor:
    """`a / b`, but zero, with zero gradients, where `b` is zero."""
    return _dividing_safely(a, b)


def floor_divide(a: Any, b: Any) -> Tensor:
    """`a // b`."""
    return _dividing_down(a, b)


def remainder(a: Any, b: Any) -> Tensor:
    """`a % b`, which has the sign of `b`."""
    return _taking_remainder(a, b)


def logaddexp(a: Any, b: Any) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return _adding_logs(a, b)


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of two, or NaN if either is. A tie shares the gradient evenly."""
    return _taking_larger(a, b)


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of two, or NaN if either is. A tie shares the gradient evenly."""
    return _taking_smaller(a, b)


def sqrt(x: Any) -> Tensor:
    """The square root."""
    return apply_to_float(_SQRT, x)


def rsqrt(x: Any) -> Tensor:
    """`1 / sqrt(x)`."""
    return apply_to_float(_RSQRT, x)


def reciprocal(x: Any) -> Tensor:
    """`1 / x`."""
    return apply_to_float(_RECIPROCAL, x)


def exp(x: Any) -> Tensor:
    """e to the power `x`."""
    return apply_to_float(_EXP, x)


def expm1(x: Any) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return apply_to_float(_EXPM1, x)


def log(x: Any) -> Tensor:
    """The natural logarithm."""
    return apply_to_float(_LOG, x)


def log1p(x: Any) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply_to_float(_LOG1P, x)


def sin(x: Any) -> Tensor:
    """The sine of an angle in radians."""
    return apply_to_float(_SIN, x)


def cos(x: Any) -> Tensor:
    """The cosine of an angle in radians."""
    return apply_to_float(_COS, x)


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return apply_to_float(_TANH, x)


def erf(x: Any) -> Tensor:
    """The error function."""
    return apply_to_float(_ERF, x)
