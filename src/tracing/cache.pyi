from collections.abc import Callable
from typing import Any

from ..core.context import Context
from .budget import Budget
from .traces import Trace

def is_observed(state: Context) -> bool: ...

class TraceCache:
    _fn: Callable[..., Any]
    _name: str
    _traces: tuple[Trace, ...]
    _newest: Trace | None
    _budget: Budget
    _hits: int
    _misses: int
    _streak: int
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: int) -> Any: ...
