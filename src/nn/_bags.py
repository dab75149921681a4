"""Embeddings that are pooled over bags of ids."""

from __future__ import annotations

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.nn.embedding_bag import MODES
from ._basic import Embedding
from ._common import like_weights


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
        if mode not in MODES:
            raise ValueError(f"EmbeddingBag: mode must be 'mean', 'sum' or 'max', got {mode!r}")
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
        factors = per_sample_weights
        return ops.embedding_bag(
            ids,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=None if factors is None else like_weights(factors, self.weight),
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            sparse=self.sparse,
        )
