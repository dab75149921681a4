"""Embeddings that are pooled over bags of ids."""

from __future__ import annotations

import math

import numpy as np

from ...core.device import CPU
from ...core.promotion import as_float, as_indices, convert
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.arrays.array import promote_types
from ...kernels.launchers.indexing import REFUSED
from ..arguments import named
from ..basic import CONCAT
from ..host import is_exporting
from ..linalg.sparse_products import NARROWEST_ROW, SPARSE_PRODUCT
from ..math.arithmetic import maximum
from ..math.logic import CHECK_RANGE, isnan, where
from ..math.reductions import argmax, cumulative_sum
from ..precision import widened
from ..shape.creation import arange, full, stop_gradient, zeros
from ..shape.indexing import GATHER, SCATTER_ADD, WRAP, pick
from ..shape.manipulation import broadcast_to, repeat
from .embedding import EMBEDDING, padding_row

__all__ = ["embedding_bag"]

_NAME = "embedding_bag"
MODES = "sum", "mean", "max"


def _bags_at(starts: Tensor, size: int) -> Tensor:
    """The bag of each of so many ids."""
    if starts.ndim != 1 or not starts.size:
        raise ValueError(f"offsets must be a vector, got shape {starts.shape}")
    sizes = CONCAT(starts[1:], full((1,), size, "int64", device=starts.device), 0) - starts
    CHECK_RANGE(starts[:1], 0, 0, _NAME, "the first offset must be 0")
    CHECK_RANGE(sizes, 0, math.inf, _NAME, "offsets must rise, up to the number of ids")
    marks = zeros(size + 1, "int64", device=starts.device).at[starts[1:]].add(1)
    return cumulative_sum(marks[:-1])


def _largest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Of equal values, a bag's first gets the gradient. An empty bag picks a new row of zeros."""
    shape, values, place = (count, rows.shape[1]), stop_gradient(rows), rows.device
    peaks = full(shape, -math.inf, rows.dtype, device=place).at[bags].max(values)
    is_peak = (values == peaks[bags]) | isnan(values)
    none = full((), 0, "int64", device=place) + bags.size
    numbers = where(is_peak, arange(bags.size, device=place)[:, None], none)
    first = broadcast_to(none, shape).at[bags].min(numbers)
    return pick(CONCAT(rows, zeros((1, shape[1]), rows.dtype, device=place), 0), first, 0, _NAME)


def _sums_in_place(weight: Tensor) -> bool:
    """Whether rows can be added straight from the table, with no copy of one for each id."""
    is_plain = weight.device is CPU and weight.dtype != "bfloat16" and not is_exporting()
    return is_plain and weight.shape[1] >= NARROWEST_ROW


@named
def embedding_bag(
    ids: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    """The "mean", "sum" or "max" of the rows of `weight` for each bag of ids, or zeros if empty.

    `ids` is a matrix with a bag in each row, or a vector whose bags start at `offsets`. With
    `include_last_offset`, the last offset only ends a bag. Ids equal to `padding_idx` are left out.
    A sum may have a factor for each id, in `per_sample_weights`. `sparse` is as for `embedding`.
    """
    ids, weight = as_indices(_NAME, ids), as_float(_NAME, weight)
    if mode not in MODES:
        raise ValueError(f"mode must be 'mean', 'sum' or 'max', got {mode!r}")
    if ids.ndim != (2 if offsets is None else 1):
        raise ValueError(f"expected a matrix of ids, or a vector and offsets, got {ids.shape}")
    dtype, flat = weight.dtype, ids.reshape(ids.size)
    padding = padding_row(weight, padding_idx)
    factors = None
    if per_sample_weights is not None:
        factors = convert(_NAME, per_sample_weights, promote_types(dtype, np.float32))
        if mode != "sum" or factors.shape != ids.shape:
            raise ValueError("per_sample_weights need mode 'sum', and the ids' shape")
        factors = factors.reshape(ids.size, 1)

    def looked_up() -> Tensor:
        if sparse:
            rows = EMBEDDING(weight, flat, padding, True)
        else:
            rows = GATHER(weight, flat, 0, False, REFUSED, _NAME)
        rows = widened(rows)  # so that it is rounded once
        return rows if factors is None else rows * factors

    def pooled(bags: Tensor, count: int) -> Tensor:
        if mode == "max":
            return _largest(looked_up(), bags, count)
        if factors is None and not sparse and ids.size and _sums_in_place(weight):
            sources = WRAP(flat, len(weight), REFUSED, _NAME)
            total = SPARSE_PRODUCT(None, weight, bags, sources, None, count, _NAME)
        else:
            shape = count, weight.shape[1]
            total = SCATTER_ADD(None, bags, looked_up(), shape, 0, False, REFUSED, _NAME)
        if mode == "sum":
            return total
        if offsets is None and padding is None and not is_exporting():
            return total / max(ids.shape[1], 1)
        sizes = zeros((count, 1), "int64", device=bags.device).at[bags].add(1)
        return total / maximum(sizes, 1).astype(total.dtype)

    if mode == "max" and offsets is None and padding is None and ids.shape[1]:
        rows = looked_up().reshape(*ids.shape, weight.shape[1])
        return pick(rows, argmax(rows, 1, keepdims=True), 1, _NAME)[:, 0].astype(dtype)
    if offsets is None:
        bags, count = repeat(arange(ids.shape[0], device=ids.device), ids.shape[1]), ids.shape[0]
    else:
        starts = as_indices(_NAME, offsets)
        bags, count = _bags_at(starts, ids.size), starts.size - bool(include_last_offset)
    if padding is None and not include_last_offset:
        return pooled(bags, count).astype(dtype)
    # The ids that are left out go in one more bag, which is thrown away.
    bags = bags if padding is None else where(flat == padding, count, bags)
    return pooled(bags, count + 1)[:count].astype(dtype)
