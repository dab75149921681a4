from typing import Any

from ..autodiff import Tensor
from ..autodiff._dispatch import Runner
from .graph import Graph

class Tracer(Runner):
    graph: Graph
    guards: dict[tuple[int, str], tuple[Any, str, Any]]
    events: set[str | tuple[int, str]]
    def add_argument(self, tensor: Tensor) -> None: ...
    def value_of(self, tensor: Tensor) -> int: ...

def hold(guards: tuple[tuple[Any, str, Any], ...]) -> bool: ...
