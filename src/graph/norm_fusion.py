"""Passes that join a batch norm with the sum, the activation and the gate that follow it.

Each saves whole passes over an image. They leave dead work behind.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..core.dispatch import Op
from ..ops.basic import ADD, BROADCAST, MULTIPLY, SUM_TO
from ..ops.nn.activations import RELU, RELU_GRAD, SILU, SILU_GRAD
from ..ops.nn.fused_norms import (
    ACTIVATED_BATCH_NORM,
    BATCH_NORM_INPUT_GRAD,
    BATCH_NORM_SUMS,
    GATE_GRAD,
)
from ..ops.nn.normalization import BATCH_NORM, BATCH_NORM_GRAD
from .graph import Graph, Node

# The inputs that a batch norm shares with its gradient.
_SHARED = ("x", "center", "variance", "own", "weight")


class _Values:
    """Where each of a graph's values comes from."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, graph.use_counts()
        self._places: dict[int | None, int] = {
            value: place for place, node in enumerate(graph.nodes) for value in node.outputs
        }

    def place(self, value: int | None) -> int:
        """The number of the node that makes it, or -1 if it is there from the start."""
        return self._places.get(value, -1)

    def maker(self, value: int | None, *ops: Op, only_use: bool = False) -> Node | None:
        """The node that makes it, if that is one of `ops`."""
        if value not in self._places or (only_use and self._uses[value] > 1):
            return None
        node = self._graph.nodes[self._places[value]]
        return node if node.op in ops else None

    def shape(self, value: int | None) -> tuple[int, ...]:
        assert value is not None
        return tuple(self._graph.specs[value].shape)

    def is_by_image(self, value: int | None, shape: tuple[int, ...]) -> bool:
        """Whether it has one element for each channel of each image of `shape`."""
        return len(shape) > 2 and self.shape(value) == (*shape[:2], *[1] * (len(shape) - 2))

    def split_by_image(self, value: int | None, op: Op) -> tuple[int | None, int | None]:
        """The operands of `op(images, a number for each of their channels)`, or value and None."""
        node, shape = self.maker(value, op, only_use=True), self.shape(value)
        for whole, part in (node.inputs, node.inputs[::-1]) if node else ():
            if spread := self.maker(part, BROADCAST):
                part = spread.inputs[0]
            if self.shape(whole) == shape and self.is_by_image(part, shape):
                return whole, part
        return value, None


def _shared(node: Node) -> dict[str, int | float | None]:
    return {name: getattr(node.operands, name) for name in _SHARED} | {"eps": node.attrs.eps}


def _sums_through(values: _Values, activation: Node, norm_grad: Node) -> Node | None:
    """One node for an activation's gradient and the sums of the batch norm's that takes it."""
    g, seen = activation.inputs  # relu's gradient sees its result, and silu's its input
    shared, shape = _shared(norm_grad), values.shape(activation.output)
    if not values.shape(g) == values.shape(seen) == shape or any(
        values.place(value) > values.place(activation.output) for value in norm_grad.inputs
    ):
        return None
    g, offset = values.split_by_image(g, ADD)
    g, gate = values.split_by_image(g, MULTIPLY)
    outputs = activation.output, *norm_grad.outputs[1:]
    sums = Node.of(
        BATCH_NORM_SUMS, outputs, upstream=g, gate=gate, offset=offset, activation=None, **shared
    )
    is_relu = activation.op is RELU_GRAD
    relu = values.maker(seen, RELU) if is_relu else None
    norm = values.maker(relu.inputs[0] if relu else seen, BATCH_NORM)
    if norm and _shared(norm) == shared:  # its result is cheaper to work out again than to read
        return sums.changed(bias=norm.operands.bias, activation="relu" if is_relu else "silu")
    return sums.changed(rectified=seen) if is_relu else None


def fuse_norm_gradients(graph: Graph) -> Graph:
    """Take an activation's gradient in the pass that sums for the batch norm before it."""
    values, nodes = _Values(graph), list(graph.nodes)
    for place, node in enumerate(graph.nodes):
        if node.op is BATCH_NORM_GRAD:
            g, (by_x, by_weight, by_bias) = node.operands.g, node.outputs
            activation = values.maker(g, RELU_GRAD, SILU_GRAD)
            if activation is None or nodes[values.place(g)] is not activation:
                continue
            if sums := _sums_through(values, activation, node):
                found = {"upstream": g, "by_weight": by_weight, "by_bias": by_bias}
                nodes[values.place(g)] = sums
                nodes[place] = Node.of(BATCH_NORM_INPUT_GRAD, (by_x,), **found, **_shared(node))
        elif node.op is SUM_TO and (
            product := values.maker(node.inputs[0], MULTIPLY, only_use=True)
        ):
            (a, b), shape = product.inputs, values.shape(product.output)
            is_gate = values.shape(a) == values.shape(b) and values.is_by_image(node.output, shape)
            if is_gate and graph.specs[node.output].dtype in (np.float32, np.float64):
                nodes[place] = Node.of(GATE_GRAD, node.outputs, upstream=a, x=b)
    return replace(graph, nodes=nodes)


def _absorbed(values: _Values, norm: Node, node: Node) -> Node | None:
    """One node that does both, where `norm` gives one of the inputs of `node`."""
    if norm.attrs.activation is not None:
        return None
    if node.op is RELU:
        return norm.changed(node.outputs, activation="relu")
    if node.op is SILU:
        return norm.changed(node.outputs, activation="silu")
    (addend,) = (value for value in node.inputs if value != norm.output)
    if norm.operands.addend is None and values.shape(addend) == values.shape(norm.output):
        return norm.changed(node.outputs, addend=addend)
    return None


def fuse_into_norms(graph: Graph) -> Graph:
    """Do a residual sum and relu or silu in the pass that normalises."""
    values, uses = _Values(graph), graph.use_counts()
    norms: dict[int | None, Node] = {}
    nodes = []
    for node in graph.nodes:
        if node.op is BATCH_NORM:
            given = _shared(node) | {"bias": node.operands.bias, "activation": None}
            norms[node.output] = Node.of(ACTIVATED_BATCH_NORM, node.outputs, **given)
        elif node.op in (ADD, RELU, SILU):
            for value in node.inputs:
                norm = norms.get(value) if uses[value] == 1 else None
                if norm and (fused := _absorbed(values, norm, node)):
                    node = norms[node.output] = fused
                    break
        nodes.append(node)
    return replace(graph, nodes=nodes)
