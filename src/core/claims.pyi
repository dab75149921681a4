from collections.abc import Sequence
from typing import final

from .tensor import Variable

@final
class Claim:
    def __init__(self, variables: Sequence[Variable]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
