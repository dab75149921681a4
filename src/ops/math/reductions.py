"""Reductions over axes or over segments, running sums, and differences."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...core.batching import by_broadcasting, with_leading_axis
from ...core.device import CPU
from ...core.dispatch import Op
from ...core.op import ANY_ONE_DTYPE, BY_DECOMPOSITION, Primitive, with_activations
from ...core.placement import made_on
from ...core.promotion import (
    ASTYPE,
    as_float,
    as_indices,
    as_tensor,
    convert,
    default_dtype,
    promote,
)
from ...core.tensor import Tensor
from ...core.typing import Axes, Axis, Sizes, TensorLike
from ...kernels.arrays.array import Array, normalize_axis
from ...kernels.launchers import reductions as _reductions
from ...kernels.launchers import softmax as _softmax
from ...kernels.launchers.indexing import REFUSED
from ..arguments import along, distinct_axes, flag, integer, named
from ..basic import BROADCAST, CONCAT, FULL, PERMUTE, RESHAPE
from ..nn.activations import row_sums, softmax
from ..precision import rounded_once
from ..precision import widened as in_float32
from ..shape.creation import full
from ..shape.indexing import SCATTER_ADD, WRAP, on_axis
from ..shape.manipulation import broadcast_to, concat, flip, moveaxis
from ..shape.ranges import positions
from .arithmetic import widened
from .cumprod import PRODUCT_GRAD, product_in_ops
from .logic import as_bool, isinf, isnan, where

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cumsum",
    "cumulative_sum",
    "diff",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "segment_max",
    "segment_sum",
    "sum",
]


def with_kept_axes(reduced: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """A result, or its gradient, in a shape that broadcasts back to the input's."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return RESHAPE(reduced, tuple([1 if at in axes else n for at, n in enumerate(x.shape)]))


def reduced_count(x: Tensor, axes: Axes) -> int:
    shape = x.shape
    return math.prod([shape[axis] for axis in axes])


def axes_last(x: Tensor, axes: Axes) -> Tensor:
    """The reduced axes, merged into a last one."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    merged = (*(x.shape[axis] for axis in others), reduced_count(x, axes))
    return RESHAPE(PERMUTE(x, (*others, *axes)), merged)


def _spread(g: Tensor, abstract_x: Tensor, axes: Axes, divisor: float) -> Tensor:
    share = g if divisor == 1 or not abstract_x.size else in_float32(g) / divisor
    return BROADCAST(with_kept_axes(share, abstract_x, axes), abstract_x.shape)


def _share_among_ties(g: Tensor, out: Tensor, x: Tensor, axes: Axes) -> Tensor:
    chosen = (x == with_kept_axes(out, x, axes)) | isnan(x)
    return where(
        chosen, with_kept_axes(g, x, axes) / SUM(ASTYPE(chosen, x.dtype), axes, keepdims=True), 0
    )


def _product_in_ops(x: Tensor, axes: Axes, keep: bool) -> Tensor:
    factors = moveaxis(axes_last(widened(x), axes), -1, 0)
    if not len(factors):
        return in_reduced_shape(FULL(factors.shape[1:], 1, factors.dtype), x, axes, keep)
    product = product_in_ops(factors)
    return in_reduced_shape(product, x, axes, keep)


def _product_rule(g: Tensor, x: Tensor, axes: Axes) -> Tensor:
    if len(axes) == 1:
        return PRODUCT_GRAD(in_reduced_shape(g, x, axes, True), x, axes[0])
    order, factors = (*(at for at in range(x.ndim) if at not in axes), *axes), axes_last(x, axes)
    merged = PRODUCT_GRAD(RESHAPE(g, (*factors.shape[:-1], 1)), factors, factors.ndim - 1)
    apart = RESHAPE(merged, tuple(x.shape[axis] for axis in order))
    return PERMUTE(apart, tuple(map(order.index, range(x.ndim))))


def in_reduced_shape(result: Tensor, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    sizes = enumerate(x.shape)
    return RESHAPE(
        result, tuple(1 if at in axes else n for at, n in sizes if keep or at not in axes)
    )


def _shares(x: Tensor, total: Tensor) -> Tensor:
    """The softmax of `x`, whose logsumexp is `total`. Infinite maxima share the mass."""
    top = total[..., None]
    limit = where(x == top, convert("logsumexp", 0, x.dtype), -math.inf)
    return softmax(where(isinf(top), limit, x))


def _logsumexp_rule(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    is_short = x.device is CPU and 0 < x.shape[-1] <= _softmax.LONGEST_SHARED
    return g[..., None] * (_SHORT_SHARES(x) if is_short else _shares(x, out))


def _logsumexp_in_ops(x: Tensor) -> Tensor:
    if not x.size:
        return FULL(x.shape[:-1], -math.inf, x.dtype)
    top = max(x, -1, keepdims=True)
    top = where(isinf(top), 0, top)
    return (row_sums((x - top).exp()).log() + top)[..., 0]


def _position_in_ops(x: Tensor, axis: int, keepdims: bool, of_largest: bool) -> Tensor:
    best = (max if of_largest else min)(x, axis, keepdims=True)
    places = RESHAPE(positions(x.shape[axis]), (x.shape[axis], *[1] * (x.ndim - axis - 1)))
    return min(where((x == best) | isnan(x), places, x.shape[axis]), axis, keepdims)


def _sum_in_ops(x: Tensor, axes: Axes, keepdims: bool, divisor: float) -> Tensor:
    total = SUM(widened(x), axes, keepdims=True)
    return in_reduced_shape(total if divisor == 1 else total / divisor, x, axes, keepdims)


def _is_wide(x: Array) -> bool:
    """A device sums only floats and int64, so narrower integers are converted first."""
    return x.dtype.name in ("float32", "float64", "int64")


def _extreme(name: str, cpu: Callable[..., Array]) -> Op:
    def with_axes_kept(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return in_reduced_shape(op(x, axes, keepdims=True), x, axes, keepdims)

    op = Op(
        name,
        cpu,
        "x",
        "axes keepdims",
        vjp=[_share_among_ties],
        decomposition=with_axes_kept,
        primitive=Primitive(name, lambda x, axes, keepdims: {"axis": axes} if keepdims else None),
        batch=with_leading_axis,
    )
    return op


SUM: Op = Op(
    "sum",
    _reductions.total,
    "x",
    "axes keepdims divisor",
    defaults={"keepdims": False, "divisor": 1},
    vjp=[_spread],
    jvp="linear",
    decomposition=_sum_in_ops,
    dtypes=with_activations("x", dtype=[0], base=ANY_ONE_DTYPE),
    primitive=Primitive(
        "sum",
        lambda x, axes, keepdims, divisor: (
            {"axis": axes} if keepdims and divisor == 1 and _is_wide(x) else None
        ),
    ),
    batch=with_leading_axis,
)
_MAX, _MIN = _extreme("max", _reductions.largest), _extreme("min", _reductions.smallest)
_PROD = Op(
    "prod",
    _reductions.product,
    "x",
    "axes keepdims",
    vjp=[_product_rule],
    decomposition=_product_in_ops,
    batch=with_leading_axis,
)
_LOGSUMEXP = Op(
    "logsumexp",
    _softmax.logsumexp,
    vjp=[_logsumexp_rule],
    decomposition=_logsumexp_in_ops,
    batch=by_broadcasting,
)
_SHORT_SHARES = Op(
    "logsumexp_grad",
    _softmax.shares,
    vjp=BY_DECOMPOSITION,
    decomposition=lambda x: _shares(x, _LOGSUMEXP(x)),
    batch=by_broadcasting,
)
_POSITION = Op(
    "argmax",
    _reductions.position,
    "x",
    "axis keepdims of_largest",
    decomposition=_position_in_ops,
    batch=with_leading_axis,
)
_RUNNING_SUM: Op = Op(
    "cumulative_sum",
    _reductions.running_sum,
    "x",
    "axis",
    vjp=[lambda g, axis: flip(_RUNNING_SUM(flip(g, axis), axis), axis)],
    jvp="linear",
    decomposition=lambda x, axis: _RUNNING_SUM(widened(x), axis),
    primitive=Primitive("cumulative_sum", lambda x, axis: {"axis": axis} if _is_wide(x) else None),
    batch=with_leading_axis,
)


def sum(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The sum over the given axes, or over all. Integers and booleans are summed as int64."""
    x = as_tensor("sum", x)
    return SUM(x, distinct_axes("sum", axis, x.ndim), flag("sum: keepdims", keepdims), 1)


def mean(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The mean. That of no elements is NaN."""
    given = as_tensor("mean", x)
    axes, keepdims = distinct_axes("mean", axis, given.ndim), flag("mean: keepdims", keepdims)
    if not given._is_float and given.dtype != np.int64:  # their sum is exact, and needs no copy
        exact = ASTYPE(SUM(given, axes, keepdims, 1), np.dtype(np.float64))
        return ASTYPE(exact / reduced_count(given, axes), default_dtype())
    x = given if given._is_float else as_float("mean", x)
    return SUM(x, axes, keepdims, reduced_count(x, axes))


def max(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient evenly."""
    x = as_tensor("max", x)
    return _MAX(x, distinct_axes("max", axis, x.ndim), flag("max: keepdims", keepdims))


def min(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient evenly."""
    x = as_tensor("min", x)
    return _MIN(x, distinct_axes("min", axis, x.ndim), flag("min: keepdims", keepdims))


def prod(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The product. It is out of range only if the result is, and its gradient is right at zeros."""
    x = as_tensor("prod", x)
    return _PROD(x, distinct_axes("prod", axis, x.ndim), flag("prod: keepdims", keepdims))


def logsumexp(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    x = as_float("logsumexp", x)
    axes = distinct_axes("logsumexp", axis, x.ndim)
    keepdims = flag("logsumexp: keepdims", keepdims)
    return in_reduced_shape(_LOGSUMEXP(axes_last(x, axes)), x, axes, keepdims)


def cumulative_sum(
    x: TensorLike, axis: int | None = None, *, include_initial: bool = False
) -> Tensor:
    """Running sums along an axis, which only a vector may leave unnamed."""
    x = as_tensor("cumulative_sum", x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"cumulative_sum: name an axis of shape {x.shape}")
    x = x if x.ndim else RESHAPE(x, (1,))
    axis = normalize_axis("cumulative_sum", axis or 0, x.ndim)
    if include_initial:
        x = CONCAT(FULL((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 0, x.dtype), x, axis)
    return _RUNNING_SUM(x, axis)


def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or of the flattened tensor."""
    x = as_tensor("cumsum", x)
    return _RUNNING_SUM(*on_axis("cumsum", x if x.ndim else RESHAPE(x, (1,)), axis))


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


def _position(name: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    x, of_largest = as_tensor(name, x), name == "argmax"
    keepdims = flag(f"{name}: keepdims", keepdims)
    if axis is not None:
        return _POSITION(x, normalize_axis(name, axis, x.ndim), keepdims, of_largest)
    found = _POSITION(RESHAPE(x, (x.size,)), 0, False, of_largest)
    return RESHAPE(found, (1,) * x.ndim) if keepdims else found


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, or of the first NaN."""
    return _position("argmax", x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, or of the first NaN."""
    return _position("argmin", x, axis, keepdims)


def _truth(name: str, x: TensorLike, axis: Axis, keepdims: bool) -> Tensor:
    x = as_bool(name, x)
    axes, keepdims = distinct_axes(name, axis, x.ndim), flag(f"{name}: keepdims", keepdims)
    if x.size == 0:
        answers = made_on(x.device, FULL, axes_last(x, axes).shape[:-1], name == "all", x.dtype)
        return in_reduced_shape(answers, x, axes, keepdims)
    return (_MIN if name == "all" else _MAX)(x, axes, keepdims)


def all(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true or not zero."""
    return _truth("all", x, axis, keepdims)


def any(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true or not zero."""
    return _truth("any", x, axis, keepdims)


def _checked_segments(x: TensorLike, ids: TensorLike, count: int) -> tuple[Tensor, Tensor, Sizes]:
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
    x, ids, shape = _checked_segments(x, ids, count)
    return SCATTER_ADD(None, ids, widened(x), shape, 0, False, REFUSED, "segment_sum")


@named
@rounded_once
def segment_max(x: TensorLike, ids: TensorLike, count: int) -> Tensor:
    """For each id below `count`, the maximum of the rows of `x` that have it.

    An id that no row has gets the dtype's lowest value, which is -inf for floats.
    """
    x, ids, shape = _checked_segments(x, ids, count)
    lowest = -math.inf if x._is_float else x.dtype != bool and np.iinfo(x.dtype).min
    places = WRAP(ids, shape[0], REFUSED, "segment_max")
    return full(shape, lowest, x.dtype, device=x.device).at[places].max(x)
