"""The pass that joins a linear layer, its cross-entropy and their gradients into one op.

It applies where the logits are large, and where nothing else reads them or their gradient. It
leaves dead work behind.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from ..core.typing import Sizes, TensorSpec
from ..ops.basic import ADD, RESHAPE, SUM_TO
from ..ops.linalg.matrix_products import BROADCAST_MUL, LINEAR, PRODUCT
from ..ops.nn.linear_loss import FEWEST_CLASSES, LINEAR_LOSS
from ..ops.nn.losses import CROSS_ENTROPY
from .graph import Graph, Node

# At this size the one op was measured to be a few percent faster, and at 12 MB it was level.
LARGE_LOGITS_BYTES = 16 << 20
_GRADIENTS = "x", "weight", "bias"


class _Links:
    """Which node makes each value, and which nodes take it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses = graph, graph.use_counts()
        self.makers: dict[int | None, Node] = {y: n for n in graph.nodes for y in n.outputs}
        self.takers = defaultdict[int | None, list[Node]](list)
        for node in graph.nodes:
            for value in node.inputs:
                self.takers[value].append(node)

    def shape(self, value: int) -> Sizes:
        return self.graph.specs[value].shape

    def keeps_rows(self, node: Node) -> bool:
        """Whether the node is a reshape that leaves the last axis alone."""
        return node.op is RESHAPE and (
            self.shape(node.operands.x)[-1:] == self.shape(node.output)[-1:]
        )

    def reshapes_behind(self, value: int) -> list[int]:
        """The value, and in turn each one that it has the rows of."""
        chain = [value]
        while (maker := self.makers.get(chain[-1])) and self.keeps_rows(maker):
            chain.append(maker.operands.x)
        return chain


def _gradient_made_by(links: _Links, node: Node, slopes: int, linear: Node) -> str | None:
    """Which of the layer's gradients a node makes from `slopes`, the gradient of its logits."""
    if node.op is SUM_TO:
        return "bias" if links.shape(node.output) == links.shape(slopes)[-1:] else None
    if node.op is not PRODUCT:
        return None
    attrs, operands = node.attrs, node.operands
    if attrs.transpose_b or attrs.relu or operands.mask is not None:
        return None
    if operands.a != slopes or node.inputs.count(slopes) > 1:
        return None
    if not attrs.transpose_a:
        return "x" if operands.b == linear.operands.weight else None
    origins = {links.reshapes_behind(value)[-1] for value in (operands.b, linear.operands.x)}
    return "weight" if len(origins) == 1 and len(links.shape(node.output)) == 2 else None


def _gradient_nodes(links: _Links, slopes: int, linear: Node) -> dict[int, str] | None:
    """The gradient that each use of `slopes` makes, by its value. None if it has another use."""
    if slopes in links.graph.results:
        return None
    found: dict[int, str] = {}
    for node in links.takers[slopes]:
        if links.keeps_rows(node):
            further = _gradient_nodes(links, node.output, linear)
            if further is None:
                return None
            found |= further
        elif which := _gradient_made_by(links, node, slopes, linear):
            found[node.output] = which
        else:
            return None
    return found


def _needed_early(later: list[Node], value: int | None, not_yet: list[int]) -> list[Node] | None:
    """Those of the later nodes that lead to a value. None if that needs any of `not_yet`."""
    needed, early = {value}, []
    for node in reversed(later):
        if not needed.isdisjoint(node.outputs):
            if node.variables or node.op.on_host or node.has_effect:
                return None
            needed.update(node.inputs)
            early.append(node)
    return early[::-1] if needed.isdisjoint(not_yet) else None


def _fused(graph: Graph, loss: Node) -> Graph | None:
    links, (losses, backprop) = _Links(graph), loss.outputs
    logits = links.reshapes_behind(loss.operands.logits)
    linear = links.makers.get(logits[-1])
    if not linear or linear.op is not LINEAR or any(links.uses[value] > 1 for value in logits):
        return None
    if graph.touches_bfloat16(linear):
        return None
    scales, gradients = None, {}
    if links.uses[backprop]:
        scaling = next(iter(links.takers[backprop]), None)
        if links.uses[backprop] > 1 or not scaling or scaling.op is not BROADCAST_MUL:
            return None
        scales, found = scaling.operands.a, _gradient_nodes(links, scaling.output, linear)
        if found is None or links.shape(scales) != (*links.shape(losses), 1):
            return None
        gradients = found
    place = graph.nodes.index(loss)
    later = graph.nodes[place + 1 :]
    early = _needed_early(later, scales, [*loss.outputs, *graph.late_arguments])
    if early is None:
        return None

    specs, nodes = list(graph.specs), graph.nodes[:place] + early

    def new_value(shape: Sizes, like: int = losses) -> int:
        specs.append(TensorSpec(shape, specs[like].dtype))
        return len(specs) - 1

    def reshaped(value: int, shape: Sizes, output: int | None = None) -> int:
        output = new_value(shape, value) if output is None else output
        nodes.append(Node(RESHAPE, (value,), (shape,), (output,)))
        return output

    rows, (classes, features) = math.prod(links.shape(losses)), links.shape(linear.operands.weight)
    shapes = {"x": (rows, features), "weight": (classes, features), "bias": (classes,)}
    made = {name: new_value(shapes[name]) for name in _GRADIENTS if name in gradients.values()}
    fused = Node.of(
        LINEAR_LOSS,
        (new_value((rows,)), *made.values()),
        x=reshaped(linear.operands.x, shapes["x"]),
        weight=linear.operands.weight,
        bias=linear.operands.bias,
        labels=reshaped(loss.operands.labels, (rows,)),
        scales=None if scales is None else reshaped(scales, (rows,)),
        wanted=tuple(name in made for name in _GRADIENTS),
        autocast=linear.attrs.autocast,
        name=CROSS_ENTROPY.label,
        **loss.attrs._asdict(),
    )
    nodes.append(fused)
    reshaped(fused.output, links.shape(losses), losses)
    moved = {node.output for node in early}
    for node in later:
        if moved.intersection(node.outputs):
            continue
        if gradients.keys().isdisjoint(node.outputs):
            nodes.append(node)
        elif node.op is PRODUCT and node.operands.addend is not None:
            term = reshaped(made[gradients[node.output]], links.shape(node.output))
            nodes.append(Node(ADD, (node.operands.addend, term), (), node.outputs))
        else:
            reshaped(made[gradients[node.output]], links.shape(node.output), node.output)
    return replace(graph, nodes=nodes, specs=specs)


def _is_large(logits: TensorSpec) -> bool:
    size = math.prod(logits.shape) * logits.dtype.itemsize
    return logits.shape[-1] >= FEWEST_CLASSES and size >= LARGE_LOGITS_BYTES


def fuse_linear_losses(graph: Graph) -> Graph:
    """Only on the CPU, since other devices would take the op apart again."""
    for node in [] if graph.devices else graph.nodes:
        if node.op is CROSS_ENTROPY and _is_large(graph.specs[node.operands.logits]):
            graph = _fused(graph, node) or graph
    return graph
