"""Dense layers, embeddings and dropout."""

from __future__ import annotations

from typing import TypeVar

from .. import ops, random
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ._common import check_probability, check_sizes, like_weights, uniform_weights
from ._module import Module

_T = TypeVar("_T")


class Linear(Module):
    """`x @ weight.T + bias`, with `weight` of shape (out_features, in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        check_sizes(self, in_features=in_features, out_features=out_features)
        self.in_features = in_features
        self.out_features = out_features
        self.weight = uniform_weights((out_features, in_features), in_features)
        self.bias = uniform_weights((out_features,), in_features) if bias else None

    def forward(self, x: TensorLike) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        return ops.linear(like_weights(x, self.weight), self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, looked up by integer id.

    With `sparse=True` the table's gradient holds only the rows that were used, and optimisers
    touch only those. Row `padding_idx` starts as zeros and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
    ) -> None:
        check_sizes(self, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None:
            check_sizes(self, -num_embeddings, padding_idx=padding_idx)
            if padding_idx >= num_embeddings:
                raise ValueError(
                    f"Embedding: padding_idx {padding_idx} is not one of {num_embeddings} rows"
                )
            padding_idx %= num_embeddings
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.sparse = sparse
        table = random.normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            table = ops.where(ops.arange(num_embeddings)[:, None] == padding_idx, 0, table)
        self.weight = Variable(table)

    def forward(self, ids: TensorLike) -> Tensor:
        """Map ids of any shape to (..., embedding_dim)."""
        return ops.embedding(ids, self.weight, padding_idx=self.padding_idx, sparse=self.sparse)


class Dropout(Module):
    """While training, zeroes each element with probability `p` and scales the rest to make up."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(self, "p", p)

    def forward(self, x: TensorLike) -> Tensor:
        """Apply a fresh mask, or none in evaluation mode."""
        return ops.dropout(x, self.p, training=self.training)


class Dropout2d(Dropout):
    """While training, zeroes each channel of each image with probability `p`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply a fresh mask to (batch, channels, ...), or none in evaluation mode."""
        x = like_weights(x, None)
        if x.ndim not in (3, 4):
            raise ValueError(f"Dropout2d: expected (batch, channels, height, width), got {x.shape}")
        if not self.training:
            return x
        ones = ops.ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype, device=x.device)
        return x * ops.dropout(ones, self.p)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, x: TensorLike) -> Tensor:
        """Reshape `x`, keeping the row-major order of its elements."""
        x = like_weights(x, None)
        shape = x.shape
        start, end = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < x.ndim:
            raise ValueError(
                f"Flatten: cannot merge axes {self.start_dim} to {self.end_dim} of shape {shape}"
            )
        return x.flatten(start, end)


class Identity(Module):
    """A placeholder that returns its input."""

    def forward(self, x: _T) -> _T:
        """Return `x`."""
        return x
