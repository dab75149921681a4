from collections.abc import Callable
from typing import Any, final

from ..autodiff import Tensor
from .lowering import Lowered

@final
class Plan:
    calls: list[Any]
    arena_bytes: int
    def __init__(self, lowered: Lowered) -> None: ...
    def fits(self, arguments: list[Tensor]) -> bool: ...
    def run(
        self, arguments: list[Tensor], report: Callable[[str, int, int], None] | None = None
    ) -> list[Tensor] | None: ...
