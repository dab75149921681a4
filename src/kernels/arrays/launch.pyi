from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, final

from numpy.typing import DTypeLike

from ..targets import Target
from .array import Array

ISA: str

def available_isas() -> list[str]: ...
def has_feature(name: str) -> bool: ...
def microkernel_targets() -> list[Target]: ...
def load_family(family: str, dtype: str | None = None, target: str = ...) -> ModuleType: ...

@final
class Kernel:
    def __init__(
        self,
        family: str,
        name: str,
        *,
        takes_bfloat16: bool = False,
        explain: Callable[[str, int, int, int, int], Exception] | None = None,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def family(self) -> str: ...
    @property
    def explain(self) -> Callable[..., Exception]: ...
    def __call__(
        self,
        *operands: Array | None,
        op_name: str | None = None,
        dtype: DTypeLike | None = None,
        **settings: float,
    ) -> None: ...

@final
class Launch:
    @property
    def kernel(self) -> Kernel: ...
    @property
    def op_name(self) -> str: ...
    @property
    def operands(self) -> tuple[Any, ...]: ...
    @property
    def formula(self) -> str: ...
    @property
    def settings(self) -> SimpleNamespace: ...
    @property
    def parameters(self) -> list[float]: ...
