"""The rules for sorting and counting, and for the products of the groups that they make."""

import math
from typing import Any

import numpy as np
import torch

from .... import ops
from ....core.dispatch import Op
from ....core.tensor import Tensor
from ....core.typing import TensorSpec
from ....kernels.arrays.array import Array, empty, from_numpy
from ....kernels.launchers.elementwise import contiguous
from ....kernels.launchers.indexing import CHECKED, SKIPPED, gather
from ....kernels.launchers.sorting import order_shape, sorting_order
from ....kernels.launchers.views import narrow
from ....ops.shape.indexing import SCATTER_ADD, pick
from ..aten_rules import require, rule


def _unstable_order(
    x: Array, axis: int, descending: bool, count: int | None, is_sorted: bool, is_bfloat16: bool
) -> Array:
    """The indices of `topk`, or without a count of `sort`. Ties are left to PyTorch."""
    if x.storage.planned:
        return empty(order_shape(x, axis, count), np.int64)
    if count and is_sorted:
        order = sorting_order(x, axis, descending, min(count + 1, x.shape[axis]))
        first = gather(x, order, axis, True, CHECKED, "topk").numpy().swapaxes(0, axis)
        if (first[:-1] > first[1:] if descending else first[:-1] < first[1:]).all():
            return contiguous(narrow(order, axis, 0, count))
    values = torch.from_numpy(x.numpy().copy())
    values = values.bfloat16() if is_bfloat16 else values
    if count is None:
        return from_numpy(values.argsort(axis, descending).contiguous().numpy())
    return from_numpy(values.topk(count, axis, descending, is_sorted)[1].contiguous().numpy())


_UNSTABLE_ORDER = Op(
    "torch_order",
    _unstable_order,
    "x",
    "axis descending count is_sorted is_bfloat16",
    result_specs=lambda x, axis, _, count, *__: TensorSpec(
        order_shape(x, axis, count), np.dtype(np.int64)
    ),
    on_host=True,
    keeps_inputs=False,
)


def _with_values(x: Tensor, order: Tensor, axis: int) -> list[Tensor]:
    return [pick(x, order, axis % x.ndim, "sort"), order]


@rule("argsort.stable", takes="any")
def _argsort(x: Tensor, stable: bool | None, axis: int, descending: bool) -> Tensor:
    require(x.ndim, "a tensor without axes")
    if stable:
        return ops.argsort(x, axis, bool(descending))
    return _UNSTABLE_ORDER(x, axis % x.ndim, bool(descending), None, True, x.dtype == "bfloat16")


@rule("sort.stable", "keyword", "any")
def _sort(x: Tensor, stable: bool | None, axis: int, descending: bool, dtype: str) -> list[Tensor]:
    return _with_values(x, _argsort(x.astype(dtype), stable, axis, descending), axis)


rule("argsort", takes="any")(lambda x, *order: _argsort(x, False, *order))
rule("sort", "keyword", "any")(lambda x, axis, down, dtype: _sort(x, False, axis, down, dtype))
rule("msort", "keyword", "any")(lambda x, dtype: _sort(x, False, 0, False, dtype)[0])


@rule("topk", "keyword", "numbers")
def _top_k(
    x: Tensor, k: int, axis: int, largest: bool, is_sorted: bool, dtype: str
) -> list[Tensor]:
    require(x.ndim and 0 <= k <= x.shape[axis], "a tensor without axes, or too few elements")
    options = axis % x.ndim, bool(largest), k, bool(is_sorted), dtype == "bfloat16"
    return _with_values(x, _UNSTABLE_ORDER(x.astype(dtype), *options), axis)


@rule("median.dim", takes="numbers")
def _median(x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    """The lower of two middle elements, or else the first NaN."""
    require(x.ndim and x.size, "a tensor without axes or elements")
    order = ops.take(ops.argsort(x, axis), [(x.shape[axis] - 1) // 2], axis)
    if x._is_float:
        is_nan = ops.isnan(x)
        order = ops.where(ops.any(is_nan, axis, True), ops.argmax(is_nan, axis, True), order)
    return [each if keep else ops.squeeze(each, axis) for each in _with_values(x, order, axis)]


@rule("searchsorted.Tensor", takes="numbers")
def _search(
    edges: Tensor, x: Tensor, _: bool, right: bool, side: str | None = None, order: Any = None
) -> Tensor:
    """PyTorch's own bisection, so that it agrees even where the edges are out of order."""
    require(order is None and edges.dtype == x.dtype, "a sorter, or operands of different dtypes")
    require(side in (None, "right") or (side == "left" and not right), "this side")
    require(
        edges.ndim == 1 or (edges.ndim > 1 and edges.shape[:-1] == x.shape[:-1]), "these shapes"
    )
    edges, length = ops.stop_gradient(edges), edges.shape[-1]
    low, high = ops.zeros(x.shape, "int64"), ops.full(x.shape, length, "int64")
    for _step in range(length.bit_length()):
        middle = (low + high) >> 1
        look_up = ops.take if edges.ndim == 1 else ops.take_along_axis
        edge = look_up(edges, ops.minimum(middle, length - 1), -1)
        is_below = (edge > x if right or side == "right" else edge >= x) | (low == high)
        low, high = ops.where(is_below, low, middle + 1), ops.where(is_below, middle, high)
    return low


@rule("bucketize.Tensor", takes="numbers")
def _bucketize(x: Tensor, edges: Tensor, as_int32: bool, right: bool) -> Tensor:
    require(edges.ndim == 1, "boundaries that are not a vector")
    return _search(edges, x, as_int32, right)


@rule("histc", "keyword", differentiable=False)
def _histogram(x: Tensor, bins: int, low: float, high: float, dtype: str) -> Tensor:
    """A value's bin is rounded exactly as in PyTorch."""
    require(dtype != "bfloat16", "bfloat16")
    low, high = map(np.dtype(dtype).type, (low, high))
    require(bins > 0 and 0 < high - low < math.inf, "a range that is empty, infinite or not given")
    x = x.reshape(x.size)
    places = ops.minimum((x - float(low)) * bins / float(high - low), bins - 1)
    places = ops.where((x >= float(low)) & (x <= float(high)), places, -1).astype("int64")
    return SCATTER_ADD(None, places, ops.ones((), "int64"), (bins,), 0, False, SKIPPED, "histc")


@rule("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor, *options: object) -> Tensor:
    """The second name is the op that `transformers` calls in place of the first, when compiled."""
    require(x.ndim == 2 and weights.ndim == 3, "groups other than of rows")
    require(all(each is None for each in options), "a bias, or a dtype for the result")
    return ops.grouped_matmul(x, weights, ends)
