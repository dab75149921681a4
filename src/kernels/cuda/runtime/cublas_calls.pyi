from collections.abc import Callable
from typing import final

from .commands import Command

def check_cublas(name: str, status: int) -> int: ...

@final
class Products(Command):
    def __init__(
        self,
        function: int,
        handles: Callable[[int], int],
        out: dict[str, int],
        a: dict[str, int],
        b: dict[str, int],
        sizes: tuple[int, int, int],
        count: int,
        adding: bool,
        compute_type: int,
    ) -> None: ...
