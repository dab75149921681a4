"""The cache of plans, and a graph that is planned for each layout that its inputs come in."""

import gc
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..core.context import context
from ..core.dispatch import Op, peek
from ..core.tensor import Tensor
from ..graph.graph import Graph
from ..graph.lowering import lower
from ..graph.packing import share_packing
from .replay import Plan

_Value = TypeVar("_Value")
# What each op on the host gave during a replay: arrays, or an exception.
HostResults = list[tuple[Op, Any]]
_MOST_LAYOUTS = 4
_BYTES_OF_A_NODE, _BYTES_OF_A_STEP = 1000, 3000  # on average, with the objects that they hold
_clock = itertools.count()


def without_collecting(work: Callable[[], _Value]) -> _Value:
    """Tracing makes many objects that stay, and each garbage collection would walk them all again.

    This is not a context manager, since Ctrl-C could cut its exit short and leave collection off.
    """
    enabled = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if enabled:
            gc.enable()


@dataclass(slots=True)
class _CacheEntry(Generic[_Value]):
    value: _Value
    last_used: int


class PlanCache(Generic[_Value]):
    """At most `limit` plans, or things that hold plans. The least recently used is evicted.

    It needs no lock: a hit only stamps its entry, and a miss replaces the whole table. Threads that
    miss at once may each make the value.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._entries = limit, dict[Hashable, _CacheEntry[_Value]]()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def values(self) -> list[_Value]:
        return [entry.value for entry in self._entries.values()]

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """The value for a key, which `make` gives if there is none yet."""
        if (entry := self._entries.get(key)) is None:
            entry = _CacheEntry(without_collecting(make), next(_clock))
            entries = {**self._entries, key: entry}
            if len(entries) > self._limit:
                del entries[min(entries, key=lambda each: entries[each].last_used)]
            self._entries = entries
        entry.last_used = next(_clock)
        return entry.value


class PlannedGraph:
    """A graph to call on the CPU. It is planned as it is given, so simplify it first."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._plans = graph, PlanCache[Plan](_MOST_LAYOUTS)
        self.latest: Plan | None = None  # the next call tries this one first

    @property
    def nbytes(self) -> int:
        """An estimate of what the graph and its plans hold between calls."""
        storages = {peek(x).storage for x in self.graph.constants.values()}
        steps = sum(len(plan.calls) for plan in self._plans)
        objects = _BYTES_OF_A_NODE * len(self.graph.nodes) + _BYTES_OF_A_STEP * steps
        return objects + sum(storage.nbytes for storage in storages)

    def plan(self, arguments: list[Tensor]) -> Plan:
        """The plan for the way that these arguments and the Variables now lie in memory."""
        # A plan is its own key, since it checks layouts faster than a key of them could be built.
        fitting = next((plan for plan in self._plans if plan.fits(arguments)), None)
        plan = fitting or without_collecting(
            lambda: Plan(share_packing(lower(self.graph, arguments)))
        )
        self.latest = self._plans.get(plan, lambda: plan)
        return plan

    def __call__(self, arguments: list[Tensor], log: HostResults | None = None) -> list[Tensor]:
        plan, report = self.latest, getattr(context().runner, "report", None)
        while plan is None or (results := plan.run(arguments, report, log)) is None:
            plan = self.plan(arguments)
        return results
