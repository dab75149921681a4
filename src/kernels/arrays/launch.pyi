from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

from numpy.typing import DTypeLike

from .array import Array

ISA: str

def available_isas() -> list[str]: ...
def load_family(family: str, suffix: str = "") -> ModuleType: ...

@final
class Kernel:
    def __init__(
        self,
        family: str,
        name: str,
        *,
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
        ints: Sequence[int] = (),
        reals: Sequence[float] = (),
        op_name: str | None = None,
        dtype: DTypeLike | None = None,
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
    def ints(self) -> list[int]: ...
    @property
    def reals(self) -> list[float]: ...
