"""Which of a subgraph's shapes get a plan, and how long they keep it.

Planning costs about as much as a dozen calls save. So a shape runs without a plan until it has lost
that much, which is never more than twice as bad as knowing the future. The loss is counted, not
timed, so that a program takes the same ways, and gives the same bits, each time that it is run.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from ...tracing.plans import without_collecting

MOST_BYTES = 48 << 20  # of all plans, beside the one that each subgraph used last
# A fixed loop has few shapes: those of its batches, its last batch and its validation.
_EARLY_PLANS = 4
_MOST_COUNTED_SHAPES = 2048
# In microseconds, with a backward pass. Without one, the first two are less than half as much.
_PLANNING_EACH_OP, _LOSS_EACH_OP, _LOSS_EACH_ELEMENT = 70, 5, 0.0001


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Plan = TypeVar("_Plan", bound=_Sized)
_clock = itertools.count()
_tables = WeakValueDictionary[int, "ShapePlans[Any]"]()


@dataclass(slots=True)
class _Entry(Generic[_Plan]):
    plan: _Plan
    last_used: int
    calls: int = 0


class ShapePlans(Generic[_Plan]):
    """One subgraph's plans. It needs no lock: threads that miss at once may each make the plan."""

    def __init__(self, op_count: int) -> None:
        self._cost = self._price = _PLANNING_EACH_OP * max(op_count, 1)
        self._made = 0
        self._entries: dict[Hashable, _Entry[_Plan]] = {}
        self._losses: dict[int, float] = {}  # by the hashes of the keys
        self._previous: Hashable = None
        _tables[next(_clock)] = self

    def get(self, key: Hashable, make: Callable[[], _Plan]) -> _Plan:
        """The plan, which `make` gives if there is none yet."""
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _Entry(without_collecting(make), next(_clock))
            self._made += 1
            self._losses.pop(hash(key), None)
            _evict()
        entry.last_used, entry.calls = next(_clock), entry.calls + 1
        return entry.plan

    def is_worth_a_plan(self, key: Hashable) -> bool:
        """Ask this once for each call."""
        previous, self._previous = self._previous, key
        return (
            key in self._entries
            or not self._made
            or (self._made < _EARLY_PLANS and key == previous)
            or self._losses.get(hash(key), 0) >= self._price
        )

    def ran_without_a_plan(self, key: Hashable, ops: int, elements: int) -> None:
        """This many ops were called one by one, and gave this many elements."""
        if len(self._losses) >= _MOST_COUNTED_SHAPES:
            self._losses = {}
        loss = _LOSS_EACH_OP * ops + _LOSS_EACH_ELEMENT * elements
        self._losses[hash(key)] = self._losses.get(hash(key), 0) + loss

    def _drop(self, key: Hashable) -> None:
        """If more shapes take turns than fit, plans go before they pay. Each raises the price."""
        if (entry := self._entries.pop(key, None)) is not None:
            has_paid = entry.calls * _LOSS_EACH_OP >= _PLANNING_EACH_OP
            self._price = self._cost if has_paid else self._price + self._cost


def _evict() -> None:
    """Drop the plans that were used longest ago, until the rest fit."""
    spare: list[tuple[int, int, ShapePlans[Any], Hashable]] = []
    for table in filter(None, [reference() for reference in _tables.valuerefs()]):
        entries = sorted(table._entries.copy().items(), key=lambda item: item[1].last_used)
        spare += [(x.last_used, x.plan.nbytes, table, key) for key, x in entries[:-1]]
    room = MOST_BYTES
    for _, nbytes, table, key in sorted(spare, key=lambda each: -each[0]):
        if (room := room - nbytes) < 0:
            table._drop(key)
