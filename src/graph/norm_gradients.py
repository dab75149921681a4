"""Rules that fuse the gradient of an activation, a gate or a residual sum into that of a norm.

A *gate* is one factor for each channel of each image, as in squeeze-and-excitation.
"""

import numpy as np

from ..core.device import CPU
from ..core.dispatch import Op
from ..core.typing import Sizes
from ..ops.basic import ADD, BROADCAST, MULTIPLY, SUM_TO
from ..ops.nn.activations import RELU, RELU_GRAD
from ..ops.nn.fused_norms import (
    ACTIVATIONS,
    ADD_ROWS_GRAD,
    BATCH_NORM_INPUT_GRAD,
    BATCH_NORM_SUMS,
    GATE_GRAD,
)
from ..ops.nn.normalization import BATCH_NORM, BATCH_NORM_GRAD, LAYER_NORM_GRAD, RMS_NORM_GRAD
from .gpu_norms import in_one_step
from .graph import Node
from .rewriting import Rewriter, rule

_ACTIVATION_OF = {each.gradient: name for name, each in ACTIVATIONS.items()}


def _shared(node: Node) -> dict[str, int | float | None]:
    """The inputs and attributes that a batch norm shares with its gradient."""
    names = "x", "center", "variance", "own", "weight"
    return {name: getattr(node.operands, name) for name in names} | {"eps": node.attrs.eps}


def _is_per_channel(part: Sizes, images: Sizes) -> bool:
    """Whether `part` has one element for each channel of each image."""
    return len(images) > 2 and part == (*images[:2], *[1] * (len(images) - 2))


def _split_per_channel(graph: Rewriter, value: int | None, op: Op) -> tuple[int | None, int | None]:
    """The operands of `op(images, a number for each of their channels)`, or the value and None."""
    node, shape = graph.private_producer(value, op), graph.shape(value)
    for whole, part in (node.inputs, node.inputs[::-1]) if node else ():
        if broadcast := graph.producer(part, BROADCAST):
            part = broadcast.inputs[0]
        if graph.shape(whole) == shape and _is_per_channel(graph.shape(part), shape):
            return whole, part
    return value, None


def _fused_sums(graph: Rewriter, activation: Node, norm_grad: Node) -> Node | None:
    """One node for an activation's gradient, and for the norm's weight and bias gradients."""
    g, seen = activation.inputs  # relu's gradient sees its result, and the others' their input
    shared, shape = _shared(norm_grad), graph.shape(activation.output)
    if not graph.shape(g) == graph.shape(seen) == shape or any(
        graph.position(value) > graph.position(activation.output) for value in norm_grad.inputs
    ):
        return None
    g, offset = _split_per_channel(graph, g, ADD)
    g, gate = _split_per_channel(graph, g, MULTIPLY)
    outputs = activation.output, *norm_grad.outputs[1:]
    sums = Node.of(
        BATCH_NORM_SUMS, outputs, upstream=g, gate=gate, offset=offset, activation=None, **shared
    )
    is_relu = activation.op is RELU_GRAD
    relu = graph.producer(seen, RELU) if is_relu else None
    norm = graph.producer(relu.inputs[0] if relu else seen, BATCH_NORM)
    if norm and _shared(norm) == shared:  # its result is cheaper to compute again than to read
        return sums.changed(bias=norm.operands.bias, activation=_ACTIVATION_OF[activation.op])
    return sums.changed(rectified=seen) if is_relu else None


@rule(BATCH_NORM_GRAD)
def activation_grad_into_norm_grad(graph: Rewriter, node: Node) -> Node | int | None:
    """The norm's gradient makes two passes, and the first can also take the activation's."""
    g, (by_x, by_weight, by_bias) = node.operands.g, node.outputs
    activation = graph.producer(g, *_ACTIVATION_OF)
    if graph.touches_bfloat16(node) or not (
        activation and (sums := _fused_sums(graph, activation, node))
    ):
        return None
    if graph.target is not CPU:
        graph.replace(activation, in_one_step(graph, sums, node))
        return by_x
    graph.replace(activation, sums)
    found = {"upstream": g, "by_weight": by_weight, "by_bias": by_bias}
    return Node.of(BATCH_NORM_INPUT_GRAD, (by_x,), **found, **_shared(node))


@rule(SUM_TO)
def fuse_gate_grad(graph: Rewriter, node: Node) -> Node | None:
    """Sum a product of two images over their pixels, without storing it."""
    product = graph.private_producer(node.inputs[0], MULTIPLY)
    if not product or graph.specs[node.output].dtype not in (np.float32, np.float64):
        return None
    a, b = map(graph.shape, product.inputs)
    if a != b or not _is_per_channel(graph.shape(node.output), a):
        return None
    return Node.of(GATE_GRAD, node.outputs, upstream=product.inputs[0], x=product.inputs[1])


@rule(ADD)
def residual_grad_into_norm_grad(graph: Rewriter, node: Node) -> int | None:
    """A block that starts with a layer or RMS norm adds that one's gradient to the residual's."""
    for term, other in (node.inputs, node.inputs[::-1]):
        norm = graph.private_producer(term, LAYER_NORM_GRAD, RMS_NORM_GRAD)
        if not norm or term != norm.output or other is None or term in graph.devices:
            continue
        if graph.specs[other] == graph.specs[term] and graph.position(other) < graph.position(term):
            graph.replace(norm, Node(ADD_ROWS_GRAD, (other, *norm.inputs), *norm[2:]))
            return term
    return None


RULES = activation_grad_into_norm_grad, fuse_gate_grad, residual_grad_into_norm_grad
