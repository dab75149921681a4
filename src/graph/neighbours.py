"""Bringing elementwise ops next to each other, so that a plan runs them as one chain.

`silu(gate(x)) * up(x)` has a product between its two elementwise ops, and its gradient has two.
"""

import math
from collections import Counter
from dataclasses import replace

from ..kernels.launchers.elementwise import Formula
from ..ops.basic import MULTIPLY
from ..ops.linalg.matrix_products import PRODUCT
from ..ops.nn.activations import SILU, SILU_GRAD
from .graph import READ, Graph, Node
from .rewriting import Rewriter, rule

FEWEST_ELEMENTS = 1 << 14  # a smaller value is still in cache when its turn comes


@rule(SILU)
def recompute_gate(graph: Rewriter, silu: Node) -> None:
    """SwiGLU's gradient reads silu's input anyway, so it need not also have its result stored."""
    x, value = silu.operands.x, silu.output
    readers = graph.consumers(value)
    if (
        [reader.op for reader in readers] == [MULTIPLY, MULTIPLY]
        and graph.consumers(x)[-1].op is SILU_GRAD
        and not (graph.is_returned(value) or value in graph.devices)
        and math.prod(graph.shape(value)) >= FEWEST_ELEMENTS
    ):
        _, later = readers
        graph.cursor = graph.position(later.output)
        again = graph.emit(SILU, x)
        inputs = tuple([again if each == value else each for each in later.inputs])
        graph.replace(later, later._replace(inputs=inputs))


class _Schedule:
    """The nodes in *runs*. Each is one node, or large elementwise nodes that follow each other."""

    def __init__(self, graph: Graph) -> None:
        self._specs, self.runs = graph.specs, list[list[Node]]([[]])
        self._uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.inputs)])
        self._run_of: dict[int | None, int] = {}
        self._elementwise: dict[int | None, Node] = {}  # by their outputs
        self._unread: dict[int | None, Node] = {}  # products that nothing has read yet, likewise
        self._updated = 0  # the last run that works in place. A read after it would force a copy

    def _size(self, value: int) -> int:
        return math.prod(self._specs[value].shape)

    def _put(self, node: Node, place: int) -> None:
        if place == len(self.runs):
            self.runs.append([])
        self.runs[place].append(node)
        self._run_of.update(dict.fromkeys(node.outputs, place))

    def _put_off(self, node: Node, place: int) -> None:
        if self._updated < (old := self._run_of[node.output]) < place:
            self.runs[old].remove(node)
            self._put(node, place)

    def _last_run(self, products: list[Node]) -> int:
        """The run at the end. A new one has the latest of the products that feed it just ahead."""
        if self.runs[-1] and not self._elementwise.keys().isdisjoint(self.runs[-1][-1].outputs):
            return len(self.runs) - 1
        if products:
            product = max(products, key=lambda each: self._run_of[each.output])
            held = sum(self._size(x) for x in product.inputs if x is not None)
            if held <= self._size(product.output):
                self._put_off(product, len(self.runs))
        return len(self.runs)

    def add(self, node: Node) -> None:
        products = [self._unread.pop(x) for x in node.inputs if x in self._unread]
        if type(node.op.cpu) is not Formula or self._size(node.output) < FEWEST_ELEMENTS:
            if node.op is PRODUCT:
                self._unread[node.output] = node
            elif node.op.overwrites or (node.variables and node.op is not READ):
                self._updated = len(self.runs)
            self._put(node, len(self.runs))
            return
        private = [
            producer
            for x in node.inputs
            if (producer := self._elementwise.get(x)) and self._uses[x] == 1
            if self._specs[producer.output].shape == self._specs[node.output].shape
        ]
        place = max([self._run_of.get(x, 0) for x in node.inputs], default=0)
        if all(self._run_of[each.output] != place for each in private):
            place = self._last_run(products)
        for each in private:
            if len(each.inputs) == 1:
                self._put_off(each, place)
        self._put(node, place)
        self._elementwise[node.output] = node


def bring_together(graph: Graph) -> Graph:
    """Move an elementwise op next to the only one that reads it, and a product just before them.

    Each move saves as much memory as it holds for longer.
    """
    if graph.devices or all(math.prod(shape) < FEWEST_ELEMENTS for shape, _ in graph.specs):
        return graph
    schedule = _Schedule(graph)
    for node in graph.nodes:
        schedule.add(node)
    return replace(graph, nodes=[node for run in schedule.runs for node in run])
