"""NumPy's everyday functions that are a few other ops: diagonals, stacking and differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.promotion import as_tensor, promote
from ...core.tensor import Tensor
from ...core.typing import Shape, TensorLike
from ...kernels.arrays.array import checked_nesting, normalize_axis
from ..arguments import along, integer, named, sequence
from ..basic import check_part_count
from ..math.cumprod import RUNNING_PRODUCT, running_in_pairs
from ..math.logic import where
from ..math.reductions import widened
from ..precision import rounded_once
from .creation import eye
from .indexing import on_axis
from .manipulation import broadcast_to, concat, moveaxis, pad, reshape, split


def _diagonal(x: Tensor, offset: int) -> Tensor:
    """That of each matrix in the last two axes."""
    *batch, rows, columns = x.shape
    row, column = min(max(-offset, 0), rows), min(max(offset, 0), columns)
    start, length = row * columns + column, min(rows - row, columns - column)
    flat = reshape(x, (*batch, rows * columns))
    return flat[..., start : start + length * (columns + 1) : columns + 1]


@named
def diag(x: TensorLike, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix, or a square matrix with a vector there and zeros elsewhere."""
    x, k = as_tensor("diag", x), integer("k", k)
    if x.ndim not in (1, 2):
        raise ValueError(f"expected a vector or a matrix, not shape {x.shape}")
    if x.ndim == 2:
        return _diagonal(x, k)
    row = pad(x, (max(k, 0), max(-k, 0))) if k else x
    return where(eye(row.size, k=k, dtype=bool, device=x.device), row, False)


@named
def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum along a diagonal of two axes, which by default are the first two, as in NumPy."""
    x = as_tensor("trace", x)
    if x.ndim < 2:
        raise ValueError(f"expected at least two axes, not shape {x.shape}")
    return _diagonal(moveaxis(x, (axis1, axis2), (-2, -1)), integer("offset", offset)).sum(-1)


@named
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The product of each element of `a` with each element of `b`, as a matrix."""
    a, b = promote("outer", a, b)
    return reshape(a, (a.size, 1)) * reshape(b, b.size)


def _at_least(ndim: int, x: Tensor) -> Tensor:
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def atleast_2d(x: TensorLike) -> Tensor:
    """A number or a vector as a matrix of one row. Any other tensor keeps its shape."""
    return _at_least(2, as_tensor("atleast_2d", x))


@named
def hstack(tensors: Sequence[TensorLike] | Tensor) -> Tensor:
    """Join matrices side by side, or vectors end to end."""
    parts = [_at_least(1, x) for x in promote("hstack", *sequence(tensors))]
    return concat(parts, 0 if parts[0].ndim == 1 else 1)


@named
def vstack(tensors: Sequence[TensorLike] | Tensor) -> Tensor:
    """Join matrices from top to bottom. A vector counts as a row."""
    return concat([_at_least(2, x) for x in promote("vstack", *sequence(tensors))])


@named
def array_split(x: TensorLike, indices_or_sections: Shape, axis: int = 0) -> list[Tensor]:
    """`split`, but the parts need not be equal: the first few may have one more element."""
    x = as_tensor("array_split", x)
    if np.ndim(checked_nesting("array_split", indices_or_sections)):
        return split(x, indices_or_sections, axis)
    count = integer("the number of sections", indices_or_sections, 1)
    check_part_count("array_split", count)
    size, longer = divmod(x.shape[normalize_axis("array_split", axis, x.ndim)], count)
    parts = np.arange(1, count)
    return split(x, (parts * size + np.minimum(parts, longer)).tolist(), axis)


@named
@rounded_once
def diff(
    x: TensorLike,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over. For booleans, whether the two differ.

    `prepend` and `append` are joined to the axis first.
    """
    x, n = as_tensor("diff", x), integer("n", n, 0)
    axis = normalize_axis("diff", axis, x.ndim)
    if n == 0:
        return +x
    if prepend is not None or append is not None:
        one_slice = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = promote("diff", *(part for part in (prepend, x, append) if part is not None))
        x = concat([part if part.ndim else broadcast_to(part, one_slice) for part in parts], axis)
    # Only a long loop is cut short, since an export must have the same ops at every size.
    if n > 16 and n >= x.shape[axis]:
        return x[along(axis, slice(0))]
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@named
def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running products along an axis, or of the flattened tensor. Integers give int64.

    Each is out of range only if its own value is, and the gradient is right at zeros.
    """
    x, axis = on_axis("cumprod", x, axis)
    if x._is_float:
        return RUNNING_PRODUCT(x, axis)
    return moveaxis(running_in_pairs(moveaxis(widened(x), axis, 0)), 0, axis)
