from typing import Any, final

from ..kernels.arrays.array import Array
from ..kernels.arrays.launch import Launch

@final
class Chain:
    launches: list[Launch]
    operands: tuple[Array, ...]
    @property
    def op_name(self) -> str: ...

def chain_elementwise(steps: list[Any]) -> list[Any]: ...
