"""One trace of a function: making it, and running it again."""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..autodiff import Tensor, Variable, guard_attribute
from ..autodiff._coerce import as_tensor
from ..autodiff._context import changed, context
from ..autodiff._structure import flatten, unflatten
from ..autodiff.ops._basic import IDENTITY
from ..kernels._buffers import empty_cache
from ._replay import Plan
from ._tracer import Tracer, hold
from .bodies import replay_across_devices
from .lowering import lower
from .passes import drop_dead_work, simplify
from .profiling import Profiler

_Made = TypeVar("_Made")
_MAX_PLANS = 4  # for different layouts of the same shapes
_LARGE_ARENA = 1 << 18
_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum, Variable)


def _without_collecting(work: Callable[[], _Made]) -> _Made:
    """Planning makes many objects that stay, and each collection would walk them all again.

    Ctrl-C could cut a context manager's exit short, and leave the collector off.
    """
    enabled = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if enabled:
            gc.enable()


def is_observed() -> bool:
    """Whether something must see each op, which a replay hides. A profiler can follow a replay."""
    state = context()
    if state.recorders or state.runner is None:
        return bool(state.recorders)
    return type(state.runner) is not Profiler or state.runner.inner is not None


class Trace:
    """`first_result` is what the function returned while it was traced."""

    def __init__(
        self, name: str, call: Callable[[list[Tensor]], Any], arguments: list[Tensor]
    ) -> None:
        # New ids, to tell an argument from the same tensor passed twice, or captured.
        tracer, distinct = Tracer(), [IDENTITY(tensor) for tensor in arguments]
        for tensor in distinct:
            tracer.add_argument(tensor)
        with changed(runner=tracer):
            leaves, self._structure = flatten(name, call(distinct))
            self._places = [
                place
                for place, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and not isinstance(leaf, Variable)
            ]
            for place in self._places:
                leaves[place] = as_tensor(name, leaves[place])
                tracer.graph.results.append(tracer.value_of(leaves[place]))
        for leaf in leaves:
            if not isinstance(leaf, (*_PLAIN, Tensor, np.ndarray)):
                raise TypeError(
                    f"function: {name} returned a {type(leaf).__name__}. Return tensors and plain "
                    "values, in lists, tuples or dicts"
                )
        self.first_result = unflatten(self._structure, leaves)
        self._leaves = _own_arrays(leaves)
        for place in self._places:
            self._leaves[place] = None
        self._has_arrays = any(isinstance(leaf, np.ndarray) for leaf in leaves)
        self.guards, self.events, self.last_used = tuple(tracer.guards.values()), tracer.events, 0
        self.graph = _without_collecting(lambda: drop_dead_work(tracer.graph))
        variables = {variable for node in self.graph.nodes for variable in node.variables}
        self._specs = tuple(
            (v, key, getattr(v, key)) for v in variables for key in ("shape", "dtype", "device")
        )
        self.plans: list[Plan] = []
        self._across_devices: Callable[[list[Tensor]], list[Tensor]] | None = None

    def plan(self, arguments: list[Tensor]) -> Plan:
        plan = _without_collecting(lambda: Plan(lower(simplify(self.graph), arguments)))
        self.plans = [plan, *self.plans[: _MAX_PLANS - 1]]
        if plan.arena_bytes > _LARGE_ARENA:
            empty_cache()  # the plain call's buffers, which the arena replaces
        return plan

    def run(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """The results' tensors, or None if a Variable has changed its shape, dtype or device."""
        if is_observed() or (self.graph.devices and context().runner is not None):
            for owner, name, _ in self.guards:
                guard_attribute(owner, name)
            return self.graph.interpret(arguments) if hold(self._specs) else None
        if self.graph.devices:
            if not hold(self._specs):
                return None
            self._across_devices = self._across_devices or replay_across_devices(self.graph)
            return self._across_devices(arguments)
        report = getattr(context().runner, "report", None)
        for plan in self.plans:
            if (results := plan.run(arguments, report)) is not None:
                return results
        return self.plan(arguments).run(arguments, report) if hold(self._specs) else None

    def structured(self, results: list[Tensor]) -> Any:
        if self._structure is None and results:
            return results[0]
        leaves = _own_arrays(self._leaves) if self._has_arrays else self._leaves.copy()
        for place, tensor in zip(self._places, results, strict=True):
            leaves[place] = tensor
        return unflatten(self._structure, leaves)


def _own_arrays(leaves: list[Any]) -> list[Any]:
    return [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
