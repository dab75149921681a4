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
        self.works, self.streams, self.needs = list[Work](), list[int](), list[frozenset[int]]()

    def add(self, work: Work, stream: int, needs: frozenset[int]) -> Frontier:
        self.works.append(work)
        self.streams.append(stream)
        self.needs.append(needs)
        return Frontier(self, frozenset([len(self.works) - 1]))

    def ends_with(self, nodes: frozenset[int]) -> bool:
        """Whether every node leads to one of these."""
        return len(nodes.union(*self.needs)) == len(self.works)

    def _ranks(self) -> list[tuple[int, float]]:
        """Each launch favours another stream, and then one favours none.

        The favoured stream's nodes run as early as they may, so any two nodes that are not ordered
        get to run both ways round. All other choices are random.
        """
        turns, count = [*dict.fromkeys([self.origin, *self.streams]), None], len(self.works)
        favoured, generator = turns[self.launches % len(turns)], random.Random(self.launches)
        due = [node if stream == favoured else count for node, stream in enumerate(self.streams)]
        for node in reversed(range(count)):
            for earlier in self.needs[node]:
                due[earlier] = min(due[earlier], due[node])
        return [(each, generator.random()) for each in due]

    def next_order(self) -> Iterator[Work]:
        ranks, count = self._ranks(), len(self.works)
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
