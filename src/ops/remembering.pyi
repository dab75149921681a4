from collections.abc import Callable
from typing import Generic, TypeVar, TypeVarTuple, final

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

@final
class remembered(Generic[*_Arguments, _Result]):
    def __init__(self, function: Callable[[*_Arguments], _Result]) -> None: ...
    def __call__(self, *arguments: *_Arguments) -> _Result: ...
