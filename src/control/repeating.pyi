from collections.abc import Sequence
from typing import final

from ..kernels.arrays.array import Array
from ..tracing.replay import Plan

@final
class Loop:
    def __init__(
        self,
        plan: Plan,
        in_place: Sequence[bool],
        sequences: int,
        length: int,
        reverse: bool,
        condition: int = -1,
    ) -> None: ...
    def explain(self, *_: object) -> BaseException: ...
    def __call__(
        self,
        name: str,
        arguments: Sequence[Array],
        spares: Sequence[Array],
        outputs: Sequence[Array],
        flag: Array | None = None,
    ) -> None: ...
