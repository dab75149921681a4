import weakref
from collections.abc import Hashable
from typing import Any, final

from ..core.tensor import Tensor
from ..core.typing import NumpyArray

def is_same(a: object, b: object) -> bool: ...
def is_written_in_python(kind: object) -> bool: ...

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
class WithoutAttributes(Check): ...

@final
class SameTensorType(OfType):
    def __init__(self, example: Tensor) -> None: ...

@final
class Both(Check):
    def __init__(self, first: Check, second: Check) -> None: ...

@final
class SameArray(OfType):
    def __init__(self, example: NumpyArray, compares: bool) -> None: ...
