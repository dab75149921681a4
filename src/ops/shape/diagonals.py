"""The diagonals and triangles of matrices."""

from __future__ import annotations

import numpy as np

from ...core.placement import made_on
from ...core.promotion import as_tensor
from ...core.tensor import Tensor
from ...core.typing import Sizes, TensorLike
from ..arguments import integer, named
from ..basic import BROADCAST, FULL, RESHAPE
from ..math.logic import where
from ..remembering import remembered
from .manipulation import moveaxis
from .ranges import DIAGONALS
from .slicing import SUBSCRIPT
from .updates import SET_SUBSCRIPT

__all__ = ["diag", "trace", "tril", "triu"]


def matrices(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"expected at least two axes, not shape {x.shape}")
    return x


@remembered
def _diagonal_in_rows(shape: Sizes, offset: int) -> tuple[Sizes, slice]:
    """The shape that has each matrix as one row, and the diagonal's places in such a row."""
    *batch, rows, columns = shape
    row, column = min(max(-offset, 0), rows), min(max(offset, 0), columns)
    start, length = row * columns + column, min(rows - row, columns - column)
    return (*batch, rows * columns), slice(start, start + length * (columns + 1), columns + 1)


def diagonal_of(x: Tensor, offset: int) -> Tensor:
    """The diagonal that lies `offset` above the main one, of each matrix in the last two axes."""
    flat, places = _diagonal_in_rows(x.shape, offset)
    return SUBSCRIPT(RESHAPE(x, flat), (..., places))


@named
def diag(x: TensorLike, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix, or a square matrix with a vector there and zeros elsewhere."""
    x, k = as_tensor("diag", x), integer("k", k)
    if x.ndim not in (1, 2):
        raise ValueError(f"expected a vector or a matrix, not shape {x.shape}")
    if x.ndim == 2:
        return diagonal_of(x, k)
    side, start = x.size + abs(k), k if k >= 0 else -k * (x.size - k)
    places = slice(start, start + x.size * (side + 1), side + 1)
    blank = BROADCAST(made_on(x.device, FULL, (), 0, x.dtype), (side * side,))
    return RESHAPE(SET_SUBSCRIPT(blank, x, (places,)), (side, side))


@named
def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum along a diagonal of two axes, which by default are the first two, as in NumPy."""
    x = matrices(as_tensor("trace", x))
    return diagonal_of(moveaxis(x, (axis1, axis2), (-2, -1)), integer("offset", offset)).sum(-1)


def _band(x: TensorLike, low: int | None, high: int | None) -> Tensor:
    x = matrices(as_tensor("tril", x))
    rows, columns = x.shape[-2:]
    ends = -rows if low is None else low, columns if high is None else high
    return where(made_on(x.device, DIAGONALS, rows, columns, *ends, np.dtype(bool)), x, False)


@named
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """Zero what lies above diagonal `k` of each matrix."""
    return _band(x, None, integer("k", k) + 1)


@named
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """Zero what lies below diagonal `k` of each matrix."""
    return _band(x, integer("k", k), None)
