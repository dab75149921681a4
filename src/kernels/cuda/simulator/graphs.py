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

    def _favouring(self, stream: int) -> list[int]:
        """Ranks that run one stream's nodes as early as they may."""
        ranks = [at if own == stream else len(self.works) for at, own in enumerate(self.streams)]
        for node in reversed(range(len(ranks))):
            for earlier in self.needs[node]:
                ranks[earlier] = min(ranks[earlier], ranks[node])
        return ranks

    def _in_step(self) -> list[int]:
        depths = list[int]()
        for needs in self.needs:
            depths.append(1 + max((depths[earlier] for earlier in needs), default=0))
        return depths

    def next_order(self) -> Iterator[Work]:
        """Launches favour each stream in turn, so any two unordered nodes run both ways round.

        The next one keeps the branches in step, and the one after is random, as all ties are.
        """
        count, generator = len(self.works), random.Random(self.launches)
        favoured = map(self._favouring, dict.fromkeys([self.origin, *self.streams]))
        orders = [*favoured, self._in_step(), [0] * count]
        ranks = [(rank, generator.random()) for rank in orders[self.launches % len(orders)]]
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
