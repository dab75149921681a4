"""Reductions over the rows that share an id."""

from __future__ import annotations

import math

import numpy as np

from ...core.promotion import as_indices, as_tensor
from ...core.tensor import Tensor
from ...core.typing import Sizes, TensorLike
from ...kernels.launchers.indexing import REFUSED
from ..arguments import integer, named
from ..precision import rounded_once
from ..shape.creation import full
from ..shape.indexing import SCATTER_ADD, WRAP
from .reductions import widened


def _checked(x: TensorLike, ids: TensorLike, count: int) -> tuple[Tensor, Tensor, Sizes]:
    """The rows, their ids, and the shape of the result."""
    x, ids = as_tensor("segment", x), as_indices("segment", ids)
    if ids.ndim != 1 or ids.shape != x.shape[:1]:
        raise ValueError(f"ids of shape {ids.shape} are not one for each row of shape {x.shape}")
    return x, ids, (integer("count", count, 0), *x.shape[1:])


@named
def segment_sum(x: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """For each id below `count`, the sum of the rows of `x` that have it. Ids come in any order.

    Integers and booleans are summed as int64.
    """
    x, ids, shape = _checked(x, ids, count)
    return SCATTER_ADD(None, ids, widened(x), shape, 0, False, REFUSED, "segment_sum")


@named
@rounded_once
def segment_max(x: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """For each id below `count`, the maximum of the rows of `x` that have it.

    An id that no row has gets the dtype's lowest value, which is -inf for floats.
    """
    x, ids, shape = _checked(x, ids, count)
    lowest = -math.inf if x._is_float else x.dtype != bool and np.iinfo(x.dtype).min
    places = WRAP(ids, shape[0], REFUSED, "segment_max")
    return full(shape, lowest, x.dtype, device=x.device).at[places].max(x)
