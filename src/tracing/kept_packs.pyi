from typing import final

from ..graph.lowering import Weight

MOST_BYTES: int

@final
class KeptPacks:
    def __init__(self, weights: list[Weight], places: list[tuple[int, int]]) -> None: ...
