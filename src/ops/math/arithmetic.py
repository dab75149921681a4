"""Elementwise arithmetic, rounding, powers, and the logarithm that their derivatives need."""

from __future__ import annotations

import math

import numpy as np

from ...core.dispatch import IDENTITY, Op
from ...core.op import PASS, in_place
from ...core.promotion import ASTYPE, Promoting, as_dtype, as_tensor, convert, promote
from ...core.tensor import Tensor
from ...core.typing import DTypeLike, TensorLike
from ...kernels.arrays.array import is_float_dtype
from ..arguments import named
from ..basic import ADD, MULTIPLY, NEGATIVE, SUBTRACT, filled_like
from ..formulas import float_function, fma, formula, hand_written, inlined
from .logic import where

__all__ = [
    "abs",
    "add",
    "astype",
    "ceil",
    "clip",
    "div_no_nan",
    "divide",
    "floor",
    "floor_divide",
    "log",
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
    "sqrt",
    "square",
    "subtract",
]


def _flat(g: Tensor) -> Tensor:
    return filled_like(g, 0)


def _share_of_larger(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(a < b, 0, where(a == b, g * 0.5, g))


@formula(
    cost=1,
    vjp=[
        in_place(lambda g, b: STRONG_MULTIPLY(g, b)),
        in_place(lambda g, a: STRONG_MULTIPLY(g, a)),
    ],
)
def STRONG_MULTIPLY(a: Tensor, b: Tensor) -> Tensor:
    """A product in which zero times an infinity is zero. A NaN still spreads.

    A probability of zero has an infinite logarithm and often an infinite gradient, but must
    contribute nothing.
    """
    product = a * b
    total = a + b
    return where((product != product) & (total == total), 0, product)


@formula(cost=2, vjp=[lambda g, b: g / b, lambda g, out, b: -(g / b) * out])
def _DIVIDE(a: Tensor, b: Tensor) -> Tensor:
    return a / b


@formula(cost=2, vjp=[lambda g, b: div_no_nan(g, b), lambda g, out, b: -div_no_nan(g, b) * out])
def _DIV_NO_NAN(a: Tensor, b: Tensor) -> Tensor:
    return where(b == 0, 0, a / b)


@formula(cost=1, vjp=[lambda g, x: g * (2 * x)])
def _SQUARE(x: Tensor) -> Tensor:
    return x * x


@formula(cost=1, label="pow", vjp=[lambda g, x: g * (3 * square(x))])
def _CUBE(x: Tensor) -> Tensor:
    return x * x * x


@formula(
    cost=20,
    vjp=[
        lambda g, a, b: g * (b * a ** where((a == 0) & (b == 0), 1, b - 1)),
        lambda g, out, a: g * (out * log(where(a == 0, 1, a))),
    ],
)
def _POW(a: Tensor, b: Tensor) -> Tensor:
    return hand_written()


@formula(cost=1, vjp=[_share_of_larger, lambda g, a, b: _share_of_larger(g, b, a)])
def _MAXIMUM(a: Tensor, b: Tensor) -> Tensor:
    return hand_written()


@formula(cost=1, vjp=[lambda g, a, b: _share_of_larger(g, b, a), _share_of_larger])
def _MINIMUM(a: Tensor, b: Tensor) -> Tensor:
    return hand_written()


@formula(
    cost=1,
    vjp=[
        lambda g, x, low, high: where((x < low) | (x > high), 0, g),
        lambda g, x, low, high: where((x < low) & (low <= high), g, 0),
        lambda g, x, low, high: where((x > high) | (low > high), g, 0),
    ],
)
def _CLIP(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return minimum(maximum(x, low), high)


@formula(cost=1, vjp=[lambda g, x: g * sign(x)])
def _ABS(x: Tensor) -> Tensor:
    return where(x < 0, -x, x + 0)  # adding zero turns -0.0 into 0.0


@formula(cost=1, vjp=[_flat])
def _SIGN(x: Tensor) -> Tensor:
    return where(x < 0, -1, where(x > 0, 1, x + 0))


@formula(cost=1, vjp=[_flat])
def _FLOOR(x: Tensor) -> Tensor:
    return hand_written()


@formula(cost=1, vjp=[_flat])
def _CEIL(x: Tensor) -> Tensor:
    return -floor(-x)


@formula(cost=1, vjp=[_flat])
def _ROUND(x: Tensor) -> Tensor:
    down = floor(x)
    rest = x - down
    odd = down != 2 * floor(down / 2)
    return where((rest > 0.5) | ((rest == 0.5) & odd), -(-down - 1), down)  # -0.3 gives -0.0


@formula(cost=1, vjp=[_flat])
def _TRUNC(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x))


@inlined
def copy_sign(size: Tensor | float, sign: Tensor) -> Tensor:
    """The magnitude of `size` with the sign of `sign`, which may be that of -0.0."""
    return where((sign < 0) | (1 / sign < 0), -abs(size), abs(size))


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


@inlined
def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """The exact remainder of `a / b`, with the sign of `a`."""
    return hand_written()


@formula(cost=4, vjp=[PASS, lambda g, a, b: -g * (a // b)])
def _REMAINDER(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return copy_sign(where(rest * copy_sign(1, b) < 0, rest + b, rest), b)


@formula(cost=6, vjp=[_flat, _flat])
def _FLOOR_DIVIDE(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    whole = round((a - rest) / b) - where(rest * copy_sign(1, b) < 0, 1, 0)
    return where(b == 0, a / b, copy_sign(whole, a / b))


@float_function(cost=2, vjp=[lambda g, out: g / (2 * out)])
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return hand_written()


@float_function(cost=3, vjp=[lambda g, out: (-0.5 * g * out) * square(out)])
def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@float_function(cost=2, vjp=[lambda g, out: -(g * out) * out])
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    return 1 / x


@float_function(cost=6, vjp=[lambda g, x: g / x])
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return hand_written()


# Booleans count as int64 in arithmetic, unless they stand beside another dtype.
adding, subtracting, multiplying = (Promoting(op, "int64") for op in (ADD, SUBTRACT, MULTIPLY))
dividing = Promoting(_DIVIDE, "float32")
_dividing_safely = Promoting(_DIV_NO_NAN, "float32")
_dividing_down = Promoting(_FLOOR_DIVIDE, "int64")
_taking_remainder, _raising = Promoting(_REMAINDER, "int64"), Promoting(_POW, "int64")
_taking_larger, _taking_smaller = Promoting(_MAXIMUM, bool), Promoting(_MINIMUM, bool)
_copying_sign, _taking_length = Promoting(_COPYSIGN, "float32"), Promoting(_HYPOT, "float32")
_POWERS: dict[object, Op] = {1: IDENTITY, 2: _SQUARE, 3: _CUBE, -1: reciprocal.op}


def pow(a: TensorLike, b: TensorLike) -> Tensor:
    """`a ** b`. A negative power of an integer has its fraction dropped."""
    if type(b) in (int, float) and b in _POWERS and isinstance(a, Tensor) and a._is_float:
        return _POWERS[b](a)
    return _raising(a, b)


@named
def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limit `x` to a range. At a limit itself, the gradient goes to `x`."""
    x, *limits = promote("clip", x, *(limit for limit in (min, max) if limit is not None))
    if x._is_float:
        low, high = -math.inf if min is None else limits[0], math.inf if max is None else limits[-1]
        return _CLIP(*promote("clip", x, low, high))
    x = IDENTITY(x) if min is None else maximum(x, limits[0])
    return x if max is None else minimum(x, limits[-1])


def astype(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Convert to another dtype as NumPy does. Gradients pass between float types."""
    dtype = as_dtype("astype", dtype)
    return ASTYPE(convert("astype", x, dtype if is_float_dtype(dtype) else None), dtype)


def widened(x: Tensor) -> Tensor:
    """Integers and booleans as the int64 that they are summed in."""
    return x if x._is_float else ASTYPE(x, np.dtype(np.int64))


def negative(x: TensorLike) -> Tensor:
    """`-x`."""
    x = as_tensor("negative", x)
    return NEGATIVE(x) if x._is_float else 0 - x


def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    x = as_tensor("square", x)
    return _SQUARE(x) if x._is_float else x * x


def abs(x: TensorLike) -> Tensor:
    """The absolute value. Its gradient at zero is zero."""
    x = as_tensor("abs", x)
    return _ABS(x) if x._is_float else maximum(x, 0 - x) if x.dtype.kind == "i" else +x


def sign(x: TensorLike) -> Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    x = as_tensor("sign", x)
    return _SIGN(x) if x._is_float else clip(x, -1 if x.dtype.kind == "i" else 0, 1)


def floor(x: TensorLike) -> Tensor:
    """Round down."""
    x = as_tensor("floor", x)
    return _FLOOR(x) if x._is_float else +x


def ceil(x: TensorLike) -> Tensor:
    """Round up."""
    x = as_tensor("ceil", x)
    return _CEIL(x) if x._is_float else +x


def round(x: TensorLike) -> Tensor:
    """Round to the nearest whole number, and halves to the even one."""
    x = as_tensor("round", x)
    return _ROUND(x) if x._is_float else +x


def trunc(x: TensorLike) -> Tensor:
    """Round towards zero."""
    x = as_tensor("trunc", x)
    return _TRUNC(x) if x._is_float else +x


def copysign(a: TensorLike, b: TensorLike) -> Tensor:
    """The magnitude of `a` with the sign of `b`, which may be that of -0.0."""
    return _copying_sign(a, b)


def hypot(a: TensorLike, b: TensorLike) -> Tensor:
    """`sqrt(a**2 + b**2)`, without overflow. At the origin its gradient is zero."""
    return _taking_length(a, b)


def add(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`, with broadcasting."""
    return adding(a, b)


def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b`, with broadcasting."""
    return subtracting(a, b)


def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    """`a * b`, with broadcasting."""
    return multiplying(a, b)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`. Integers give floats of the default dtype."""
    return dividing(a, b)


def div_no_nan(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`, but zero, with zero gradients, where `b` is zero."""
    return _dividing_safely(a, b)


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a // b`."""
    return _dividing_down(a, b)


def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    """`a % b`, which has the sign of `b`."""
    return _taking_remainder(a, b)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of two, or NaN if either is. A tie shares the gradient evenly."""
    return _taking_larger(a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of two, or NaN if either is. A tie shares the gradient evenly."""
    return _taking_smaller(a, b)
