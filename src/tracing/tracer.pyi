import weakref
from typing import Any

from ..core.dispatch import Runner
from ..core.tensor import Tensor
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from .watcher import CodeWatcher

class Tracer(Runner):
    builder: GraphBuilder
    graph: Graph
    first_id: int
    live: dict[tuple[int, str], tuple[weakref.ref[Any], Any]]
    events: set[str | tuple[int, str]]
    causes: list[str]
    reads: dict[int | None, str]
    made: dict[int, weakref.ref[Tensor]]
    saved: set[int]
    def __init__(self, watcher: CodeWatcher) -> None: ...
    def value_of(self, tensor: Tensor) -> int: ...
