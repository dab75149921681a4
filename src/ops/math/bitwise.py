"""The bitwise operators. All but AND are arithmetic, which wraps around."""

from __future__ import annotations

from ...core.promotion import promote
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..arguments import named
from ..basic import elementwise
from ..shape.ranges import positions
from .arithmetic import minimum


def _and_in_ops(a: Tensor, b: Tensor) -> Tensor:
    """Bit by bit along a new axis. In int64, the sign counts as -2**63."""
    powers = 2 ** positions(63)
    bits_a, bits_b = (x.astype("int64")[..., None] // powers % 2 for x in (a, b))
    sign = ((a < 0) & (b < 0)).astype("int64") * -(2**63)
    return ((bits_a * bits_b * powers).sum(-1) + sign).astype(a.dtype)


_AND = elementwise("bitwise_and", "a b", decomposition=_and_in_ops, module=__name__)


def _whole(*operands: TensorLike) -> tuple[Tensor, ...]:
    tensors = promote("bitwise", *operands)
    if tensors[0]._is_float:
        raise TypeError(f"expected booleans or integers, not {tensors[0].dtype}")
    return tensors


@named
def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`."""
    a, b = _whole(x1, x2)
    return a & b if a.dtype == bool else _AND(a, b)


@named
def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`."""
    a, b = _whole(x1, x2)
    return a | b if a.dtype == bool else a + b - _AND(a, b)


@named
def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`."""
    a, b = _whole(x1, x2)
    return a ^ b if a.dtype == bool else a + b - 2 * _AND(a, b)


@named
def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`."""
    (a,) = _whole(x)
    return ~a if a.dtype == bool else -a - 1


@named
def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`."""
    a, count = _whole(x1, x2)
    return a * 2**count


@named
def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign."""
    a, count = _whole(x1, x2)
    count = minimum(count, 8 * a.dtype.itemsize)
    half = count // 2  # in two steps, since 2**count may not fit
    return a // 2**half // 2 ** (count - half)
