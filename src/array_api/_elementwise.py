"""The standard's elementwise functions."""

from __future__ import annotations

import math

from .. import ops
from .._public import export_functions
from ..core.promotion import as_float, as_tensor, promote_floats
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.arguments import named
from ..ops.math import arithmetic, bitwise
from ._dtypes import finfo
from ._wrapping import binary, unary

abs = unary(ops.abs)
acos = unary(ops.acos)
acosh = unary(ops.acosh)
asin = unary(ops.asin)
asinh = unary(ops.asinh)
atan = unary(ops.atan)
atanh = unary(ops.atanh)
bitwise_invert = unary(bitwise.bitwise_invert)
ceil = unary(ops.ceil)
cos = unary(ops.cos)
cosh = unary(ops.cosh)
exp = unary(ops.exp)
expm1 = unary(ops.expm1)
floor = unary(ops.floor)
isfinite = unary(ops.isfinite)
isinf = unary(ops.isinf)
isnan = unary(ops.isnan)
log = unary(ops.log)
log10 = unary(ops.log10)
log1p = unary(ops.log1p)
log2 = unary(ops.log2)
logical_not = unary(ops.logical_not)
negative = unary(ops.negative)
reciprocal = unary(ops.reciprocal)
round = unary(ops.round)
sign = unary(ops.sign)
sin = unary(ops.sin)
sinh = unary(ops.sinh)
sqrt = unary(ops.sqrt)
square = unary(ops.square)
tan = unary(ops.tan)
tanh = unary(ops.tanh)
trunc = unary(arithmetic.trunc)

add = binary(ops.add)
atan2 = binary(ops.atan2)
bitwise_and = binary(bitwise.bitwise_and)
bitwise_left_shift = binary(bitwise.bitwise_left_shift)
bitwise_or = binary(bitwise.bitwise_or)
bitwise_right_shift = binary(bitwise.bitwise_right_shift)
bitwise_xor = binary(bitwise.bitwise_xor)
copysign = binary(arithmetic.copysign)
divide = binary(ops.divide)
equal = binary(ops.equal)
floor_divide = binary(ops.floor_divide)
greater = binary(ops.greater)
greater_equal = binary(ops.greater_equal)
hypot = binary(arithmetic.hypot)
less = binary(ops.less)
less_equal = binary(ops.less_equal)
logaddexp = binary(ops.logaddexp)
logical_and = binary(ops.logical_and)
logical_or = binary(ops.logical_or)
logical_xor = binary(ops.logical_xor)
maximum = binary(ops.maximum)
minimum = binary(ops.minimum)
multiply = binary(ops.multiply)
not_equal = binary(ops.not_equal)
pow = binary(ops.pow)
remainder = binary(ops.remainder)
subtract = binary(ops.subtract)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limit `x` to a range. The result has the dtype of `x`."""
    x = as_tensor("clip", x)
    clipped = ops.clip(x, min, max)
    return clipped if clipped.dtype == x.dtype else clipped.astype(x.dtype)


def positive(x: TensorLike, /) -> Tensor:
    """`+x`."""
    return +as_tensor("positive", x)


def real(x: TensorLike, /) -> Tensor:
    """The real part, which is all of any tensor."""
    return +as_tensor("real", x)


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part, which is zero for any tensor."""
    return ops.zeros_like(as_tensor("imag", x))


def conj(x: TensorLike, /) -> Tensor:
    """The complex conjugate, which is the same as any tensor."""
    return +as_tensor("conj", x)


def signbit(x: TensorLike, /) -> Tensor:
    """True where `x` is negative or -0.0."""
    return copysign(1, as_float("signbit", x)) < 0


@named
def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`. It has no gradient."""
    x, goal = map(ops.stop_gradient, promote_floats("nextafter", x1, x2))
    info, direction = finfo(x), ops.where(goal > x, ops.ones_like(x), -1)
    # A step of just over half a unit in the last place rounds to the neighbour (Rump, Zimmermann,
    # Boldo and Melquiond). A small number is scaled up first, so that its step is not subnormal.
    scale = ops.where(abs(x) < 1, ops.full_like(x, 4 / info.eps), 1)
    scaled = x * scale
    normal = (scaled + direction * (abs(scaled) * (info.eps / 2 * (1 + info.eps)))) / scale
    subnormal = x + direction * (info.smallest_normal * info.eps)
    moved = ops.where(abs(x) < 2 * info.smallest_normal, subnormal, normal)
    moved = ops.where(abs(x) == math.inf, info.max, moved)
    moved = ops.where(x == 0, moved, copysign(moved, x))
    return ops.where((x == goal) | ops.isnan(goal), goal, moved)


export_functions(globals())
