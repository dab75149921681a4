from collections.abc import Collection, Iterable
from typing import Any

# The nodes are those of graph.py, which imports this.
def live_nodes(
    nodes: list[Any], wanted: Iterable[int], given: Collection[int] = (), effects: bool = True
) -> list[Any]: ...
def last_uses(nodes: list[Any], kept: Iterable[int]) -> dict[int, int]: ...
