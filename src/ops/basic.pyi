from typing import Any

from ..core.dispatch import Op
from ..core.tensor import Tensor

ADD: Op
ADD_TO_SUBSCRIPT: Op
BROADCAST: Op
CONCAT: Op
FULL: Op
IDENTITY: Op
MULTIPLY: Op
NEGATIVE: Op
PERMUTE: Op
RESHAPE: Op
SPLIT: Op
SUBSCRIPT: Op
SUBTRACT: Op
SUM_TO: Op

def elementwise(name: str, *rules: Any, formula: str | None = None) -> Op: ...
def linear(name: str, cpu: Any, rule: Any) -> Op: ...
def filled_like(tensor: Tensor, value: float) -> Tensor: ...
def check_part_count(name: str, count: int) -> None: ...
def split_evenly(x: Tensor, count: int, axis: int) -> list[Tensor]: ...
def is_basic(key: tuple[Any, ...]) -> bool: ...
