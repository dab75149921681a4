"""Sorting, the largest elements, and the median."""

from __future__ import annotations

import math

import numpy as np

from ...core.batching import one_by_one, with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import as_float
from ...core.tensor import Tensor
from ...core.typing import Axis, TensorLike, TensorSpec
from ...kernels.arrays.array import Array
from ...kernels.launchers import sorting as _sorting
from ..arguments import distinct_axes, flag, integer, named
from ..basic import BROADCAST, RESHAPE
from ..precision import rounded_once
from ..shape.creation import stop_gradient
from ..shape.indexing import on_axis, pick
from ..shape.manipulation import PAD, moveaxis
from ..shape.ranges import positions
from . import reductions
from .logic import isnan, where

__all__ = ["argsort", "median", "sort", "top_k"]


def _order_in_ops(x: Tensor, axis: int, descending: bool, count: int | None) -> Tensor:
    """A bitonic network, with ties broken by place. Padding comes after every real element."""
    values, length = moveaxis(x, axis, -1), x.shape[axis]
    width = 1 << max(length - 1, 0).bit_length()
    values = PAD(values, (*[(0, 0)] * (x.ndim - 1), (0, width - length)), 0)
    shape, size = values.shape, 2
    order = BROADCAST(positions(width), shape)
    while size <= width and x.size:
        gap = size // 2
        while gap:
            pairs = (values.size // (2 * gap), 2, gap)
            low, high = RESHAPE(values, pairs), RESHAPE(order, pairs)
            a, b, i, j = low[:, :1], low[:, 1:], high[:, :1], high[:, 1:]
            tied = (a == b) | (isnan(a) & isnan(b))
            after = ((b > a) | isnan(b)) if descending else ((a > b) | isnan(a))
            after = where(tied | (i >= length) | (j >= length), i > j, after)
            runs = positions(pairs[0])[:, None, None] * (2 * gap) % width // size
            swap = after != (runs % 2 == 1)
            values, order = where(swap, low[:, ::-1], low), where(swap, high[:, ::-1], high)
            gap //= 2
        size *= 2
    return moveaxis(RESHAPE(order, shape)[..., : length if count is None else count], -1, axis)


def _order_spec(x: Array, axis: int, descending: bool, count: int | None) -> TensorSpec:
    return TensorSpec(_sorting.order_shape(x, axis, count), np.dtype(np.int64))


_ORDER = Op(
    "argsort",
    _sorting.sorting_order,
    "x",
    "axis descending count",
    defaults={"count": None},
    decomposition=_order_in_ops,
    result_specs=_order_spec,
    on_host=True,
    batch=with_leading_axis,
)
_SORT = Op(
    "sort",
    _sorting.sorted_values,
    "x",
    "axis descending",
    vjp=BY_DECOMPOSITION,
    decomposition=lambda x, axis, descending: pick(x, _ORDER(x, axis, descending), axis, "sort"),
    result_specs=lambda x, axis, descending: TensorSpec(x.shape, x.dtype),
    on_host=True,
    batch=with_leading_axis,
)
_ORDER_EVEN_KEYS = Op(
    "order_even_keys",
    _sorting.order_even_keys,
    "keys",
    decomposition=lambda keys: _ORDER(keys, 0, False),
    batch=one_by_one,
)


def order_random_keys(keys: Tensor) -> Tensor:
    """`argsort` of a vector that was drawn evenly from all int64, which buckets sort faster."""
    return _ORDER_EVEN_KEYS(keys) if keys.size <= _sorting.MOST_EVEN_KEYS else argsort(keys)


def argsort(x: TensorLike, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The indices that sort an axis. Equal elements keep their order, and NaN counts as largest."""
    return _ORDER(*on_axis("argsort", x, axis), flag("argsort: descending", descending))


def sort(x: TensorLike, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Sort along an axis. NaN counts as largest."""
    return _SORT(*on_axis("sort", x, axis), flag("sort: descending", descending))


@named
def top_k(x: TensorLike, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along an axis, in order, and their indices."""
    x, axis = on_axis("top_k", x, axis)
    if integer("k", k, 0) > x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of shape {x.shape} is shorter")
    indices = _ORDER(x, axis, bool(largest), int(k))
    return pick(x, indices, axis, "top_k"), indices


@named
@rounded_once
def median(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two. It is NaN if any element is.

    Ties share the gradient evenly.
    """
    x = as_float("median", x)
    axes, keepdims = distinct_axes("median", axis, x.ndim), flag("keepdims", keepdims)
    count = reductions.reduced_count(x, axes)
    if not count:
        return reductions.mean(x, axes, keepdims)
    rows = reductions.axes_last(x, axes)
    middles = sort(stop_gradient(rows))[..., (count - 1) // 2 : count // 2 + 1, None]
    # Each is found again as a maximum, which keeps a NaN, and needs no argsort for its gradient.
    rows = rows[..., None, :]
    found = reductions.max(where(rows > middles, -math.inf, rows), -1)
    return reductions.in_reduced_shape(reductions.mean(found, -1), x, axes, keepdims)
