"""The standard's searching, sorting and set functions.

Where the shape of a result depends on values, NumPy finds the indices on the host. So those
functions cannot be replayed, just as `x[mask]` cannot.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import ops
from .._public import export_functions
from ..core.dispatch import read
from ..core.promotion import as_indices, as_tensor, promote
from ..core.tensor import Tensor
from ..core.typing import NumpyArray, TensorLike
from ..kernels.arrays.array import is_bfloat16
from ..ops.arguments import named
from ..ops.conversion import tensor
from ._wrapping import reduction


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


argmax = reduction(ops.argmax)
argmin = reduction(ops.argmin)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return ops.where(condition, x1, x2)


def sort(
    x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Sort along an axis. It is always stable."""
    return ops.sort(x, axis, descending)


def argsort(
    x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort an axis. Equal elements always keep their order."""
    return ops.argsort(x, axis, descending)


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """`a < b` in the order of `sort`, where NaN is largest."""
    return (a < b) | (ops.isnan(b) & ~ops.isnan(a)) if a._is_float else a < b


@named
def searchsorted(
    x1: TensorLike, x2: TensorLike, /, *, side: str = "left", sorter: TensorLike | None = None
) -> Tensor:
    """Where each element of `x2` would go in the vector `x1`, sorted already or by `sorter`."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    table, wanted = map(ops.stop_gradient, promote("searchsorted", x1, x2))
    if table.ndim != 1:
        raise ValueError(f"expected a vector to search in, not shape {table.shape}")
    if sorter is not None:
        if (order := as_indices("searchsorted", sorter)).shape != table.shape:
            raise ValueError(f"a sorter of shape {order.shape} does not fit shape {table.shape}")
        table = ops.take(table, order)
    # A binary search in ops, so that it traces. The answer is at most `room` past `low`.
    low, room = ops.zeros_like(wanted, "int64"), table.size
    while room:
        step = (room + 1) // 2
        probe = ops.take(table, low + (step - 1))
        is_beyond = _precedes(probe, wanted) if side == "left" else ~_precedes(wanted, probe)
        low, room = ops.where(is_beyond, low + step, low), room - step
    return low


def _beside(x: Tensor, indices: NumpyArray) -> Tensor:
    return tensor(indices, "int64", x.device)


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are true or not zero."""
    x = as_tensor("nonzero", x)
    if not x.ndim:
        raise ValueError("nonzero: a tensor with no axes has no indices")
    return tuple([_beside(x, each) for each in np.nonzero(read(x, "nonzero").numpy())])


def _unique(name: str, x: TensorLike) -> UniqueAllResult:
    x = as_tensor(name, x)
    values = read(x, name).numpy()
    if is_bfloat16(x.dtype):  # NumPy does not sort the NaN of bfloat16
        values = values.astype(np.float32)
    _, first, inverse, counts = np.unique(values, True, True, True, equal_nan=False)
    indices = _beside(x, first)
    inverse_indices = _beside(x, inverse.reshape(x.shape))
    return UniqueAllResult(ops.take(x, indices), indices, inverse_indices, _beside(x, counts))


def unique_all(x: TensorLike, /) -> UniqueAllResult:
    """The distinct values, where each first occurs, which one each element is, and their counts."""
    return _unique("unique_all", x)


def unique_counts(x: TensorLike, /) -> UniqueCountsResult:
    """The distinct values, and how often each occurs."""
    found = _unique("unique_counts", x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: TensorLike, /) -> UniqueInverseResult:
    """The distinct values, and which of them each element is."""
    found = _unique("unique_inverse", x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: TensorLike, /) -> Tensor:
    """The distinct values, in order. Each one's gradient goes to its first occurrence."""
    return _unique("unique_values", x).values


export_functions(globals())
