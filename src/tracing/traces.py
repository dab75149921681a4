"""One trace of a function: when it applies, and running it again."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..core.context import context
from ..core.tensor import Tensor
from ..graph.graph import Graph
from ..graph.lowering import lower
from ..graph.passes import simplify
from ..kernels.arrays.buffers import empty_cache
from .bodies import replay_across_devices
from .guards import Guards
from .outputs import Recipe, Replayed, Store
from .places import Call
from .recovery import HostResults, Recovery
from .replay import Plan, ResultsChanged

_Made = TypeVar("_Made")
MAX_PLANS = 4  # for different layouts of the same shapes
_LARGE_ARENA = 1 << 18


def without_collecting(work: Callable[[], _Made]) -> _Made:
    """Tracing makes many objects that stay, and each collection would walk them all again.

    Ctrl-C could cut a context manager's exit short, and leave the collector off.
    """
    enabled = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if enabled:
            gc.enable()


@dataclass(eq=False, slots=True)
class Program:
    """What a replay does in place of the function."""

    graph: Graph
    input_slots: list[int]  # where the guards put the graph's arguments
    result: Recipe | None  # None for the graph's one result, with nothing to store
    stores: list[Store]
    recovery: Recovery | None
    plans: list[Plan] = field(default_factory=list)
    failure: str | None = None  # why it turned out to be no replay of the function
    _across_devices: Callable[[list[Tensor]], list[Tensor]] | None = None

    def plan(self, slots: list[Any]) -> None:
        """Plan for the layouts of these inputs."""
        inputs = [slots[slot] for slot in self.input_slots]
        plan = without_collecting(lambda: Plan(lower(simplify(self.graph), inputs)))
        self.plans = [plan, *self.plans[: MAX_PLANS - 1]]
        if plan.arena_bytes > _LARGE_ARENA:
            empty_cache()  # the plain call's buffers, which the arena replaces

    def replay(self, slots: list[Any]) -> Any:
        """Do all that the function would, given the slots of guards that hold."""
        if self.recovery is None:
            return self.finish(slots, self._run(slots, None))
        saved, host_results = self.recovery.save(), HostResults()
        try:
            results = self._run(slots, host_results)
        except ResultsChanged as error:
            self.failure = str(error)
        except Exception:
            pass  # the function raises it again, or handles it
        except BaseException:
            self.recovery.restore_settings()
            raise
        else:
            return self.finish(slots, results)
        return self.recovery.run_again(Call(*slots[0]), saved, host_results)

    def finish(self, slots: list[Any], results: list[Tensor]) -> Any:
        """Store what the function stores, and give what it returns."""
        if self.result is None:
            return results[0]
        replayed = Replayed(slots, results, {})
        for store in self.stores:
            store(replayed)
        return self.result(replayed)

    def _run(self, slots: list[Any], host_results: HostResults | None) -> list[Tensor]:
        inputs, runner = [slots[slot] for slot in self.input_slots], context().runner
        if self.graph.devices and runner is not None:
            return self.graph.interpret(inputs)
        if self.graph.devices:
            self._across_devices = self._across_devices or replay_across_devices(self.graph)
            return self._across_devices(inputs)
        while True:
            for plan in self.plans:
                results = plan.run(inputs, getattr(runner, "report", None), host_results)
                if results is not None:
                    return results
            self.plan(slots)


class Failure(NamedTuple):
    """The first guard that does not hold: how many come before it, and what it reads."""

    position: int
    path: str


@dataclass(eq=False, slots=True)
class Trace:
    """While its guards hold, a call replays `program`, or with none runs the plain function."""

    guards: Guards
    program: Program | None = None
    cause: str | None = None  # why there is no program, unless it is only that none would pay
    unsettled_by: str | None = None  # what the traced call changed, so that its own guard failed

    def first_failure(self, call: Call) -> Failure | None:
        guards = self.guards.guards
        position = self.guards.count_holding(call)
        return Failure(position, guards[position].path) if position < len(guards) else None
