from collections.abc import Callable
from typing import final

from typing_extensions import disjoint_base

from .stream import CudaStream

def slot_address(number: int) -> int: ...
def issue(gpu: CudaStream, commands: list[Command], stream: int) -> None: ...
def check_cublas(name: str, status: int) -> int: ...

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
class Cublas:
    def __init__(self, handle: int, address_of: Callable[[str], int]) -> None: ...

@final
class Products(Command):
    def __init__(
        self,
        library: Cublas,
        dtype: str,
        out: dict[str, int],
        a: dict[str, int],
        b: dict[str, int],
        sizes: tuple[int, int, int],
        count: int,
        adding: bool,
        precision: str,
    ) -> None: ...
