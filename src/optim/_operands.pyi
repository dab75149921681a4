from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor, Variable

def line_up(
    optimizer: Any, grads: Sequence[Any], layout: tuple[Any, ...]
) -> tuple[list[Variable], list[Tensor], tuple[Any, ...]]: ...
