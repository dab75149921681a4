import weakref
from collections.abc import Callable, Hashable, Iterable
from types import MemberDescriptorType
from typing import Any, final

from numpy.typing import NDArray

from ..autodiff import Tensor

ABSENT: object

def is_same(a: object, b: object) -> bool: ...

class Source:
    def read(self, holder: Any) -> Any: ...
    def write(self, holder: Any, value: Any) -> None: ...

@final
class Root(Source):
    def __init__(self, value: object) -> None: ...

@final
class WeakRoot(Source):
    def __init__(self, reference: weakref.ref[Any]) -> None: ...

@final
class Item(Source):
    def __init__(self, key: Hashable) -> None: ...

@final
class Index(Source):
    def __init__(self, index: int) -> None: ...

@final
class ClassAttribute(Source):
    def __init__(self, name: str) -> None: ...

@final
class Slot(Source):
    def __init__(self, descriptor: MemberDescriptorType) -> None: ...

@final
class Cell(Source):
    def __init__(self, index: int) -> None: ...

@final
class Code(Source): ...

@final
class Trainable(Source): ...

@final
class Attribute(Source):
    def __init__(self, name: str) -> None: ...

@final
class Computed(Source):
    def __init__(self, function: Callable[[Any], Any]) -> None: ...

class Check:
    def holds(self, value: Any, slots: list[Any]) -> bool: ...

@final
class Equal(Check):
    def __init__(self, expected: object) -> None: ...

@final
class Identical(Check):
    def __init__(self, expected: object) -> None: ...

@final
class WeaklyIdentical(Check):
    def __init__(self, reference: weakref.ref[Any]) -> None: ...

@final
class SameAsSlot(Check):
    def __init__(self, slot: int) -> None: ...

class OfType(Check):
    def __init__(self, kind: type) -> None: ...

@final
class OfLength(OfType):
    def __init__(self, kind: type, length: int) -> None: ...

@final
class WithKeys(OfType):
    def __init__(self, kind: type, keys: tuple[Hashable, ...]) -> None: ...

@final
class WithoutNames(Check):
    def __init__(
        self, keys: tuple[str, ...], names: frozenset[str] | None, ignored: frozenset[str]
    ) -> None: ...

@final
class TensorLike(OfType):
    def __init__(self, example: Tensor) -> None: ...

@final
class Both(Check):
    def __init__(self, first: Check, second: Check) -> None: ...

@final
class ArrayLike(OfType):
    def __init__(self, example: NDArray[Any], compares: bool) -> None: ...

@final
class Guard:
    holder: int
    source: Source
    check: Check
    path: str
    def __init__(self, holder: int, source: Source, check: Check, path: str) -> None: ...

@final
class Guards:
    guards: tuple[Guard, ...]
    def __init__(self, guards: Iterable[Guard], tensor_slots: Iterable[int]) -> None: ...
    def read(self, call: tuple[Any, ...]) -> list[Any] | None: ...
    def count_holding(self, call: tuple[Any, ...]) -> int: ...
    def first(self, count: int) -> Guards: ...
