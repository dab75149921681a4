from collections.abc import Callable
from typing import Any, final

from ...arrays.array import Array
from .commands import Command
from .stream import CudaStream

VECTOR_BYTES: int

@final
class Result:
    def __init__(self, array: Array, slot: int, offset: int, nbytes: int) -> None: ...

@final
class Template:
    def __init__(
        self,
        commands: list[Command],
        leads: list[int],
        sizes: list[int],
        results: Result | tuple[Result, ...],
        can_fail: bool,
        kept: object,
    ) -> None: ...

@final
class Templates:
    def __init__(self, gpu: CudaStream, plan: Callable[..., Template | None]) -> None: ...
    def clear(self) -> None: ...
    def constant(self, scalar: Array) -> Array: ...
    def run(
        self, function: Callable[..., Any], arrays: tuple[Array | None, ...], attrs: tuple[Any, ...]
    ) -> Any: ...
