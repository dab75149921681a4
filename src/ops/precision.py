"""Working in bfloat16: functions that round once, and the permission to round products."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar, cast

import numpy as np

from ..core.context import autocasting, context
from ..core.dispatch import ASTYPE
from ..core.promotion import as_tensor, holds_bfloat16
from ..core.tensor import Tensor
from ..core.typing import DType
from ..kernels.arrays.array import dtype_named, is_bfloat16

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Optional = TypeVar("_Optional", bound="Tensor | None")
_FLOAT32 = np.dtype(np.float32)
_ASSIGNED = "running_mean", "running_var"  # arguments that must stay the Variables that they are


def autocast(enabled: bool = True) -> AbstractContextManager[None]:
    """In this block and thread, products and their gradients may round operands to bfloat16.

    A traced function may also keep the activations between them in bfloat16. Sums, and all the
    tensors that you see, stay float32. Where it would not be faster, nothing is rounded.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"autocast: enabled must be True or False, not {enabled!r}")
    return autocasting(enabled)


def may_round(x: Tensor) -> bool:
    """The `autocast` attribute for an op whose dtype is that of `x`."""
    return context().autocast and x.dtype == _FLOAT32


def widened(x: _Optional) -> _Optional:
    """A bfloat16 tensor in float32, and anything else as it is."""
    return cast(_Optional, ASTYPE(x, _FLOAT32)) if x is not None and is_bfloat16(x.dtype) else x


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    """Back in the dtype that `widened` was given, with no op if it is that already."""
    return x if x.dtype == dtype else ASTYPE(x, dtype)


def rounded_once(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a function of several ops work on bfloat16 in float32, and round only its results."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if holds_bfloat16(args, kwargs):
            return cast(_Result, _in_float32(function, args, kwargs))
        return function(*args, **kwargs)

    return call


def _in_float32(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    dtypes = set()

    def widen(value: object, name: str = "") -> object:
        if type(value) in (list, tuple):
            return type(value)(map(widen, cast(list[object], value)))  # type: ignore[call-arg]
        dtypes.add(dtype := str(getattr(value, "dtype", "")).removeprefix("torch."))
        if dtype != "bfloat16" or name in _ASSIGNED:
            return value
        return ASTYPE(as_tensor(function.__name__, cast(Tensor, value)), _FLOAT32)

    names = [*_parameters(function), *[""] * len(args)]
    result = function(*map(widen, args, names), **{k: widen(x, k) for k, x in kwargs.items()})
    return result if dtypes & {"float16", "float32", "float64"} else _rounded(result)


@functools.cache
def _parameters(function: Callable[..., object]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _rounded(result: object) -> object:
    if type(result) in (list, tuple):
        return type(result)(map(_rounded, cast(list[object], result)))  # type: ignore[call-arg]
    if isinstance(result, Tensor) and result.dtype == _FLOAT32:
        return ASTYPE(result, dtype_named("bfloat16"))
    return result
