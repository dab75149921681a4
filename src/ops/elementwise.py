"""Elementwise arithmetic and functions."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import DTypeLike

from ..core.dispatch import PASS, Op, Via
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
from ..kernels.launchers.elementwise import Formula
from .arguments import named
from .basic import ADD, IDENTITY, MULTIPLY, NEGATIVE, SUBTRACT, elementwise, filled_like
from .logic import isinf, where


def fused_rule(name: str, decomposition: Any) -> Op:
    """An op `(g, saved)` that is a derivative rule in one pass."""
    return Op(name, Formula(name, 2), 2, decomposition=decomposition)


def _flat(g: Tensor, *_: Tensor) -> Tensor:
    return filled_like(g, 0)


def _stepwise(name: str, arity: int = 1) -> Op:
    rule = (lambda g, _out, _x: _flat(g)) if arity == 1 else lambda g, _out, _a, _b: _flat(g)
    return elementwise(name, *[rule] * arity)


def _share_of_larger(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, 0, where(a == b, g * 0.5, g))


def _share_of_sum(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """exp(a) / (exp(a) + exp(b)) of `g`, which is half for equal infinities too."""
    tied = isinf(a) & (a == b)
    return g * SIGMOID(where(tied, 0, a) - where(tied, 0, b))


# A product in which zero times an infinity is zero. A probability of zero has an infinite
# logarithm, and often an infinite gradient, neither of which counts.
STRONG_MULTIPLY = elementwise("strong_multiply", Via(None, 2), Via(None, 1))
_TANH_GRAD = fused_rule("tanh_grad", lambda g, y: g * (1 - y * y))
_SIGMOID_GRAD = fused_rule("sigmoid_grad", lambda g, y: g * (y * (1 - y)))
SIGMOID = elementwise("sigmoid", Via(_SIGMOID_GRAD, 0))
_DIVIDE = elementwise("divide", lambda g, _y, _a, b: g / b, lambda g, y, _a, b: -(g / b) * y)
_DIV_NO_NAN = elementwise(
    "div_no_nan",
    lambda g, _y, _a, b: div_no_nan(g, b),
    lambda g, y, _a, b: -div_no_nan(g, b) * y,
)
_POW = elementwise(
    "pow",
    lambda g, _y, a, b: g * (b * a ** where((a == 0) & (b == 0), 1, b - 1)),
    lambda g, y, a, _b: g * (y * log(where(a == 0, 1, a))),
)
_LOGADDEXP = elementwise(
    "logaddexp",
    lambda g, _y, a, b: _share_of_sum(g, a, b),
    lambda g, _y, a, b: _share_of_sum(g, b, a),
)
_MAXIMUM = elementwise(
    "maximum",
    lambda g, _y, a, b: _share_of_larger(g, a, b),
    lambda g, _y, a, b: _share_of_larger(g, b, a),
)
_MINIMUM = elementwise(
    "minimum",
    lambda g, _y, a, b: _share_of_larger(g, b, a),
    lambda g, _y, a, b: _share_of_larger(g, a, b),
)
_CLIP = elementwise(
    "clip",
    lambda g, _y, x, low, high: where((x < low) | (x > high), 0, g),
    lambda g, _y, x, low, high: where((x < low) & (low <= high), g, 0),
    lambda g, _y, x, low, high: where((x > high) | (low > high), g, 0),
)
_REMAINDER = elementwise("remainder", PASS, lambda g, _y, a, b: -g * (a // b))
_SQUARE = elementwise("square", lambda g, _y, x: g * (2 * x))
_CUBE = elementwise("pow", lambda g, _y, x: g * (3 * square(x)), formula="cube")
_SQRT = elementwise("sqrt", lambda g, y, _x: g / (2 * y))
_RSQRT = elementwise("rsqrt", lambda g, y, _x: (-0.5 * g * y) * square(y))
_RECIPROCAL = elementwise("reciprocal", lambda g, y, _x: -(g * y) * y)
_EXP = elementwise("exp", Via(STRONG_MULTIPLY, 0))
_EXPM1 = elementwise("expm1", lambda g, _y, x: g * exp(x))
_LOG = elementwise("log", lambda g, _y, x: g / x)
_LOG1P = elementwise("log1p", lambda g, _y, x: g / (1 + x))
_SIN = elementwise("sin", lambda g, _y, x: g * cos(x))
_COS = elementwise("cos", lambda g, _y, x: -g * sin(x))
_TANH = elementwise("tanh", Via(_TANH_GRAD, 0))
_ERF = elementwise("erf", lambda g, _y, x: g * (exp(-square(x)) * (2 / math.sqrt(math.pi))))
_ABS = elementwise("abs", lambda g, _y, x: g * sign(x))
_SIGN, _FLOOR, _CEIL, _ROUND = map(_stepwise, ("sign", "floor", "ceil", "round"))

# Booleans count as int64 in arithmetic, unless they stand beside another dtype.
adding, subtracting, multiplying = (Promoting(op, "int64") for op in (ADD, SUBTRACT, MULTIPLY))
dividing = Promoting(_DIVIDE, "float32")
_dividing_safely, _adding_logs = Promoting(_DIV_NO_NAN, "float32"), Promoting(_LOGADDEXP, "float32")
_dividing_down = Promoting(_stepwise("floor_divide", 2), "int64")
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
