from collections.abc import Iterable
from typing import Any, final

from .checks import Check
from .sources import Source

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
    def __init__(self, guards: Iterable[Guard], distinct: Iterable[int]) -> None: ...
    def read(self, call: tuple[Any, ...]) -> list[Any] | None: ...
    def count_holding(self, call: tuple[Any, ...]) -> int: ...
    def first(self, count: int) -> Guards: ...
