"""Rules that multiply an embedding's table, in place of the rows that were looked up in it.

`table[ids] @ b` is `(table @ b)[ids]`, which is less work where the ids far outnumber the table's
rows, as a text's characters do. Both gradients likewise start from one sum for each row of the
table.
"""

import math
from typing import Any

from ..core.typing import Sizes
from ..ops.basic import ADD, FULL
from ..ops.linalg.matrix_products import PRODUCT
from ..ops.nn.activations import RELU_GRAD
from ..ops.nn.embedding import ADDING_ROWS, EMBEDDING
from ..ops.nn.recurrent import RECUR
from ..ops.shape.indexing import SCATTER_ADD
from .graph import Node
from .rewriting import Rewriter, rule

# With this many ids for each row of the table, three quarters of the multiplications go.
_FEWEST_REPEATS = 4
# A product with fewer features costs little more than copying its result, which the lookup must do.
_FEWEST_FEATURES = 32


def _is_worthwhile(graph: Rewriter, node: Node, table: int, ids: int) -> bool:
    if graph.devices or graph.touches_bfloat16(node):
        return False
    (rows, features), count = graph.shape(table), math.prod(graph.shape(ids))
    return count >= _FEWEST_REPEATS * rows > 0 and features >= _FEWEST_FEATURES


def _lookup(graph: Rewriter, node: Node, value: int) -> tuple[int, int] | None:
    """The table and the ids that an input of the node came from, if that table is small enough."""
    if (found := graph.producer(graph.reshape_chain(value)[-1], EMBEDDING)) is None:
        return None
    table, ids = found.operands.weight, found.operands.ids
    is_usable = _is_worthwhile(graph, node, table, ids) and not graph.touches_bfloat16(found)
    return (table, ids) if is_usable else None


def _sum_by_id(graph: Rewriter, rows: int, ids: int, count: int) -> int:
    """For each of `count` ids, the sum of the rows that have it."""
    rows = graph.reshape_chain(rows)[-1]  # so that both gradients share one sum
    *places, width = graph.shape(rows)
    attrs = dict(zip(SCATTER_ADD.attributes, ((count, width), *ADDING_ROWS), strict=True))
    return graph.emit(SCATTER_ADD, indices=graph.reshape(ids, tuple(places)), values=rows, **attrs)


def _zero_unused_rows(graph: Rewriter, table: int, ids: int) -> int:
    """The table with zeros in the rows that no id names, where a NaN must have no effect."""
    ones = graph.emit(FULL, shape=(*graph.shape(ids), 1), value=1, dtype=graph.specs[table].dtype)
    return graph.emit(RELU_GRAD, g=table, out=_sum_by_id(graph, ones, ids, graph.shape(table)[0]))


def _multiply_table(graph: Rewriter, table: int, ids: int, shape: Sizes, /, **product: Any) -> int:
    """`(table @ b)[ids]`, with its rows arranged as those of `shape`."""
    small, ids = graph.emit(PRODUCT, a=table, **product), graph.reshape(ids, shape[:-1])
    return graph.emit(EMBEDDING, weight=small, ids=ids, padding=None, sparse=False)


def _is_by_rows(graph: Rewriter, product: Node) -> bool:
    """Whether it multiplies each row of `a` by one matrix, and has no mask."""
    if product.attrs.transpose_a or product.attrs.by_columns:
        return False
    return product.operands.mask is None and len(graph.shape(product.operands.b)) == 2


@rule(PRODUCT)
def product_of_lookup(graph: Rewriter, node: Node) -> int | None:
    addend, a, b, _ = node.operands
    if not ((lookup := _lookup(graph, node, a)) and _is_by_rows(graph, node)):
        return None
    if addend is not None and len(graph.shape(addend)) > 1:
        return None
    shape = graph.shape(node.output)
    return _multiply_table(graph, *lookup, shape, addend=addend, b=b, **node.attrs._asdict())


@rule(RECUR)
def recurrence_of_lookup(graph: Rewriter, node: Node) -> Node | None:
    given = node.operands
    if not (lookup := _lookup(graph, node, given.x)):
        return None
    projection = {"b": given.weight_ih, "addend": given.bias_ih, "autocast": node.attrs.autocast}
    x = _multiply_table(graph, *lookup, graph.shape(given.x), transpose_b=True, **projection)
    return node.changed(x=x, weight_ih=None, bias_ih=None)


@rule(PRODUCT)
def weight_gradient(graph: Rewriter, node: Node) -> Node | None:
    """`g.T @ table[ids]`, or its transpose."""
    if not node.attrs.transpose_a or node.attrs.transpose_b:
        return None
    factors = {"a": node.operands.a, "b": node.operands.b}
    if any(len(graph.shape(value)) != 2 for value in factors.values()):
        return None
    for side, other in ("ab", "ba"):
        if lookup := _lookup(graph, node, factors[side]):
            table, ids = lookup
            sums = _sum_by_id(graph, factors[other], ids, graph.shape(table)[0])
            return node.changed(**{side: _zero_unused_rows(graph, table, ids), other: sums})
    return None


def _terms(graph: Rewriter, value: int | None) -> list[Node]:
    """The products `g @ b` that the value is the sum of, if nothing else uses them."""
    terms = []
    while value is not None:
        origin = graph.reshape_chain(value)[-1]
        node = graph.private_producer(origin, PRODUCT)
        if not (node and graph.has_one_use(value) and _is_by_rows(graph, node)):
            return []
        if node.attrs.relu or graph.touches_bfloat16(node):
            return []
        value = node.operands.addend
        if value is not None and graph.shape(value) != graph.shape(origin):
            return []
        terms.append(node)
    return terms


@rule(SCATTER_ADD)
def table_gradient(graph: Rewriter, node: Node) -> int | None:
    """The rows of `g @ b`, added up by their ids."""
    base, ids, rows = node.operands
    if node.attr_values[1:] != ADDING_ROWS or not _is_worthwhile(graph, node, node.output, ids):
        return None
    total = None
    for term in _terms(graph, rows):
        sums = _sum_by_id(graph, term.operands.a, ids, graph.shape(node.output)[0])
        total = graph.emit(PRODUCT, addend=total, a=sums, b=term.operands.b, **term.attrs._asdict())
    if total is None:
        return None
    total = _zero_unused_rows(graph, total, ids)
    return total if base is None else graph.emit(ADD, base, total)


RULES = product_of_lookup, recurrence_of_lookup, weight_gradient, table_gradient
