from typing import Any

from ..kernels._array import Array
from ..kernels._launch import Launch

class Chain:
    launches: list[Launch]
    operands: tuple[Array, ...]
    @property
    def op_name(self) -> str: ...

def chain_elementwise(steps: list[Any]) -> list[Any]: ...
