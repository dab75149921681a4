"""One trace of a function: when it applies, and running it again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.context import context
from ..core.tensor import Tensor
from ..graph.graph import Graph
from ..graph.interpreter import interpret
from ..graph.passes import simplify
from ..kernels.arrays.buffers import empty_cache
from .device_replay import replay_across_devices
from .guards import Guards
from .outputs import Recipe, Replayed, Store
from .places import Call
from .plans import HostResults, PlannedGraph, without_collecting
from .recovery import Recovery
from .replay import Plan, ResultsChanged

_LARGE_ARENA = 1 << 18


@dataclass(eq=False, slots=True)
class TracedProgram:
    """What a replay does in place of the function."""

    graph: Graph
    input_slots: list[int]  # where the guards put the graph's arguments
    result: Recipe | None  # None for the graph's one result, with nothing to store
    stores: list[Store]
    recovery: Recovery | None
    planned: PlannedGraph | None = None
    latest_plan: Plan | None = None  # `planned.latest`, one lookup nearer for the fast path
    failure: str | None = None  # why it had to stop replaying
    _across_devices: Callable[[list[Tensor]], list[Tensor]] | None = None

    def _planned(self) -> PlannedGraph:
        if self.planned is None:
            self.planned = PlannedGraph(without_collecting(lambda: simplify(self.graph)))
        return self.planned

    def plan(self, slots: list[Any]) -> None:
        """Plan for the layouts of these inputs, ahead of the first replay."""
        plan = self.latest_plan = self._planned().plan([slots[slot] for slot in self.input_slots])
        if plan.arena_bytes > _LARGE_ARENA:
            empty_cache()  # the eager call's buffers, which the arena replaces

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
        inputs = [slots[slot] for slot in self.input_slots]
        if not self.graph.devices:
            results = (planned := self._planned())(inputs, host_results)
            self.latest_plan = planned.latest
            return results
        if context().runner is not None:
            return interpret(self.graph, inputs)
        self._across_devices = self._across_devices or replay_across_devices(self.graph)
        return self._across_devices(inputs)


class Failure(NamedTuple):
    """The first guard that does not hold: how many come before it, and what it reads."""

    position: int
    path: str


@dataclass(eq=False, slots=True)
class Trace:
    """While its guards hold, a call replays `program`, or with none runs the plain function."""

    guards: Guards
    program: TracedProgram | None = None
    cause: str | None = None  # why there is no program. None if one would just be no faster
    unsettled_by: str | None = None  # the path of a guard that the traced call itself broke

    def first_failure(self, call: Call) -> Failure | None:
        guards = self.guards.guards
        position = self.guards.count_holding(call)
        return Failure(position, guards[position].path) if position < len(guards) else None
