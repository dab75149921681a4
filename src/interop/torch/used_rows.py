"""Leaving out the rows that a model computes and then throws away.

A text classifier reads only `hidden[:, 0]`, and generation only `logits[:, -1]`. The ops before
such a selection treat each row by itself, so they need only that row, forward and backward.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from ...core.tensor import Tensor
from ...ops.arguments import along

_aten = torch.ops.aten
# These mix values only along the last axis of their first argument.
_ROW_BY_ROW = {
    _aten.linear.default,
    _aten.layer_norm.default,
    _aten.rms_norm.default,
    _aten.dropout.default,
    _aten.to.dtype,
}
_MARK = "hotgrad_row"


class Row(NamedTuple):
    axis: int  # counted from the end, as in broadcasting, and never the last
    place: int

    def of(self, x: Any) -> Any:
        """The row, with its axis kept. What is broadcast along that axis stays as it is."""
        if not isinstance(x, Tensor) or x.ndim < -self.axis or x.shape[self.axis] == 1:
            return x
        return x[along(x.ndim + self.axis, slice(self.place, self.place + 1 or None))]


def _is_elementwise(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def _row_read(user: fx.Node, node: fx.Node) -> Row | None:
    """The only row of the node's value that this user reads, if there is one."""
    if user.target is _aten.select.int:
        _, axis, place = user.args
        if not (isinstance(axis, int) and isinstance(place, int)):
            return None
        ndim = node.meta["val"].ndim
        return Row(axis % ndim - ndim, place) if axis % ndim < ndim - 1 else None
    if _is_elementwise(user) or node not in (*user.args[1:], *user.kwargs.values()):
        return user.meta.get(_MARK)
    return None


def mark_used_rows(graph: fx.Graph) -> None:
    """Note the row on each node of which only one is read. The graph is one that hotgrad runs."""
    for node in reversed(graph.nodes):
        if node.target in _ROW_BY_ROW or _is_elementwise(node):
            rows = {_row_read(user, node) for user in node.users}
            if len(rows) == 1 and "hotgrad_pieces" not in node.meta:
                node.meta[_MARK] = rows.pop()


def narrowed(node: fx.Node, arguments: list[Any]) -> list[Any]:
    """The node's arguments, cut down to the row that is used."""
    if node.target is _aten.select.int and node.all_input_nodes[0].meta.get(_MARK):
        x, axis, _ = arguments
        return [x, axis, 0]
    if (row := node.meta.get(_MARK)) is None:
        return arguments
    if _is_elementwise(node):
        return [row.of(x) for x in arguments]
    return [row.of(arguments[0]), *arguments[1:]]
