from collections.abc import Callable
from typing import final

from typing_extensions import disjoint_base

from .stream import CudaStream

def slot_address(number: int) -> int: ...
def issue(gpu: CudaStream, commands: list[Command], stream: int, slots: bytes = ...) -> None: ...

@disjoint_base
class Command: ...

@final
class KernelCall(Command):
    def __init__(
        self,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        packed: bytes,
        pointers: tuple[int, ...],
    ) -> None: ...

@final
class Fill(Command):
    def __init__(self, address: int, word: int, count: int) -> None: ...

@final
class LibraryCall(Command):
    def __init__(self, function: Callable[..., object], addresses: tuple[int, ...]) -> None: ...
