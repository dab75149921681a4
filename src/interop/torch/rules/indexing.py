"""The rules for reading by indices, embeddings included."""

import math
from typing import Any

import numpy as np

from .... import ops
from ....core.dispatch import peek
from ....core.promotion import as_indices
from ....core.tensor import Tensor, wrap
from ....kernels.arrays.array import from_numpy
from ....kernels.launchers.indexing import REFUSED
from ....ops.nn.embedding_bag import MODES
from ....ops.shape.indexing import GATHER
from ..aten_rules import require, require_range, rule


def one_for_each_slice(indices: Tensor, axis: int) -> Tensor | None:
    """The vector that `indices` was expanded from along all other axes, if it was.

    Whole slices move several times faster than their elements do. Dynamo guards an input's strides.
    """
    steps = enumerate(zip(indices.shape, peek(indices).strides, strict=True))
    if not indices.size or any(size > 1 and step and at != axis for at, (size, step) in steps):
        return None
    return indices[tuple(slice(None) if at == axis else 0 for at in range(indices.ndim))]


def corner(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The first elements along each axis."""
    require(all(a <= b for a, b in zip(shape, x.shape, strict=True)), "too many indices")
    return x if shape == x.shape else x[tuple(map(slice, shape))]


@rule("index.Tensor", takes="any")
def _index(x: Tensor, keys: list[Tensor | None]) -> Tensor:
    require(all(key is None or key.dtype != "bool" for key in keys), "a mask")
    return x[tuple(slice(None) if key is None else key for key in keys)]


@rule("gather", takes="any")
def _gather(x: Tensor, axis: int, indices: Tensor, sparse: bool = False) -> Tensor:
    require(not sparse, "a sparse gradient")
    require(x.ndim == indices.ndim > 0, "indices with another number of axes, or none")
    axis %= x.ndim
    x = corner(x, (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]))
    vector = one_for_each_slice(indices, axis)
    indices = as_indices("gather", indices if vector is None else vector)
    return GATHER(x, indices, axis, vector is None, REFUSED, "gather")


@rule("take_along_dim", takes="any")
def _take_along(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    require(indices.dtype == "int64", "indices of this dtype")
    if axis is None:
        return _gather(x.reshape(x.size), 0, indices.reshape(indices.size))
    require(x.ndim == indices.ndim > 0, "indices with another number of axes, or none")
    shape = [
        theirs if ours == 1 else ours for ours, theirs in zip(x.shape, indices.shape, strict=True)
    ]
    axis %= x.ndim
    x, indices = (
        ops.broadcast_to(each, (*shape[:axis], each.shape[axis], *shape[axis + 1 :]))
        for each in (x, indices)
    )
    return _gather(x, axis, indices)


@rule("take", takes="any")
def _take(x: Tensor, indices: Tensor) -> Tensor:
    require(indices.dtype == "int64", "indices of this dtype")
    return ops.take(x, indices)


@rule("index_select", takes="any")
def _index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    require(x.size and x.ndim and indices.ndim <= 1, "these shapes")
    indices = as_indices("index_select", indices).reshape(indices.size)
    return GATHER(x, indices, axis % x.ndim, False, REFUSED, "index_select")


@rule("embedding", takes="any")
def _embedding(
    weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    require(not (by_frequency or sparse), "a sparse gradient, or one scaled by frequency")
    return ops.embedding(ids, weight, padding_idx=None if padding < 0 else padding)


@rule("embedding_bag embedding_bag.padding_idx", takes="alike")
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> list[Tensor | None]:
    """The other three results are only for PyTorch's own backward pass."""
    require(not (by_frequency or sparse), "a sparse gradient, or one scaled by frequency")
    require(weight._is_float, "weights that are not floats")
    if has_last_offset:  # PyTorch's kernels disagree on what to do with ids after it
        require_range(offsets[-1:], ids.size, ids.size)
    pooled = ops.embedding_bag(
        ids,
        weight,
        offsets,
        mode=MODES[mode],
        per_sample_weights=factors,
        include_last_offset=has_last_offset,
        padding_idx=padding,
    )
    if MODES[mode] == "max":  # PyTorch passes over a NaN, unless it is the first of its bag
        require_range(pooled, -math.inf, math.inf)
    return [pooled, None, None, None]


@rule("tril_indices", "keyword", "numbers")
def _lower_triangle(rows: int, columns: int, offset: int, *_: object, dtype: str) -> Tensor:
    return _listed(np.tril_indices(rows, offset, columns), dtype)


@rule("triu_indices", "keyword", "numbers")
def _upper_triangle(rows: int, columns: int, offset: int, *_: object, dtype: str) -> Tensor:
    return _listed(np.triu_indices(rows, offset, columns), dtype)


def _listed(places: tuple[np.ndarray[Any, Any], ...], dtype: str) -> Tensor:
    require(dtype in ("int32", "int64"), f"indices of {dtype}")
    return wrap(from_numpy(np.array(places, dtype)))
