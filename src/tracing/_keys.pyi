from typing import Any

from ..autodiff import Tensor

def signature(name: str, tree: Any) -> tuple[Any, list[Any], list[Tensor]]: ...
