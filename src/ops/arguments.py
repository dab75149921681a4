"""Argument checks that ops share."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..core.typing import Sizes
from .common_checks import distinct_axes, flag, integer, integers, real

__all__ = [
    "along",
    "broadcast_shapes",
    "distinct_axes",
    "flag",
    "integer",
    "integers",
    "named",
    "probability",
    "real",
    "sequence",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_RENAMED = (TypeError, ValueError, IndexError, MemoryError, np.exceptions.AxisError)


def named(op: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make an op's errors name it, and not the ops that it is made of."""
    prefix = f"{op.__name__}: "

    @functools.wraps(op)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return op(*args, **kwargs)
        except OverflowError as error:
            raise ValueError(f"{prefix}a number is too large: {error}") from None
        except _RENAMED as error:
            if type(error) not in _RENAMED or str(error).startswith(prefix):
                raise
            raise type(error)(prefix + re.sub(r"^\w+: ", "", str(error))) from None

    return call


def broadcast_shapes(*shapes: Sizes) -> Sizes:
    """NumPy's function of that name, which cannot take symbolic sizes."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if type(known) is int and known == 1:
                result[axis] = size
            elif not ((type(size) is int and size == 1) or size == known or size == 1):
                if known != 1:
                    raise ValueError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}")
                result[axis] = size
    return tuple(result)


def probability(what: str, p: float) -> float:
    if not 0 <= real(what, p) <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {p}")
    return float(p)


def along(axis: int, key: int | slice) -> tuple[int | slice, ...]:
    """The subscript that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def sequence(items: Any) -> list[Any]:
    """The operands of an op that joins several. A tensor or an array stands for its rows."""
    if not isinstance(items, list | tuple) and not getattr(items, "ndim", 0):
        raise TypeError(f"expected a list of tensors, not {type(items).__name__}")
    if not len(items):
        raise ValueError("there must be at least one tensor")
    return list(items)
