"""Containers, dense layers, embeddings and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar, overload

from .. import ops, random
from ..core.tensor import Tensor, Variable
from ..core.typing import Structure, TensorLike
from ._common import check_probability, check_sizes, like_weights, uniform_weights
from ._module import Module

_Layer = Callable[..., Structure]
_T = TypeVar("_T")


class Sequential(Module):
    """Runs modules or plain functions in turn. They are named 0, 1, 2..., or by one dict."""

    def __init__(self, *layers: _Layer | Mapping[str, _Layer]) -> None:
        self._layers: dict[str, _Layer] = {}
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        for name, layer in enumerate(layers) if named is None else named.items():
            self._add(str(name), layer)

    def append(self, layer: _Layer) -> Self:
        """Add a layer at the end."""
        self._add(str(len(self)), layer)
        return self

    def forward(self, x: Structure) -> Structure:
        """Feed each layer the output of the one before."""
        for layer in self._layers.values():
            x = layer(x)
        return x

    @overload
    def __getitem__(self, index: int | str) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._layers.items())[index]))
        return self._layers[index] if isinstance(index, str) else list(self)[index]

    def __iter__(self) -> Iterator[_Layer]:
        return iter(self._layers.values())

    def __len__(self) -> int:
        return len(self._layers)

    def _add(self, name: str, layer: object) -> None:
        if isinstance(layer, type) or not callable(layer):
            raise TypeError(f"Sequential: layer {name} must be a module or function, got {layer!r}")
        if name in self._layers:
            raise ValueError(f"Sequential: there is already a layer named {name!r}")
        self._layers[name] = layer

    def _attributes_to_search(self) -> Mapping[str, object]:
        others = {name: value for name, value in vars(self).items() if name != "_layers"}
        return {**self._layers, **others}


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
        merged = math.prod(shape[start : end + 1])
        return ops.reshape(x, (*shape[:start], merged, *shape[end + 1 :]))


class Identity(Module):
    """A placeholder that returns its input."""

    def forward(self, x: _T) -> _T:
        """Return `x`."""
        return x
