"""When a replay raises, going back and running the function itself.

Only the function knows its `except` and `finally` blocks, and what it stores before the error.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.context import changed
from ..core.dispatch import Op, Runner, peek
from ..core.live import SET_ATTRIBUTE
from ..core.placement import rebind
from ..core.tensor import Variable, wrap
from ..core.typing import Attributes, Inputs
from ..graph.graph import ASSIGN, READ, Graph, Node
from ..kernels.arrays.array import Array
from ..ops.host import EXPECT
from .outputs import Unrepeatable
from .places import Call
from .plans import HostResults
from .tracer import Tracer


class _ReusingHostResults(Runner):
    """Gives the results of random draws and callbacks again, so that none of them runs twice."""

    def __init__(self, results: HostResults) -> None:
        super().__init__()
        repeated = SET_ATTRIBUTE, EXPECT
        self._results = deque(x for x in results if x[0].can_fail and x[0] not in repeated)

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Any:
        if not self._results or self._results[0][0] is not op:
            return super().run(op, inputs, attrs)
        made = self._results.popleft()[1]
        if isinstance(made, Exception):
            raise made
        return tuple(map(wrap, made)) if isinstance(made, tuple) else wrap(made)


class _Setting(NamedTuple):
    """A mode or an option that the function reads and then sets, with the value that it read."""

    owner: Any  # a weak reference
    name: str
    value: Any


def _can_raise(node: Node) -> bool:
    return node.op.can_fail and bool(node.inputs)


@dataclass(frozen=True)
class Recovery:
    """What a replay changes before the last op that can raise."""

    variables: list[Variable]
    settings: list[_Setting]

    @classmethod
    def of(
        cls, graph: Graph, tracer: Tracer, handles_errors: bool, stores: bool
    ) -> Recovery | None:
        """None if an error from a replay already leaves all as the plain function would."""
        last = max((at for at, node in enumerate(graph.nodes) if _can_raise(node)), default=-1)
        expects = any(node.op is EXPECT for node in graph.nodes)
        if expects and graph.devices:
            raise Unrepeatable("it has a registered op in a loop or a branch, and uses a device")
        if last < 0 or (graph.devices and not handles_errors):
            return None
        if graph.devices:
            raise Unrepeatable("it handles errors, which a replay on a device could not follow")
        changing = [node for node in graph.nodes[:last] if node.variables and node.op is not READ]
        # Undoing an in-place update needs a copy on every call. A callback alone is not worth it.
        has_callback = any(_can_raise(x) and x.op.on_host and x.op.arity < 0 for x in graph.nodes)
        is_free = all(node.op is ASSIGN for node in changing)
        if not (handles_errors or stores or expects or (has_callback and is_free)):
            return None
        settings = [
            _Setting(owner, name, value)
            for (owner_id, name), (owner, value) in tracer.live.items()
            if (owner_id, name) in tracer.events
        ]
        return cls(list({v.id: v for node in changing for v in node.variables}.values()), settings)

    def save(self) -> list[Array]:
        """Holding a Variable's array makes the replay write to a copy."""
        return [peek(variable) for variable in self.variables]

    def restore_settings(self) -> None:
        for reference, name, value in self.settings:
            if (owner := reference()) is not None:
                setattr(owner, name, value)

    def run_again(self, call: Call, saved: list[Array], host_results: HostResults) -> Any:
        self.restore_settings()
        for variable, array in zip(self.variables, saved, strict=True):
            rebind(variable, array)
        with changed(runner=_ReusingHostResults(host_results)):
            return call.function(*call.args, **call.kwargs)
