"""The one driver of graph rewrites.

A *rule* is a function that is called for each node of the ops that it names:

    @rule(RELU)
    def relu_into_product(graph: Rewriter, node: Node) -> Node | None:
        product = graph.private_producer(node.operands.x, PRODUCT)
        return product and product.changed(node.outputs, relu=True)

It returns a node to put in that one's place, or a value to use in place of its output, or None to
leave it. Nodes that a rewrite leaves unused are removed at once, so use counts are always exact.
A *pass* is a list of rules, which goes through the graph once, in order.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..core.dispatch import Op
from ..core.operation import Operation
from ..core.typing import Sizes, TensorSpec
from ..kernels.arrays.planning import planned
from ..ops.basic import RESHAPE
from .graph import Graph, Node
from .uses import Position, UseIndex

Replacement = Node | int | None
_Graph = TypeVar("_Graph", bound=Graph)


class RewriteRule(NamedTuple):
    ops: tuple[Op, ...]  # empty for every op
    apply: Callable[[Rewriter, Node], Replacement]


def rule(*ops: Op) -> Callable[[Callable[[Rewriter, Node], Replacement]], RewriteRule]:
    """Make a function a rule for the nodes of these ops, or for every node."""
    return lambda function: RewriteRule(ops, function)


class Rewriter(UseIndex):
    """A graph that is being rewritten. New nodes go just before `cursor`, the current node."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.constants, self.devices = dict(graph.constants), dict(graph.devices)
        self.late_arguments, self.under_autocast = graph.late_arguments, set(graph.under_autocast)
        self.target = graph.target
        self.cursor: Position = ()
        self._pending: list[Position] = []  # a heap of the nodes that this pass has yet to visit
        self._emitted = defaultdict[object, list[Node]](list)  # by their op and inputs
        self._counter = itertools.count()

    def emit_node(self, op: Op, /, *inputs: int | None, **named: Any) -> Node:
        """Add a pure op, given as to `Node.of`. Planning it finds the shapes of its results.

        If the same was emitted earlier in the graph, that node is shared and nothing is added.
        """
        node = Node.of(op, (), *inputs, **named)
        twins = self._emitted[op, node.inputs]
        for twin in twins:
            is_earlier = self.producer(twin.output) is twin and self.is_ready(twin.output)
            if is_earlier and twin.attr_values == node.attr_values:
                return twin
        arrays = [x if x is None else planned(*self.specs[x]) for x in node.inputs]
        first = len(self.specs)
        self.specs += itertools.starmap(TensorSpec, Operation(op, arrays, node.attr_values).results)
        node = node._replace(outputs=tuple(range(first, len(self.specs))))
        for device in {self.devices[x] for x in node.inputs if x in self.devices}:
            self.devices.update(dict.fromkeys(node.outputs, device))
        current = self._nodes.get(self.cursor)
        if current and not self.under_autocast.isdisjoint(current.outputs):
            self.under_autocast.update(node.outputs)
        self._insert(self._before_cursor(), node)
        twins.append(node)
        return node

    def emit(self, op: Op, /, *inputs: int | None, **named: Any) -> int:
        """`emit_node` for an op with one output, which it returns."""
        return self.emit_node(op, *inputs, **named).output

    def reshape(self, value: int, shape: Sizes) -> int:
        return value if self.shape(value) == shape else self.emit(RESHAPE, value, shape=shape)

    def is_ready(self, value: int | None) -> bool:
        """Whether the value is computed before the cursor."""
        return self.position(value) < self.cursor

    def hoist(self, node: Node) -> None:
        """Move a later node to just before the cursor."""
        self._insert(self._before_cursor(), self._remove(self.position(node.output)))

    def replace(self, node: Node, replacement: Node | int) -> None:
        """Replace any node that has an output, as a rule's return value does the current one."""
        self._replace(self.position(node.output), replacement)

    def remove(self, node: Node) -> None:
        """Remove a node whose outputs have become constants."""
        self._sweep(self._remove(self.position(node.output)).inputs)

    def revisit(self, value: int) -> None:
        """Have this pass also visit the value's producer, which may be new."""
        heapq.heappush(self._pending, self.position(value))

    def _before_cursor(self) -> Position:
        return (*self.cursor[:-1], next(self._counter), math.inf)

    def _replace(self, position: Position, new: Node | int) -> None:
        old = self._remove(position)
        if isinstance(new, Node):
            self._insert(position, new)
            self._sweep(old.inputs + new.outputs)
            return
        for at in self._consumers.pop(old.output, ()):
            consumer = self._nodes[at]
            inputs = tuple([new if x == old.output else x for x in consumer.inputs])
            self._insert(at, consumer._replace(inputs=inputs))
        if old.output in self._returned:
            self.results = [new if x == old.output else x for x in self.results]
            self._returned = set(self.results)
        self._sweep((*old.inputs, new))

    def _sweep(self, values: Iterable[int | None]) -> None:
        """Remove the producers of these values if they are now dead, and in turn theirs."""
        stack = list(values)
        while stack:
            node = None if self.is_used(value := stack.pop()) else self.producer(value)
            if node and not (any(map(self.is_used, node.outputs)) or node.has_effect):
                stack += self._remove(self.position(value)).inputs

    def run(self, rules: Sequence[RewriteRule]) -> None:
        """One pass. The first rule that gives a replacement for a node wins."""
        ops, takes_all = {op for x in rules for op in x.ops}, not all(x.ops for x in rules)
        self._pending = sorted([at for at, x in self._nodes.items() if takes_all or x.op in ops])
        while self._pending:
            position = heapq.heappop(self._pending)
            for matched, apply in rules:
                node, self.cursor = self._nodes.get(position), position
                if node is None or (matched and node.op not in matched):
                    continue
                if (replacement := apply(self, node)) is not None:
                    self._replace(position, replacement)
                    break

    def nodes(self) -> list[Node]:
        return [self._nodes[position] for position in sorted(self._nodes)]


def rewrite(graph: _Graph, *passes: Sequence[RewriteRule]) -> _Graph:
    """A new graph without dead code, after each of the passes in turn."""
    rewriter = Rewriter(graph.pruned())
    for rules in passes:
        rewriter.run(rules)
    return dataclasses.replace(
        graph,
        nodes=rewriter.nodes(),
        specs=rewriter.specs,
        constants={value: x for value, x in rewriter.constants.items() if rewriter.is_used(value)},
        results=rewriter.results,
        devices=rewriter.devices,
        under_autocast=rewriter.under_autocast,
    )
