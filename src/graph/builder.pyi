from typing import final, overload

from ..core.dispatch import Op
from ..core.tensor import Tensor, Variable
from ..core.typing import Attributes, Results
from .graph import Graph

@final
class GraphBuilder:
    graph: Graph
    values: dict[int, int]
    def __init__(self, graph: Graph) -> None: ...
    def find(self, tensor: Tensor | None) -> int | None: ...
    def new_value(self, tensor: Tensor) -> int: ...
    @overload
    def value_of(self, tensor: Tensor) -> int: ...
    @overload
    def value_of(self, tensor: None) -> None: ...
    def new_argument(self, tensor: Tensor, late: bool = False) -> Tensor: ...
    def alias(self, tensor: Tensor, value: int) -> None: ...
    def add_node(
        self,
        op: Op,
        inputs: tuple[int | None, ...],
        attrs: Attributes,
        results: Results,
        variables: tuple[Variable, ...] = ...,
    ) -> tuple[int, ...]: ...
