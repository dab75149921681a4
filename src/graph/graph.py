"""A traced function: its ops in order, on numbered values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ..core.device import CPU, Device
from ..core.dispatch import Op, same_array
from ..core.tensor import Tensor, Variable
from ..core.typing import Attributes, TensorSpec
from .liveness import live_nodes

# These two ops exist only in graphs. Their node names the Variable that is read or assigned.
READ, ASSIGN = Op("read", same_array, ""), Op("assign", same_array)


class Node(NamedTuple):
    """One op, on numbered values. It updates any `variables` in place, unless READ or ASSIGN.

    An attribute may be a Graph, such as the body of a loop, which is planned on its own.
    """

    op: Op
    inputs: tuple[int | None, ...]
    attr_values: Attributes
    outputs: tuple[int, ...]
    variables: tuple[Variable, ...] = ()

    @classmethod
    def of(cls, op: Op, outputs: tuple[int, ...], /, *inputs: int | None, **named: Any) -> Node:
        """Inputs go in order or by name, and attributes by name. An input left out is absent."""
        if op.arity >= 0:
            inputs += tuple([named.pop(name, None) for name in op.inputs[len(inputs) :]])
        return cls(op, inputs, op.attribute_values((), named), outputs)

    @property
    def attrs(self) -> Any:
        """The attributes, as a named tuple."""
        return self.op.named("attributes", self.attr_values)

    @property
    def operands(self) -> Any:
        """The inputs, as a named tuple."""
        return self.op.named("inputs", self.inputs)

    @property
    def output(self) -> int:
        """The first output, which for most ops is the only one."""
        return self.outputs[0]

    def changed(self, outputs: tuple[int, ...] | None = None, /, **named: Any) -> Node:
        """The same op with other outputs, or with some other inputs or attributes."""
        given = self.operands._asdict() | self.attrs._asdict() | named
        return Node.of(self.op, outputs or self.outputs, **given)

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attr_values if isinstance(value, Graph)]

    @property
    def has_effect(self) -> bool:
        if self.op.can_fail or (self.variables and self.op is not READ):
            return True
        return any(node.has_effect for graph in self.subgraphs for node in graph.nodes)


@dataclass(repr=False, eq=False)
class Graph:
    """The ops of a traced function, and the shape and dtype of each value."""

    nodes: list[Node] = field(default_factory=list)
    specs: list[TensorSpec] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    # Arguments that are known only after the forward pass has run: the upstream gradients.
    late_arguments: list[int] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)
    devices: dict[int, Device] = field(default_factory=dict)  # of the values not on the CPU
    under_autocast: set[int] = field(default_factory=set)  # the values that were made there
    target: Device = CPU  # whose kernels the passes are to choose among
    # The float32 values that a plan stores in bfloat16, under autocast.
    in_bfloat16: frozenset[int] = frozenset()

    def pruned(self) -> Self:
        """Without dead code: only what leads to a result, changes a Variable or can raise."""
        nodes = live_nodes(self.nodes, self.results)
        used = {*self.results, *[value for node in nodes for value in node.inputs]}
        constants = {value: tensor for value, tensor in self.constants.items() if value in used}
        return replace(self, nodes=nodes, constants=constants)

    def dependents(self, sources: Iterable[int]) -> set[int | None]:
        """The sources, and every value that is computed from one of them."""
        reached: set[int | None] = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached
