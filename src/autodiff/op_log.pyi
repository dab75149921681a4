from typing import final

from ..core.dispatch import Recorder

@final
class OpLog(Recorder):
    def __init__(self, outer: OpLog | None) -> None: ...

@final
class Placeholder: ...
