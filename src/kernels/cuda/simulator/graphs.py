"""A captured graph, whose nodes run in orders that show up a missing dependency."""

from __future__ import annotations

import heapq
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

Work = Callable[[], object]


class Graph:
    """`origin` is the stream on which its capture began."""

    def __init__(self, origin: int) -> None:
        self.origin, self.is_open, self.is_valid, self.launches = origin, True, True, 0
        self.works, self.needs = list[Work](), list[frozenset[int]]()

    def add(self, work: Work, needs: frozenset[int]) -> Frontier:
        self.works.append(work)
        self.needs.append(needs)
        return Frontier(self, frozenset([len(self.works) - 1]))

    def ends_with(self, nodes: frozenset[int]) -> bool:
        """Whether every node leads to one of these."""
        return len(nodes.union(*self.needs)) == len(self.works)

    def next_order(self) -> Iterator[Work]:
        """Of the nodes that may run, launches in turn take the latest, any, the earliest, any."""
        count, turn = len(self.works), self.launches % 4
        ranks = list(range(count))[:: -1 if turn == 0 else 1]
        if turn % 2:
            random.Random(self.launches).shuffle(ranks)
        self.launches += 1
        missing, followers = list(map(len, self.needs)), [list[int]() for _ in ranks]
        for node, needs in enumerate(self.needs):
            for earlier in needs:
                followers[earlier].append(node)
        ready = sorted((ranks[node], node) for node in range(count) if not missing[node])
        while ready:
            _, node = heapq.heappop(ready)
            yield self.works[node]
            for later in followers[node]:
                missing[later] -= 1
                if not missing[later]:
                    heapq.heappush(ready, (ranks[later], later))


class Frontier(NamedTuple):
    """The nodes that a capturing stream's next work follows, or that an event stands for."""

    graph: Graph
    nodes: frozenset[int] = frozenset()
