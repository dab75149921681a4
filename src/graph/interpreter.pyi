from collections.abc import Iterable, Mapping, Sequence

from ..core.tensor import Tensor
from .graph import Graph, Node

def interpret(
    graph: Graph, arguments: Sequence[Tensor], known: Mapping[int, Tensor] | None = None
) -> list[Tensor]: ...
def run_nodes(
    graph: Graph,
    nodes: list[Node],
    values: dict[int, Tensor],
    keep: Iterable[int] | None = None,
    known: Mapping[int, Tensor] | None = None,
) -> None: ...
