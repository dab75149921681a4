"""Argument checks that ops share."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from ..core.ragged import SymbolicSize
from ..core.typing import Axis, Sizes
from ..kernels.arrays.array import normalize_axis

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


def integer(what: str, value: Any, least: int | None = None) -> int:
    if type(value) is int or isinstance(value, SymbolicSize):
        number = cast(int, value)
    elif isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    else:
        number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{what} must be at least {least}, not {number}")
    return number


def integers(what: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if not isinstance(values, tuple | list | range) and not getattr(values, "ndim", 0):
        values = (values,)
    return tuple(
        [v if type(v) is int and least is None else integer(what, v, least) for v in values]
    )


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


def real(what: str, value: object) -> float:
    if not isinstance(value, float | int | np.floating | np.integer):
        raise TypeError(f"{what} must be a number, not {value!r}")
    return float(value)


def probability(what: str, p: float) -> float:
    if not 0 <= real(what, p) <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {p}")
    return float(p)


def flag(what: str, value: object) -> bool:
    """A strict boolean, so that NumPy's `x.sum(0, dtype)` is not taken for `keepdims=True`.

    None counts as false, since it is NumPy's default for the arguments in those places.
    """
    if type(value) is bool:
        return value
    if value is None or (isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{what} must be True or False, not {value!r:.60}")


def distinct_axes(name: str, axis: Axis, ndim: int) -> tuple[int, ...]:
    """Axes counted from the front. None means all."""
    if axis is None:
        return tuple(range(ndim))
    if not isinstance(axis, tuple | list):
        return (normalize_axis(name, axis, ndim),)
    axes = tuple([normalize_axis(name, each, ndim) for each in axis])
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: {axis} names an axis twice")
    return axes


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
