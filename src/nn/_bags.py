"""Embeddings that are pooled over bags of ids."""

from __future__ import annotations

import math

from .. import ops
from ..core.promotion import as_indices
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.math.logic import CHECK_RANGE
from ._basic import Embedding
from ._common import like_weights

_NAME = "EmbeddingBag"


class EmbeddingBag(Embedding):
    """The "mean", "sum" or "max" of the vectors of each bag of ids. An empty bag gives zeros.

    Ids equal to `padding_idx` are left out of their bags.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        if mode not in ("mean", "sum", "max"):
            raise ValueError(f"{_NAME}: mode must be 'mean', 'sum' or 'max', got {mode!r}")
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse=sparse)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        ids: TensorLike,
        offsets: TensorLike | None = None,
        per_sample_weights: TensorLike | None = None,
    ) -> Tensor:
        """Map a matrix of ids with a bag in each row, or a vector with bags starting at `offsets`.

        With the mode "sum", `per_sample_weights` has a factor for each id.
        """
        ids = as_indices(_NAME, ids)
        if ids.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"{_NAME}: expected a matrix of ids, or a vector and offsets, got shape {ids.shape}"
            )
        rows = super().forward(ids)
        if per_sample_weights is not None:
            factors = like_weights(per_sample_weights, self.weight)
            if self.mode != "sum" or factors.shape != ids.shape:
                raise ValueError(f"{_NAME}: per_sample_weights need mode 'sum', and the ids' shape")
            rows = rows * factors[..., None]
        if offsets is None and self.padding_idx is None and ids.size:
            pooled: Tensor = getattr(ops, self.mode)(rows, 1)
            return pooled
        bags, count = self._bags(ids, offsets)
        if self.padding_idx is not None:
            bags = ops.where(ops.reshape(ids, -1) == self.padding_idx, count, bags)
        return self._pooled(ops.reshape(rows, (ids.size, self.embedding_dim)), bags, count)

    def _bags(self, ids: Tensor, offsets: TensorLike | None) -> tuple[Tensor, int]:
        """The bag of each id, and how many there are. Bag number `count` is thrown away."""
        if offsets is None:
            return ops.repeat(ops.arange(len(ids), device=ids.device), ids.shape[1]), len(ids)
        starts = as_indices(_NAME, offsets)
        if starts.ndim != 1 or not starts.size:
            raise ValueError(f"{_NAME}: offsets must be a vector, got shape {starts.shape}")
        sizes = ops.concat([starts[1:], [ids.size]]) - starts
        CHECK_RANGE(starts[:1], 0, 0, _NAME, "the first offset must be 0")
        CHECK_RANGE(sizes, 0, math.inf, _NAME, "offsets must rise, up to the number of ids")
        marks = ops.zeros(ids.size + 1, "int64", device=ids.device).at[starts[1:]].add(1)
        return ops.cumulative_sum(marks[:-1]), starts.size - self.include_last_offset

    def _pooled(self, rows: Tensor, bags: Tensor, count: int) -> Tensor:
        shape, place = (count + 1, self.embedding_dim), rows.device
        sizes = ops.zeros(count + 1, "int64", device=place).at[bags].add(1)[:count, None]
        if self.mode == "max":
            largest = ops.full(shape, -math.inf, rows.dtype, device=place).at[bags].max(rows)
            return ops.where(sizes > 0, largest[:count], 0)
        sums = ops.zeros(shape, rows.dtype, device=place).at[bags].add(rows)[:count]
        return sums if self.mode == "sum" else sums / ops.maximum(sizes, 1).astype(rows.dtype)
