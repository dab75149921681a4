from typing import Any

from ._bindings import Bindings

class Shortcut:
    _latest: Any
    _bindings: Bindings
    _name: str
    _hits: int
    _misses: int
    _streak: int
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
