from typing import final

from ..core.device import Device
from ..core.tensor import Tensor, Variable
from ..graph.branches import Turn
from ..kernels.arrays.array import Array
from ..kernels.cuda.runtime.gpu import CommandList
from ._cuda_kept import KeptCopies

@final
class RecordedStep:
    copies: KeptCopies
    def __init__(
        self,
        device: Device,
        recording: CommandList,
        turns: list[Turn],
        slots: bytes,
        homes: list[Array],
        written: list[int],
        inputs: list[Array],
        outputs: list[Array],
        targets: Array,
    ) -> None: ...
    def run(self, variables: list[Variable], arguments: list[Tensor]) -> list[Tensor] | None: ...
