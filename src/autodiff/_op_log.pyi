from typing import final

from ._dispatch import Recorder

@final
class OpLog(Recorder):
    def __init__(self, outer: OpLog | None) -> None: ...
