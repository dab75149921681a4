"""Comparisons, logic and selection."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...core.batching import by_broadcasting
from ...core.dispatch import Op
from ...core.promotion import Promoting, as_tensor, convert, promote
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers.checks import check_range
from ..basic import elementwise
from ..host import refuse

__all__ = [
    "equal",
    "greater",
    "greater_equal",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "where",
]


def _relation(
    name: str, formula: str | None = None, decomposition: Callable[..., Tensor] | None = None
) -> Promoting:
    return Promoting(elementwise(name, "a b", formula=formula, decomposition=decomposition), bool)


def _check_range_in_ops(x: Tensor, low: float, high: float, name: str, demand: str) -> Tensor:
    wide = x.astype("float64")
    refuse(~((wide >= low) & (wide <= high)), check_range, x, low, high, name, demand)
    return x


# These serve every dtype, so their kernels are written by hand. A device needs only the first two.
_EQUAL, _LESS = _relation("equal"), _relation("less")
_NOT_EQUAL = _relation("not_equal", decomposition=lambda a, b: ~(a == b))
_LESS_EQUAL = _relation("less_equal", decomposition=lambda a, b: (a < b) | (a == b))
_GREATER = _relation("greater", decomposition=lambda a, b: b < a)
_GREATER_EQUAL = _relation("greater_equal", decomposition=lambda a, b: b <= a)
_AND, _OR = _relation("logical_and", "minimum"), _relation("logical_or", "maximum")
_XOR = _relation("logical_xor", "not_equal", lambda a, b: ~(a == b))
_NOT = elementwise("logical_not", "x", decomposition=lambda x: equal(x, False))
_ISNAN = elementwise("isnan", "x", decomposition=lambda x: x != x)
_ISINF = elementwise("isinf", "x", decomposition=lambda x: (x == math.inf) | (x == -math.inf))
_ISFINITE = elementwise("isfinite", "x", decomposition=lambda x: (x < math.inf) & (x > -math.inf))
_WHERE = elementwise(
    "where",
    "condition a b",
    [
        None,
        lambda g, condition: where(condition, g, 0),
        lambda g, condition: where(condition, 0, g),
    ],
)
# An op, so that a trace repeats the check. Its result need not be used.
CHECK_RANGE = Op(
    "check_range",
    check_range,
    "x",
    "low high name demand",
    decomposition=_check_range_in_ops,
    can_fail=True,
    ignores_device_block=True,
    batch=by_broadcasting,
)


def as_bool(name: str, x: TensorLike) -> Tensor:
    return convert(name, x, bool)


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere. The other side's gradient is zero."""
    return _WHERE(as_bool("where", condition), *promote("where", x, y))


def logical_not(x: TensorLike) -> Tensor:
    """True where `x` is false or zero."""
    return _NOT(as_tensor("logical_not", x))


def equal(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a == b`."""
    return _EQUAL(a, b)


def not_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a != b`."""
    return _NOT_EQUAL(a, b)


def less(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a < b`."""
    return _LESS(a, b)


def less_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a <= b`."""
    return _LESS_EQUAL(a, b)


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a > b`."""
    return _GREATER(a, b)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """Elementwise `a >= b`."""
    return _GREATER_EQUAL(a, b)


def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    """True where both are true or not zero."""
    return _AND(as_bool("logical_and", a), as_bool("logical_and", b))


def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    """True where either is true or not zero."""
    return _OR(as_bool("logical_or", a), as_bool("logical_or", b))


def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """True where exactly one is true or not zero."""
    return _XOR(as_bool("logical_xor", a), as_bool("logical_xor", b))


def isnan(x: TensorLike) -> Tensor:
    """True where `x` is NaN."""
    return _ISNAN(as_tensor("isnan", x))


def isinf(x: TensorLike) -> Tensor:
    """True where `x` is an infinity."""
    return _ISINF(as_tensor("isinf", x))


def isfinite(x: TensorLike) -> Tensor:
    """True where `x` is neither NaN nor an infinity."""
    return _ISFINITE(as_tensor("isfinite", x))
