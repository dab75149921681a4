"""Tensors from data."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..kernels._elementwise import copy
from ._coerce import convert, promote
from ._device import check_device
from ._dispatch import PASS
from ._structure import flatten, unflatten
from ._tensor import Tensor
from .ops import stack
from .ops._basic import IDENTITY, linear

_COPY = linear("tensor", lambda array: copy(array), PASS)


def tensor(data: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
    """A tensor with a copy of `data`. Made of tensors, or lists of them, it is differentiable.

    Arrays keep their dtype, or widen to one that tensors have. Python floats become float32.
    """
    check_device(device)
    result = convert("tensor", data, dtype)
    return _COPY(result) if result is data else result


def asarray(data: Any, dtype: DTypeLike | None = None, device: Any = None) -> Tensor:
    """Like `tensor`, but shares the memory of `data` where it can. Do not write to it later."""
    check_device(device)
    result = convert("asarray", data, dtype, share=True)
    return result if type(result) is Tensor else IDENTITY(result)


def from_dlpack(data: Any) -> Tensor:
    """A tensor that shares the memory of another library's. Do not write to that afterwards."""
    if isinstance(data, Tensor):
        return asarray(data)
    if not hasattr(data, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(data).__name__} has no __dlpack__ method")
    return convert("from_dlpack", np.from_dlpack(data), share=True)


def stack_nested(name: str, data: Any) -> Tensor:
    """One tensor from nested lists that hold some."""

    def stacked(item: Any) -> Any:
        return item if isinstance(item, Tensor) else stack([stacked(each) for each in item])

    leaves, structure = flatten(name, data)
    try:
        result: Tensor = stacked(unflatten(structure, promote(name, *leaves)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return result
