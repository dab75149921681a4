from typing import Any, final

from .device import Device
from .dispatch import Recorder, Runner
from .transform import Transform

@final
class Context:
    recorders: tuple[Recorder, ...]
    transform: Transform | None
    runner: Runner | None
    rule: Any
    device: Device | None
    autocast: bool
    may_read: bool

def context() -> Context: ...
def guard_attribute(owner: object, name: str) -> None: ...

class changed:
    def __init__(self, **fields: Any) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class autocasting:
    def __new__(cls, enabled: bool) -> autocasting: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

class TapeScope:
    _tape: Any
    _recording: bool
    def __exit__(self, *exception: object) -> None: ...
