"""From a graph to kernel launches, by running each op's CPU code on arrays that have no memory.

Layouts are chosen here, once. An op's input is offered for overwriting if this is its last use.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.dispatch import Op, peek
from ..core.tensor import Tensor, Variable
from ..core.typing import Attributes, DType
from ..kernels.arrays.array import Array, empty
from ..kernels.arrays.buffers import Storage
from ..kernels.arrays.launch import Launch
from ..kernels.arrays.planning import Planning, planned_like
from ..kernels.launchers.elementwise import Formula, copy
from .graph import ASSIGN, READ, Graph, Node
from .liveness import last_uses
from .operands import with_result_dtypes


class HostCall(NamedTuple):
    """An op that reads values, and so is called back in its place."""

    op: Op
    inputs: list[Any]
    attrs: Attributes
    outputs: list[Array]

    @property
    def op_name(self) -> str:
        return self.op.label


class Commit(NamedTuple):
    """A Variable takes a new array, once the steps before this one have run."""

    variable: Variable
    array: Array


class Weight(NamedTuple):
    """A product's b that the plan never changes, so that its packed copy can be kept."""

    variable: Variable | None  # None for a constant
    matrix: Array
    microkernel: int
    kept: Array  # stands for the copy, which a replay may not have


@dataclass
class Lowered:
    steps: list[Any]  # launches, host calls and commits
    arguments: list[Array]
    # For a launch, storages that it is certain not to write.
    only_read: dict[Any, set[Storage]] = field(default_factory=dict)
    variables: dict[Variable, Array] = field(
        default_factory=dict
    )  # the array that each starts with
    written: set[Variable] = field(default_factory=set)  # those updated in their first array
    results: list[Array] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)


# Lists the launches of an op on some arrays, and gives its results. It is called as `_plan_on_cpu`.
PlanOp = Callable[..., Any]


def fills_storage(array: Array) -> bool:
    return array.dense and array.size * array.dtype.itemsize == array.storage.nbytes


def _plan_on_cpu(op: Op, arrays: Sequence[Any], attrs: Attributes, **dtypes: DType) -> Any:
    return op.cpu(*arrays, *attrs, **dtypes)


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        arguments: list[Tensor],
        steps: list[Any],
        plan_op: PlanOp,
        donated: Collection[int],
    ) -> None:
        self._graph, self._last, self._plan_op = (
            graph,
            last_uses(graph.nodes, graph.results),
            plan_op,
        )
        self.lowered = Lowered(steps, [planned_like(peek(tensor)) for tensor in arguments])
        self._arrays: dict[int | None, Any] = {None: None}
        self._current: dict[Variable, Array] = {}
        self._holders = Counter[Storage]()  # a reference count, as it would be at run time
        for value, array in zip(graph.arguments, self.lowered.arguments, strict=True):
            self._hold(value, array)
            self._holders[array.storage] += value not in donated
        for value, tensor in graph.constants.items():
            self._hold(value, peek(tensor))

    def _hold(self, value: int, array: Array) -> None:
        self._arrays[value] = array
        self._holders[array.storage] += 1

    def _array_of(self, variable: Variable) -> Array:
        if variable not in self._current:
            array = planned_like(peek(variable))
            self._current[variable] = self.lowered.variables[variable] = array
            self._holders[array.storage] += 1
        return self._current[variable]

    def _commit(self, variable: Variable, array: Array) -> None:
        old = self._array_of(variable)
        # A Variable's first array belongs to the caller. It keeps its holder, so that no op
        # mistakes it for free memory and overwrites it.
        self._holders[old.storage] -= old.storage is not self.lowered.variables[variable].storage
        self._holders[array.storage] += 1
        self._current[variable] = array
        self.lowered.steps.append(Commit(variable, array))

    def _is_alone(self, array: Array) -> bool:
        """Whether nothing else can see the array's memory, so that it may be overwritten."""
        return self._holders[array.storage] == 1 and array.storage.planned and fills_storage(array)

    def _update(self, node: Node, inputs: list[Any]) -> Any:
        for variable in node.variables:
            if not self._is_alone(array := self._array_of(variable)):
                self._commit(variable, copy(array))
            elif array is self.lowered.variables[variable]:
                self.lowered.written.add(variable)
        targets = tuple(map(self._array_of, node.variables))
        if node.outputs:  # an ordinary op, which also updates them
            return self._plan_op(node.op, inputs, node.attr_values, updated=targets)
        self._plan_op(node.op, (targets, tuple(inputs)), node.attr_values)
        return []

    def _call(self, place: int, node: Node, inputs: list[Any]) -> Any:
        op, values = node.op, node.inputs
        overwrites_any = type(op.cpu) is Formula or (op.overwrites and op.arity < 0)
        offered = len(inputs) if overwrites_any else int(op.overwrites)
        donors = [
            array
            for value, array in zip(values[:offered], inputs, strict=False)
            if value is not None
            and self._last[value] == place
            and values.count(value) == 1
            and self._is_alone(array)
        ]
        only_read = {array.storage for array in inputs if array is not None}
        first_step = len(self.lowered.steps)
        for array in donors:
            array.donated = True
            only_read.discard(array.storage)
        narrow = self._graph.in_bfloat16
        if narrow and not narrow.isdisjoint(values + node.outputs):
            attrs, dtypes = with_result_dtypes(self._graph, node)
            made = self._plan_op(op, inputs, attrs, **dtypes)
        else:
            made = self._plan_op(op, inputs, node.attr_values)
        for array in donors:
            array.donated = False
        launches = [step for step in self.lowered.steps[first_step:] if type(step) is Launch]
        self.lowered.only_read.update(dict.fromkeys(launches, only_read))
        return made if type(made) is tuple else (made,)

    def add(self, place: int, node: Node) -> None:
        op, values, attrs, outputs, variables = node
        inputs, made = [self._arrays[value] for value in values], list[Array]()
        if op is READ:
            made = [self._array_of(variables[0])]
        elif op is ASSIGN:
            self._commit(variables[0], inputs[0])
        elif variables:
            made = self._update(node, inputs)
        elif op.on_host and self._plan_op is _plan_on_cpu:
            made = [empty(*self._graph.specs[value]) for value in outputs]
            self.lowered.steps.append(HostCall(op, inputs, attrs, made))
        else:
            made = self._call(place, node, inputs)
        for value, array in zip(outputs, made, strict=True):
            if self._last[value] > place:
                self._hold(value, array)
        for taken in values:
            if taken is not None and self._last[taken] == place and taken in self._arrays:
                self._holders[self._arrays.pop(taken).storage] -= 1

    def finish(self) -> Lowered:
        self.lowered.results = [self._arrays[value] for value in self._graph.results]
        return self.lowered


def lower(
    graph: Graph,
    arguments: list[Tensor],
    plan_op: PlanOp = _plan_on_cpu,
    donated: Collection[int] = (),
) -> Lowered:
    """For arguments and Variables that lie in memory as they do now.

    A device's own `plan_op` is also given the ops that the CPU would call back. The
    `donated` arguments may be overwritten.
    """
    with Planning() as steps:
        lowering = _Lowering(graph, arguments, steps, plan_op, donated)
        for place, node in enumerate(graph.nodes):
            lowering.add(place, node)
    return lowering.finish()
