from collections.abc import Callable
from typing import Any, final

from ..core.dispatch import Op
from ..core.tensor import Tensor
from ..graph.lowering import Lowered

GROUP_NAME: str

class ResultsChanged(ValueError): ...

@final
class Plan:
    calls: list[Any]
    groups: dict[int, list[int]]
    arena_bytes: int
    def __init__(self, lowered: Lowered) -> None: ...
    def fits(self, arguments: list[Tensor]) -> bool: ...
    def run(
        self,
        arguments: list[Tensor],
        report: Callable[[str, int, int], None] | None = None,
        log: list[tuple[Op, Any]] | None = None,
    ) -> list[Tensor] | None: ...
