"""Rules for rows that are gathered only to be scaled and added up elsewhere.

A graph network sends such a *message* along each edge, and a bag of embeddings sums them. The whole
is a product with a sparse matrix, which stores no messages. So is its gradient, and that of the
scales is a dot product for each edge.
"""

import math

from ..core.device import CPU
from ..kernels.launchers.indexing import REFUSED, SKIPPED
from ..ops.basic import MULTIPLY, RESHAPE, SUM_TO
from ..ops.linalg.sparse_products import EDGE_DOTS, NARROWEST_ROW, SPARSE_PRODUCT
from ..ops.math.reductions import SUM
from ..ops.nn.embedding import EMBEDDING
from ..ops.shape.indexing import GATHER, SCATTER_ADD, WRAP
from .graph import Node
from .rewriting import Rewriter, rule

_NARROWEST_HEAD = 4  # the part of a row that one scale covers. Narrower ones fill no vector


def _is_suitable(graph: Rewriter, node: Node) -> bool:
    is_on_cpu = graph.target is CPU and not graph.devices
    return is_on_cpu and graph.specs[node.output].dtype.name in ("float32", "float64")


def _negatives(gather: Node) -> tuple[int, str]:
    """What a negative index means, and the op's name for errors."""
    return (REFUSED, "embedding") if gather.op is EMBEDDING else gather.attr_values[-2:]


def _gather_of(graph: Rewriter, value: int, user: Node, may_skip: bool = False) -> Node | None:
    """The node that gathers the value's rows by a vector of indices, with no cast on the way."""
    node = graph.producer(value, GATHER, EMBEDDING)
    if node is None or (node.op is GATHER and (node.attrs.axis or node.attrs.per_element)):
        return None
    if graph.specs[value].dtype != graph.specs[user.output].dtype:
        return None
    if _negatives(node)[0] == SKIPPED and not may_skip:  # its zeros, times infinity, would be NaN
        return None
    return node if len(graph.shape(node.inputs[1])) == 1 and all(graph.shape(value)) else None


def _checked(graph: Rewriter, indices: int, length: int, negatives: int, name: str) -> int:
    """Indices in which only -1 is negative, and stands for no row."""
    if negatives == SKIPPED:
        return indices
    return graph.emit(WRAP, indices, length=length, negatives=negatives, name=name)


def _ends(graph: Rewriter, gather: Node) -> tuple[int | None, int]:
    """The table and the indices. They are still checked where the gather was."""
    (table, indices), cursor = gather.inputs, graph.cursor
    assert indices is not None
    graph.cursor = graph.position(gather.output)
    indices = _checked(graph, indices, graph.shape(table)[0], *_negatives(gather))
    graph.cursor = cursor
    return table, indices


def _replace(graph: Rewriter, node: Node, new: Node, *gathers: Node) -> None:
    """A gather can fail, so it would not be swept away with the other unused nodes."""
    graph.replace(node, new)
    for gather in set(gathers):
        if not graph.is_used(gather.output):
            graph.remove(gather)


def _heads(shape: tuple[int, ...], scales: tuple[int, ...]) -> int | None:
    """Into how many equal parts the scales cut each row, if each edge has scales of its own."""
    if len(scales) != len(shape):
        return None
    for cut in range(1, len(shape)):
        if scales == shape[:cut] + (1,) * (len(shape) - cut):
            return math.prod(shape[1:cut]) if math.prod(shape[cut:]) >= _NARROWEST_HEAD else None
    return None


def _messages(graph: Rewriter, scatter: Node, value: int) -> tuple[Node, int | None] | None:
    """The gather that the value comes from, and its scales as (edges, heads), if it has any."""
    if gather := _gather_of(graph, value, scatter, may_skip=True):
        return gather, None
    if (product := graph.private_producer(value, MULTIPLY)) is None:
        return None
    shape, (a, b) = graph.shape(value), product.operands
    for rows, scales in (a, b), (b, a):
        gather, heads = _gather_of(graph, rows, scatter), _heads(shape, graph.shape(scales))
        is_alike = graph.specs[scales].dtype == graph.specs[rows].dtype
        if gather and heads and is_alike and graph.shape(rows) == shape:
            return gather, graph.reshape(scales, (shape[0], heads))
    return None


@rule(SCATTER_ADD)
def sum_without_messages(graph: Rewriter, node: Node) -> None:
    (base, targets, values), (shape, axis, each, negatives, name) = node.operands, node.attrs
    if axis or each or not _is_suitable(graph, node) or math.prod(shape[1:]) < NARROWEST_ROW:
        return
    if len(graph.shape(targets)) != 1 or graph.shape(values) != graph.shape(targets) + shape[1:]:
        return
    if found := _messages(graph, node, values):
        gather, scales = found
        x, sources = _ends(graph, gather)
        inputs = base, x, _checked(graph, targets, shape[0], negatives, name), sources, scales
        new = Node.of(SPARSE_PRODUCT, node.outputs, *inputs, rows=shape[0], name=name)
        _replace(graph, node, new, gather)


@rule(SUM, SUM_TO)
def dots_without_messages(graph: Rewriter, node: Node) -> None:
    """`(a[i] * b[j]).sum(-1)`, which also scores the edges in link prediction."""
    product, shape = graph.private_producer(node.operands.x, MULTIPLY), graph.shape(node.operands.x)
    if product is None or not _is_suitable(graph, node):
        return
    kept = graph.shape(node.output)
    if node.op is SUM:
        if node.attrs.divisor != 1:
            return
        kept = tuple(1 if axis in node.attrs.axes else size for axis, size in enumerate(shape))
    a, b = (_gather_of(graph, value, node) for value in product.operands)
    if (
        a
        and b
        and graph.shape(a.output) == graph.shape(b.output)
        and (heads := _heads(shape, kept))
    ):
        (left, a_rows), (right, b_rows) = _ends(graph, a), _ends(graph, b)
        dots = graph.emit(EDGE_DOTS, left, right, a_rows, b_rows, heads=heads)
        _replace(
            graph, node, Node.of(RESHAPE, node.outputs, dots, shape=graph.shape(node.output)), a, b
        )


RULES = sum_without_messages, dots_without_messages
