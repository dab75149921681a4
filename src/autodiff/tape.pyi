from ..core.dispatch import Recorder
from ..core.tensor import Tensor
from .op_log import OpLog

class Tape(Recorder):
    op_log: OpLog | None
    is_persistent: bool
    keeps_stand_ins: bool
    @property
    def spent(self) -> bool: ...
    def clear(self) -> None: ...
    def follow(self, tensor: Tensor) -> None: ...
    @property
    def elements(self) -> int: ...
    def knows(self, tensor: Tensor) -> bool: ...
    def backward(
        self,
        targets: list[Tensor],
        seeds: list[Tensor],
        sources: list[Tensor],
        keep: bool,
        stops_at_sources: bool = False,
        finishes: bool = True,
    ) -> list[Tensor | None]: ...
