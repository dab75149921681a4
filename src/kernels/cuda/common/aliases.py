"""The types in the signatures of GPU code. They are for readers and mypy: Numba ignores them."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

# Numbers whose width is fixed only when a kernel is specialised, which no static type can say.
Real: TypeAlias = Any  # a float32 or a float64
Element: TypeAlias = Any  # of any dtype

Sizes: TypeAlias = tuple[int, ...]  # int64s passed by value: a shape, or a few counts and flags
Strides: TypeAlias = tuple[int, ...]  # in elements
DeviceFunction: TypeAlias = Callable[..., Element]


class Pointer(Protocol):
    """The address of elements in global memory, shared memory or registers."""

    def __getitem__(self, index: int, /) -> Element: ...
    def __setitem__(self, index: int, value: Element, /) -> None: ...
