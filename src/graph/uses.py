"""The index of a graph: which node produces each value, and which nodes consume it."""

import math
from collections import defaultdict

from ..core.dispatch import Op
from ..core.typing import Sizes
from ..kernels.arrays.array import is_bfloat16
from ..ops.basic import RESHAPE
from .graph import Graph, Node

# Nodes run in the order of their positions. Each position ends in infinity, which leaves room for
# any number of new ones just before it: (3, 0, inf) < (3, 1, inf) < (3, inf).
Position = tuple[float, ...]


class UseIndex:
    """It stays exact while nodes are inserted and removed, and never changes the given graph."""

    def __init__(self, graph: Graph) -> None:
        self.specs, self.results = list(graph.specs), list(graph.results)
        self._returned = set[int | None](graph.results)
        self._nodes: dict[Position, Node] = {}
        self._producers: dict[int | None, Position] = {}
        self._consumers = defaultdict[int | None, set[Position]](set)
        for number, node in enumerate(graph.nodes):
            self._insert((number, math.inf), node)

    def shape(self, value: int | None) -> Sizes:
        assert value is not None
        return self.specs[value].shape

    def touches_bfloat16(self, node: Node) -> bool:
        """Whether an input or an output has that dtype, which the op in its place may not take."""
        values = node.inputs + node.outputs
        return any(is_bfloat16(self.specs[x].dtype) for x in values if x is not None)

    def position(self, value: int | None) -> Position:
        """That of the value's producer. Arguments and constants come before every node."""
        return self._producers.get(value, ())

    def producer(self, value: int | None, *ops: Op) -> Node | None:
        """The node that computes the value. If `ops` are given, it must be one of them."""
        node = self._nodes.get(self.position(value))
        return node if node and (not ops or node.op in ops) else None

    def private_producer(self, value: int | None, *ops: Op) -> Node | None:
        """The same, but only if the value has one use, so that fusing the two repeats no work."""
        node = self.producer(value, *ops)
        return node if node and self.has_one_use(value) else None

    def consumers(self, value: int | None) -> list[Node]:
        """The nodes that take the value, in order."""
        return [self._nodes[position] for position in sorted(self._consumers[value])]

    def consumer_count(self, value: int | None) -> int:
        return len(self._consumers[value])

    def is_returned(self, value: int | None) -> bool:
        return value in self._returned

    def is_used(self, value: int | None) -> bool:
        return bool(self._consumers[value]) or value in self._returned

    def has_one_use(self, value: int | None) -> bool:
        """Whether one node takes it, once, and it is not a result of the graph."""
        if len(positions := self._consumers[value]) != 1 or value in self._returned:
            return False
        (position,) = positions
        return self._nodes[position].inputs.count(value) == 1

    def keeps_rows(self, node: Node) -> bool:
        """Whether the node is a reshape that leaves the last axis alone."""
        return node.op is RESHAPE and (
            self.shape(node.inputs[0])[-1:] == self.shape(node.output)[-1:]
        )

    def reshape_chain(self, value: int) -> list[int]:
        """The value, and in turn each one that it was reshaped from with its rows kept."""
        chain = [value]
        while (producer := self.producer(chain[-1])) and self.keeps_rows(producer):
            chain.append(producer.operands.x)
        return chain

    def _insert(self, position: Position, node: Node) -> None:
        self._nodes[position] = node
        for value in node.inputs:
            self._consumers[value].add(position)
        for value in node.outputs:
            self._producers[value] = position

    def _remove(self, position: Position) -> Node:
        node = self._nodes.pop(position)
        for value in node.inputs:
            self._consumers[value].discard(position)
        for value in node.outputs:
            if self._producers.get(value) == position:  # or another node has taken it over
                del self._producers[value]
        return node
