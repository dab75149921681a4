from collections.abc import Callable
from typing import Any, final

from .listener import Listener

def can_watch() -> bool: ...

@final
class CodeWatcher:
    def __init__(self, listener: Listener | None) -> None: ...
    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...
