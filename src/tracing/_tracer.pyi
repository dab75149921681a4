import weakref
from typing import Any

from ..autodiff import Tensor
from ..autodiff._dispatch import Runner
from ._watcher import CodeWatcher
from .graph import Graph

class Tracer(Runner):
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
