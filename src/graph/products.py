"""Rules that give matrix products one form, and stack many small ones into a few."""

from typing import Any

from ..core.device import CPU
from ..ops.basic import CONCAT
from ..ops.linalg.matrix_products import BIAS_ADD, LINEAR, MATMUL, PRODUCT
from .graph import Node
from .rewriting import Rewriter, rule

# A product's *depth* is its inner dimension, K. Up to this depth, it spends much of its time on
# reading and writing the sum.
_SHALLOW = 48
# Stacking stops at this depth, where the kernel is near its full rate. More would hold more memory.
_STACKED_DEPTH = 256


@rule(MATMUL, LINEAR)
def as_product(graph: Rewriter, node: Node) -> Node:
    """Later rules then need know only PRODUCT, which can also add, mask and apply relu."""
    a, b, *bias = node.inputs
    options: dict[str, Any] = {"addend": bias[0], "transpose_b": True} if node.op is LINEAR else {}
    dtype, autocast = graph.specs[node.output].dtype, node.attrs.autocast
    options |= {"a": a, "b": b, "autocast": autocast, "dtype": dtype}
    is_biased = options.get("addend") is not None and len(graph.shape(bias[0])) == 1
    if is_biased and autocast and graph.target is not CPU and not graph.touches_bfloat16(node):
        # There the bias takes a pass of its own, and what that reads may then be bfloat16.
        product, last = (
            graph.emit(PRODUCT, **options | {"addend": None}),
            len(graph.shape(node.output)) - 1,
        )
        return Node.of(BIAS_ADD, node.outputs, product, bias[0], axis=last)
    return Node.of(PRODUCT, node.outputs, **options)


def _shallow_depth(graph: Rewriter, node: Node) -> int:
    """The depth of a shallow `addend + a.T @ b` on matrices, and 0 for any other node."""
    if node.op is not PRODUCT:
        return 0
    attrs, operands = node.attrs, node.operands
    if not attrs.transpose_a or attrs.transpose_b or attrs.by_columns or attrs.relu:
        return 0
    shapes = [graph.shape(value) for value in (operands.a, operands.b, node.output)]
    if operands.mask is not None or any(len(shape) != 2 for shape in shapes):
        return 0
    depth, _ = shapes[0]
    return depth if depth <= _SHALLOW and not graph.touches_bfloat16(node) else 0


@rule(PRODUCT)
def stack_shallow_products(graph: Rewriter, first: Node) -> None:
    """Turn `a.T @ b + c.T @ d + ...`, a recurrent weight's gradient, into a few deeper products."""
    terms, depth = [first], _shallow_depth(graph, first)
    while 0 < depth < _STACKED_DEPTH and graph.has_one_use(total := terms[-1].output):
        (following,) = graph.consumers(total)
        if not (more := _shallow_depth(graph, following)) or following.operands.addend != total:
            break
        terms.append(following)
        depth += more
    if len(terms) > 2:
        last = terms[-1]
        graph.cursor = graph.position(last.output)
        a = graph.emit(CONCAT, *[term.operands.a for term in terms], axis=0)
        b = graph.emit(CONCAT, *[term.operands.b for term in terms], axis=0)
        autocast = all(term.attrs.autocast for term in terms)
        graph.replace(last, last.changed(a=a, b=b, addend=first.operands.addend, autocast=autocast))
