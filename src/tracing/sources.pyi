import weakref
from collections.abc import Callable, Hashable
from types import MemberDescriptorType
from typing import Any, final

ABSENT: object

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
class NamedAttribute(Source):
    def __init__(self, name: str) -> None: ...

@final
class OwnAttributes(Source): ...

@final
class Computed(Source):
    def __init__(self, function: Callable[[Any], Any]) -> None: ...
