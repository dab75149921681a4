from typing import final

from ..core.dispatch import Recorder
from ..graph.builder import GraphBuilder

@final
class OpLog(Recorder):
    def __init__(self, outer: OpLog | None, builder: GraphBuilder) -> None: ...

@final
class Placeholder: ...
