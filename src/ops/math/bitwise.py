"""The bitwise operators. For a device that lacks them, they decompose into wrapping arithmetic."""

from __future__ import annotations

from collections.abc import Callable

from ...core.dispatch import Op
from ...core.promotion import promote
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..arguments import named
from ..basic import elementwise
from ..shape.ranges import positions
from .arithmetic import minimum
from .logic import logical_and, logical_not, logical_or, logical_xor, where


def _and_in_ops(a: Tensor, b: Tensor) -> Tensor:
    """Bit by bit along a new axis. In int64, the sign counts as -2**63."""
    powers = 2 ** positions(63)
    bits_a, bits_b = (x.astype("int64")[..., None] // powers % 2 for x in (a, b))
    sign = ((a < 0) & (b < 0)).astype("int64") * -(2**63)
    return ((bits_a * bits_b * powers).sum(-1) + sign).astype(a.dtype)


def _limited(count: Tensor) -> Tensor:
    """As in NumPy, a count that is negative or too large shifts every bit out."""
    bits = 8 * count.dtype.itemsize
    return where(count < 0, bits, minimum(count, bits))


def _right_shift_in_ops(a: Tensor, count: Tensor) -> Tensor:
    count = _limited(count)
    half = count // 2  # in two steps, since 2**count may not fit
    return a // 2**half // 2 ** (count - half)


def _binary(name: str, decomposition: Callable[[Tensor, Tensor], Tensor]) -> Op:
    return elementwise(name, "a b", decomposition=decomposition)


_AND = _binary("bitwise_and", _and_in_ops)
_OR = _binary("bitwise_or", lambda a, b: a + b - _AND(a, b))
_XOR = _binary("bitwise_xor", lambda a, b: a + b - 2 * _AND(a, b))
_LEFT_SHIFT = _binary("bitwise_left_shift", lambda a, count: a * 2 ** _limited(count))
_RIGHT_SHIFT = _binary("bitwise_right_shift", _right_shift_in_ops)


def _whole(*operands: TensorLike) -> tuple[Tensor, ...]:
    tensors = promote("bitwise", *operands)
    if tensors[0]._is_float:
        raise TypeError(f"expected booleans or integers, not {tensors[0].dtype}")
    return tensors


@named
def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`."""
    a, b = _whole(x1, x2)
    return logical_and(a, b) if a.dtype.kind == "b" else _AND(a, b)


@named
def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`."""
    a, b = _whole(x1, x2)
    return logical_or(a, b) if a.dtype.kind == "b" else _OR(a, b)


@named
def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`."""
    a, b = _whole(x1, x2)
    return logical_xor(a, b) if a.dtype.kind == "b" else _XOR(a, b)


@named
def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`."""
    (a,) = _whole(x)
    return logical_not(a) if a.dtype == bool else (-1 if a.dtype.kind == "i" else 255) - a


def _shifted(shift: Op, x1: TensorLike, x2: TensorLike) -> Tensor:
    """Booleans are shifted as int64."""
    return shift(*(x.astype("int64") if x.dtype == bool else x for x in _whole(x1, x2)))


@named
def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`."""
    return _shifted(_LEFT_SHIFT, x1, x2)


@named
def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign."""
    return _shifted(_RIGHT_SHIFT, x1, x2)
