"""Embeddings, and their row-sparse gradients."""

from __future__ import annotations

from typing import Any

from ...core.batching import Attrs, Batch, one_by_one
from ...core.context import changed, context
from ...core.dispatch import Op, Partial
from ...core.op import ANY_DTYPE
from ...core.promotion import as_indices, as_tensor
from ...core.tensor import Deferred, Tensor
from ...core.typing import TensorLike
from ...kernels.launchers import indexing as _indexing
from ...kernels.launchers.indexing import REFUSED, SKIPPED
from ..arguments import integer, named
from ..basic import CONCAT, RESHAPE
from ..math.logic import where
from ..shape.creation import arange
from ..shape.indexing import SCATTER_ADD, gather_in_ops

__all__ = ["embedding"]

_FIRST_PLACES = Op(
    "unique",
    _indexing.first_places,
    "ids",
    decomposition=lambda ids: (ids[:, None] == ids).argmax(1) if ids.size else ids,
    batch=one_by_one,
)
ADDING_ROWS = 0, False, SKIPPED, "embedding_grad"


class RowSparse(Deferred):
    """A gradient that is zero but for some rows. An op that is given one makes it dense.

    It is the sum of `rows`, each at its place in `ids`. Ids may repeat, and -1 stands for no row.
    """

    def __init__(self, like: Tensor, ids: Tensor, rows: Tensor, distinct: bool = False) -> None:
        super().__init__(like)
        self.ids, self.rows, self._is_distinct = ids, rows, distinct

    def _dense(self) -> Tensor:
        with changed(device=None):
            return SCATTER_ADD(None, self.ids, self.rows, self.shape, *ADDING_ROWS)

    def _plus(self, other: RowSparse) -> RowSparse:
        return RowSparse(self, CONCAT(self.ids, other.ids, 0), CONCAT(self.rows, other.rows, 0))

    def _distinct(self) -> RowSparse:
        """The same gradient, with each id's rows summed into its first. No shape changes."""
        if self._is_distinct:
            return self
        first = where(self.ids < 0, -1, _FIRST_PLACES(self.ids))
        rows = SCATTER_ADD(None, first, self.rows, self.rows.shape, *ADDING_ROWS)
        return RowSparse(
            self, where(first == arange(first.size, device=first.device), self.ids, -1), rows, True
        )


def gradient_of_rows(table: Tensor, ids: Tensor, rows: Tensor) -> Partial | RowSparse:
    """A sparse gradient, unless a tape is recording: that must see how the gradient is made."""
    if any(recorder.tracks(rows) for recorder in context().recorders):
        return Partial(SCATTER_ADD, ids, rows, table.shape, *ADDING_ROWS)
    return RowSparse(table, RESHAPE(ids, (ids.size,)), RESHAPE(rows, (ids.size, rows.shape[-1])))


def _embedding_rule(
    g: Tensor, abstract_weight: Tensor, ids: Tensor, padding: int | None, sparse: bool
) -> Partial | RowSparse:
    ids = ids if padding is None else where(ids == padding, -1, ids)
    if sparse:
        return gradient_of_rows(abstract_weight, ids, g)
    return Partial(SCATTER_ADD, ids, g, abstract_weight.shape, *ADDING_ROWS)


def _embedding_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    weight, ids = inputs
    if batch.owns(weight):
        return one_by_one(batch, op, inputs, attrs)
    return op(weight, ids.value, **attrs)


EMBEDDING = Op(
    "embedding",
    _indexing.look_up,
    "weight ids",
    "padding sparse",
    vjp=[_embedding_rule, None],
    decomposition=lambda weight, ids, *_: gather_in_ops(
        weight, ids, 0, False, REFUSED, "embedding"
    ),
    can_fail=True,
    dtypes=ANY_DTYPE,
    batch=_embedding_in_batch,
)


def padding_row(weight: Tensor, padding_idx: int | None) -> int | None:
    """The row that it names, once the table is known to be a matrix."""
    if weight.ndim != 2:
        raise ValueError(f"the weight must be a matrix, not of shape {weight.shape}")
    if padding_idx is None:
        return None
    if not -len(weight) <= integer("padding_idx", padding_idx) < len(weight):
        raise ValueError(f"padding_idx {padding_idx} is not one of {len(weight)} rows")
    return int(padding_idx) % len(weight)


@named
def embedding(
    ids: TensorLike, weight: TensorLike, *, padding_idx: int | None = None, sparse: bool = False
) -> Tensor:
    """Look up a row of `weight` for each id. A negative or too large one raises.

    Row `padding_idx` gets no gradient. With `sparse`, the gradient holds only the rows that were
    used, and optimisers touch only those.
    """
    ids, weight = as_indices("embedding", ids), as_tensor("embedding", weight)
    return EMBEDDING(weight, ids, padding_row(weight, padding_idx), bool(sparse))
