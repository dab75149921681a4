"""Embeddings that are pooled over bags of ids. A plan stores no row for each id of a sum."""

from __future__ import annotations

import math

from ...core.promotion import as_float, as_indices, convert
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers.indexing import REFUSED
from ..arguments import named
from ..basic import CONCAT
from ..math.arithmetic import maximum
from ..math.logic import CHECK_RANGE, isnan, where
from ..math.reductions import argmax, cumulative_sum
from ..shape.creation import arange, full, stop_gradient, zeros
from ..shape.indexing import GATHER, SCATTER_ADD, pick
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


def _pooled(rows: Tensor, bags: Tensor, count: int, mode: str) -> Tensor:
    if mode == "max":
        return _largest(rows, bags, count)
    total = SCATTER_ADD(None, bags, rows, (count, rows.shape[1]), 0, False, REFUSED, _NAME)
    if mode == "sum":
        return total
    sizes = zeros((count, 1), "int64", device=bags.device).at[bags].add(1)
    return total / maximum(sizes, 1).astype(total.dtype)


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
    if sparse:
        rows = EMBEDDING(weight, flat, padding, True)
    else:
        rows = GATHER(weight, flat, 0, False, REFUSED, _NAME)
    rows = rows.astype("float32") if dtype == "bfloat16" else rows  # so that it is rounded once
    if per_sample_weights is not None:
        factors = convert(_NAME, per_sample_weights, rows.dtype)
        if mode != "sum" or factors.shape != ids.shape:
            raise ValueError("per_sample_weights need mode 'sum', and the ids' shape")
        rows = rows * factors.reshape(ids.size, 1)
    if mode == "max" and offsets is None and padding is None and ids.shape[1]:
        rows = rows.reshape(*ids.shape, rows.shape[1])
        return pick(rows, argmax(rows, 1, keepdims=True), 1, _NAME)[:, 0].astype(dtype)
    if offsets is None:
        bags, count = repeat(arange(ids.shape[0], device=ids.device), ids.shape[1]), ids.shape[0]
    else:
        starts = as_indices(_NAME, offsets)
        bags, count = _bags_at(starts, ids.size), starts.size - bool(include_last_offset)
    if padding is None and not include_last_offset:
        return _pooled(rows, bags, count, mode).astype(dtype)
    # The ids that are left out go in one more bag, which is thrown away.
    bags = bags if padding is None else where(flat == padding, count, bags)
    return _pooled(rows, bags, count + 1, mode)[:count].astype(dtype)
