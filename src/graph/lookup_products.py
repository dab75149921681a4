"""The pass that multiplies an embedding's table, in place of the rows that were looked up in it.

`table[ids] @ b` is `(table @ b)[ids]`, which is less work where the ids far outnumber the table's
rows, as a text's characters do. Both gradients likewise start from one sum for each row of the
table. The pass leaves dead work behind.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dispatch import Op
from ..core.typing import Sizes, TensorSpec
from ..ops.basic import ADD, FULL, RESHAPE
from ..ops.linalg.matrix_products import PRODUCT
from ..ops.nn.activations import RELU_GRAD
from ..ops.nn.embedding import ADDING_ROWS, EMBEDDING
from ..ops.nn.recurrent import RECUR
from ..ops.shape.indexing import SCATTER_ADD
from .graph import Graph, Node

# With this many ids for each row of the table, three quarters of the multiplications go.
_FEWEST_REPEATS = 4
# A product of less depth costs little more than copying its result, which the lookup must do.
_FEWEST_FEATURES = 32


class _Lookup(NamedTuple):
    table: int
    ids: int


class _Rewriter:
    """Each method that takes a node adds what stands for it, and says whether it did."""

    def __init__(self, graph: Graph) -> None:
        self.specs, self.nodes, self._uses = list(graph.specs), list[Node](), graph.use_counts()
        usable = [node for node in graph.nodes if not graph.touches_bfloat16(node)]
        self._makers = {value: node for node in usable for value in node.outputs}
        self._sums: dict[tuple[int, int, int], int] = {}

    def _shape(self, value: int) -> Sizes:
        return self.specs[value].shape

    def _add(self, op: Op, shape: Sizes, like: int, /, **named: Any) -> int:
        """The result of a new node, which has the dtype of `like`."""
        self.specs.append(TensorSpec(shape, self.specs[like].dtype))
        self.nodes.append(Node.of(op, (len(self.specs) - 1,), **named))
        return len(self.specs) - 1

    def _reshaped(self, value: int, shape: Sizes) -> int:
        return self._add(RESHAPE, shape, value, x=value, shape=shape)

    def _origin(self, value: int) -> int:
        """The value before any reshapes that left its rows alone."""
        while (maker := self._makers.get(value)) and maker.op is RESHAPE:
            if self._shape(maker.operands.x)[-1:] != self._shape(value)[-1:]:
                break
            value = maker.operands.x
        return value

    def _repays(self, table: Sizes, ids: int) -> bool:
        rows, features = table
        fewest_ids = _FEWEST_REPEATS * rows
        return features >= _FEWEST_FEATURES and math.prod(self._shape(ids)) >= fewest_ids > 0

    def _lookup(self, value: int) -> _Lookup | None:
        """Where the value's rows were looked up, if that was in a small enough table."""
        maker = self._makers.get(self._origin(value))
        if maker is None or maker.op is not EMBEDDING:
            return None
        found = _Lookup(maker.operands.weight, maker.operands.ids)
        return found if self._repays(self._shape(found.table), found.ids) else None

    def _summed(self, rows: int, ids: int, count: int) -> int:
        """For each of `count` ids, the sum of the rows that have it."""
        key = self._origin(rows), ids, count
        if key not in self._sums:
            *places, width = self._shape(rows)
            self._sums[key] = self._add(
                SCATTER_ADD,
                (count, width),
                rows,
                indices=self._reshaped(ids, tuple(places)),
                values=rows,
                **dict(zip(SCATTER_ADD.attributes, ((count, width), *ADDING_ROWS), strict=True)),
            )
        return self._sums[key]

    def _only_used(self, table: int, ids: int) -> int:
        """The table with zeros in the rows that no id names, where a NaN must have no effect."""
        shape, dtype = (*self._shape(ids), 1), self.specs[table].dtype
        ones = self._add(FULL, shape, table, shape=shape, value=1, dtype=dtype)
        counts = self._summed(ones, ids, self._shape(table)[0])
        return self._add(RELU_GRAD, self._shape(table), table, g=table, out=counts)

    def _look_up_product(self, lookup: _Lookup, shape: Sizes, /, **product: Any) -> int:
        table, ids = lookup
        small = self._add(PRODUCT, (self._shape(table)[0], shape[-1]), table, a=table, **product)
        ids = self._reshaped(ids, shape[:-1])
        return self._add(EMBEDDING, shape, table, weight=small, ids=ids, padding=None, sparse=False)

    def _finish(self, node: Node) -> bool:
        """Let the last new node give the result of `node`."""
        self.nodes[-1] = self.nodes[-1].changed(node.outputs)
        return True

    def _is_by_rows(self, node: Node) -> bool:
        """Whether it multiplies each row of `a` by one matrix, and has no mask."""
        if node.op is not PRODUCT or node.attrs.transpose_a or node.attrs.by_columns:
            return False
        return node.operands.mask is None and len(self._shape(node.operands.b)) == 2

    def product(self, node: Node) -> bool:
        if not (self._is_by_rows(node) and (lookup := self._lookup(node.operands.a))):
            return False
        if node.operands.addend is not None and len(self._shape(node.operands.addend)) > 1:
            return False
        others = {"addend": node.operands.addend, "b": node.operands.b, **node.attrs._asdict()}
        self._look_up_product(lookup, self._shape(node.output), **others)
        return self._finish(node)

    def recurrence(self, node: Node) -> bool:
        if not (node.op is RECUR and (lookup := self._lookup(node.operands.x))):
            return False
        given = node.operands
        projected = self._look_up_product(
            lookup,
            (*self._shape(given.x)[:-1], self._shape(given.weight_ih)[0]),
            b=given.weight_ih,
            addend=given.bias_ih,
            transpose_b=True,
            autocast=node.attrs.autocast,
        )
        self.nodes.append(node.changed(x=projected, weight_ih=None, bias_ih=None))
        return True

    def weight_gradient(self, node: Node) -> bool:
        """`g.T @ table[ids]`, or its transpose."""
        if node.op is not PRODUCT or not node.attrs.transpose_a or node.attrs.transpose_b:
            return False
        factors = {"a": node.operands.a, "b": node.operands.b}
        if any(len(self._shape(value)) != 2 for value in factors.values()):
            return False
        for side, other in ("ab", "ba"):
            if lookup := self._lookup(factors[side]):
                sums = self._summed(factors[other], lookup.ids, self._shape(lookup.table)[0])
                self.nodes.append(node.changed(**{side: self._only_used(*lookup), other: sums}))
                return True
        return False

    def _terms(self, value: int | None) -> list[Node]:
        """The products `g @ b` that the value is the sum of, if it is that and all that they do."""
        terms = []
        while value is not None:
            origin = self._origin(value)
            node = self._makers.get(origin)
            if not node or self._uses[value] > 1 or self._uses[origin] > 1:
                return []
            if not self._is_by_rows(node) or node.attrs.relu:
                return []
            value = node.operands.addend
            if value is not None and self._shape(value) != self._shape(origin):
                return []
            terms.append(node)
        return terms

    def table_gradient(self, node: Node) -> bool:
        """The rows of `g @ b`, added up by their ids."""
        if node.op is not SCATTER_ADD or node.attr_values[1:] != ADDING_ROWS:
            return False
        (base, ids, rows), shape = node.operands, self._shape(node.output)
        if not (self._repays(shape, ids) and (terms := self._terms(rows))):
            return False
        whole = None
        for term in terms:
            factors = {"a": self._summed(term.operands.a, ids, shape[0]), "b": term.operands.b}
            whole = self._add(PRODUCT, shape, rows, addend=whole, **factors, **term.attrs._asdict())
        assert whole is not None
        used = self._only_used(whole, ids)
        if base is not None:
            self._add(ADD, shape, rows, a=base, b=used)
        return self._finish(node)


def multiply_tables(graph: Graph) -> Graph:
    if graph.devices or not any(node.op is EMBEDDING for node in graph.nodes):
        return graph
    new = _Rewriter(graph)
    rules = new.product, new.recurrence, new.weight_gradient, new.table_gradient
    for node in graph.nodes:
        if graph.touches_bfloat16(node) or not any(rule(node) for rule in rules):
            new.nodes.append(node)
    return replace(graph, nodes=new.nodes, specs=new.specs)
