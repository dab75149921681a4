from collections.abc import Callable, Sequence

from ..core.dispatch import Op
from ..core.op import in_place
from ..core.tensor import Tensor

ADD: Op
BROADCAST: Op
CONCAT: Op
FULL: Op
MULTIPLY: Op
NEGATIVE: Op
PERMUTE: Op
RESHAPE: Op
SPLIT: Op
SUBTRACT: Op
SUM_TO: Op

def elementwise(
    name: str,
    inputs: str,
    vjp: Sequence[Callable[..., Tensor] | in_place | None] | None = None,
    *,
    attributes: str = "",
    formula: str | None = None,
    label: str | None = None,
    decomposition: Callable[..., Tensor] | None = None,
) -> Op: ...
def filled_like(tensor: Tensor, value: float) -> Tensor: ...
def check_part_count(name: str, count: int) -> None: ...
def split_evenly(x: Tensor, count: int, axis: int) -> list[Tensor]: ...
