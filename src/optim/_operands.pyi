from collections.abc import Sequence
from typing import Any

from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike

def line_up(
    optimizer: object, grads: Sequence[TensorLike | None], layout: tuple[Any, ...]
) -> tuple[list[Variable], list[Tensor], tuple[Any, ...], list[int]]: ...
