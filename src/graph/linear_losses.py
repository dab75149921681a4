"""The rule that fuses a linear layer, its cross-entropy and their gradients into one op.

It applies where the logits are large, and where nothing else reads them or their gradient.
"""

import math

from ..core.device import CPU
from ..ops.basic import ADD, SUM_TO
from ..ops.linalg.matrix_products import BROADCAST_MUL, LINEAR, PRODUCT
from ..ops.nn.class_losses import CROSS_ENTROPY
from ..ops.nn.linear_loss import FEWEST_CLASSES, LINEAR_LOSS
from .graph import Node
from .rewriting import Rewriter, rule

# At this size the one op was measured to be a few percent faster, and at 12 MB it was level.
LARGE_LOGITS_BYTES = 16 << 20
_GRADIENTS = "x", "weight", "bias"


def _gradient_name(graph: Rewriter, node: Node, g: int, linear: Node) -> str | None:
    """Which of the layer's gradients a node computes from `g`, the gradient of its logits."""
    if node.op is SUM_TO:
        return "bias" if graph.shape(node.output) == graph.shape(g)[-1:] else None
    if node.op is not PRODUCT:
        return None
    attrs, operands = node.attrs, node.operands
    if attrs.transpose_b or attrs.relu or operands.mask is not None:
        return None
    if operands.a != g or node.inputs.count(g) > 1:
        return None
    if not attrs.transpose_a:
        return "x" if operands.b == linear.operands.weight else None
    origins = {graph.reshape_chain(value)[-1] for value in (operands.b, linear.operands.x)}
    return "weight" if len(origins) == 1 and len(graph.shape(node.output)) == 2 else None


def _gradients_from(graph: Rewriter, g: int, linear: Node) -> dict[int, str] | None:
    """The values that are gradients of the layer, with their names. None if `g` has another use."""
    if graph.is_returned(g):
        return None
    found: dict[int, str] = {}
    for node in graph.consumers(g):
        if graph.keeps_rows(node):
            if (further := _gradients_from(graph, node.output, linear)) is None:
                return None
            found |= further
        elif name := _gradient_name(graph, node, g, linear):
            found[node.output] = name
        else:
            return None
    return found


def _hoist(graph: Rewriter, value: int | None) -> bool:
    """Move the nodes that compute a value to before the cursor, if that is possible."""
    later, stack = {}, [value]
    while stack:
        position = graph.position(value := stack.pop())
        if position == graph.cursor or value in graph.late_arguments:
            return False
        if position > graph.cursor and position not in later and (node := graph.producer(value)):
            if node.variables or node.op.on_host or node.has_effect:
                return False
            later[position] = node
            stack += node.inputs
    for position in sorted(later):
        graph.hoist(later[position])
    return True


@rule(CROSS_ENTROPY)
def fuse_linear_loss(graph: Rewriter, loss: Node) -> int | None:
    """Not across devices, some of which would take the op apart again. A GPU gains at any size."""
    (losses, backprop), (shape, dtype) = loss.outputs, graph.specs[loss.operands.logits]
    if graph.devices or shape[-1] < FEWEST_CLASSES:
        return None
    logits = graph.reshape_chain(loss.operands.logits)
    linear = graph.producer(logits[-1], LINEAR)
    least_bytes = LARGE_LOGITS_BYTES if graph.target is CPU else 1
    is_large = math.prod(shape) * dtype.itemsize >= least_bytes
    if not (linear and is_large and all(map(graph.has_one_use, logits))):
        return None
    if graph.touches_bfloat16(linear):
        return None
    scales, gradients = None, dict[int, str]()  # `scales` is the upstream gradient of the losses
    if graph.is_used(backprop):
        scaling = graph.consumers(backprop)[0] if graph.has_one_use(backprop) else None
        if not scaling or scaling.op is not BROADCAST_MUL:
            return None
        scales, found = scaling.operands.a, _gradients_from(graph, scaling.output, linear)
        if found is None or graph.shape(scales) != (*graph.shape(losses), 1):
            return None
        gradients = found
    if not _hoist(graph, scales):
        return None
    (x, weight, bias), rows = linear.operands, math.prod(graph.shape(losses))
    wanted = [name for name in _GRADIENTS if name in gradients.values()]
    fused = graph.emit_node(
        LINEAR_LOSS,
        x=graph.reshape(x, (rows, graph.shape(weight)[1])),
        weight=weight,
        bias=bias,
        labels=graph.reshape(loss.operands.labels, (rows,)),
        scales=None if scales is None else graph.reshape(scales, (rows,)),
        wanted=tuple(name in wanted for name in _GRADIENTS),
        autocast=linear.attrs.autocast,
        name=CROSS_ENTROPY.label,
        **loss.attrs._asdict(),
    )
    for value, name in gradients.items():
        new, old = fused.outputs[1 + wanted.index(name)], graph.producer(value)
        assert old is not None
        new, total = graph.reshape(new, graph.shape(value)), getattr(old.operands, "addend", None)
        graph.replace(old, new if total is None else Node.of(ADD, old.outputs, total, new))
    return graph.reshape(fused.output, graph.shape(losses))
