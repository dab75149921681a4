"""Giving ops the standard's signatures, where only those differ."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from ..core.tensor import Tensor
from ..core.typing import Axis, TensorLike
from ..ops.arguments import named

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


class Reduction(Protocol):
    def __call__(
        self, x: TensorLike, /, *, axis: Axis = None, keepdims: bool = False
    ) -> Tensor: ...


def _like(op: Callable[..., Tensor], function: _Function) -> _Function:
    function.__name__ = function.__qualname__ = op.__name__
    function.__doc__ = op.__doc__
    function.__module__ = sys._getframe(2).f_globals["__name__"]  # where it is given a name
    return function


def alias(op: _Function) -> _Function:
    """Another function that does the same, since one function pickles under only one module."""
    return _like(op, cast(_Function, named(op)))


def unary(op: Callable[[TensorLike], Tensor]) -> Callable[[TensorLike], Tensor]:
    def function(x: TensorLike, /) -> Tensor:
        return op(x)

    return _like(op, function)


def binary(
    op: Callable[[TensorLike, TensorLike], Tensor],
) -> Callable[[TensorLike, TensorLike], Tensor]:
    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        return op(x1, x2)

    return _like(op, function)


def reduction(op: Callable[..., Tensor]) -> Reduction:
    def function(x: TensorLike, /, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
        return op(x, axis, keepdims)

    return _like(op, function)
