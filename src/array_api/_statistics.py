"""The standard's reductions, running totals and differences."""

from __future__ import annotations

from collections.abc import Callable

from numpy.typing import DTypeLike

from .. import ops
from .._public import export_functions
from ..core.promotion import as_tensor
from ..core.tensor import Tensor
from ..core.typing import Axis, TensorLike
from ..kernels.arrays.array import normalize_axis
from ..ops.arguments import named
from ._wrapping import reduction

all = reduction(ops.all)
any = reduction(ops.any)
max = reduction(ops.max)
mean = reduction(ops.mean)
min = reduction(ops.min)


def _in_dtype(dtype: DTypeLike | None, x: TensorLike, op: Callable[[TensorLike], Tensor]) -> Tensor:
    """Our ops widen integers to int64. Cut back, that wraps around as `dtype` would have."""
    return op(x) if dtype is None else op(ops.astype(x, dtype)).astype(dtype)


@named
def sum(
    x: TensorLike, /, *, axis: Axis = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The sum. Without `dtype`, integers and booleans are summed as int64."""
    return _in_dtype(dtype, x, lambda terms: ops.sum(terms, axis, keepdims))


@named
def prod(
    x: TensorLike, /, *, axis: Axis = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> Tensor:
    """The product. Without `dtype`, integers and booleans are multiplied as int64."""
    return _in_dtype(dtype, x, lambda factors: ops.prod(factors, axis, keepdims))


def var(
    x: TensorLike, /, *, axis: Axis = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance, divided by the count less `correction`."""
    return ops.var(x, axis, keepdims, correction=correction)


def std(
    x: TensorLike, /, *, axis: Axis = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The standard deviation, with the arguments of `var`."""
    return ops.std(x, axis, keepdims, correction=correction)


@named
def count_nonzero(x: TensorLike, /, *, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """How many elements are true or not zero."""
    return ops.sum(ops.astype(x, bool), axis, keepdims)


@named
def cumulative_sum(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running sums along an axis, which only a vector may leave unnamed."""
    return _in_dtype(
        dtype, x, lambda terms: ops.cumulative_sum(terms, axis, include_initial=include_initial)
    )


@named
def cumulative_prod(
    x: TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running products along an axis, which only a vector may leave unnamed."""
    x = as_tensor("cumulative_prod", x) if dtype is None else ops.astype(x, dtype)
    if axis is None and x.ndim > 1:
        raise ValueError(f"name an axis of shape {x.shape}")
    x = x if x.ndim else ops.reshape(x, 1)
    along = normalize_axis("cumulative_prod", axis or 0, x.ndim)
    if include_initial:
        first = ops.ones((*x.shape[:along], 1, *x.shape[along + 1 :]), x.dtype, device=x.device)
        x = ops.concat([first, x], along)
    return _in_dtype(dtype, x, lambda factors: ops.cumprod(factors, along))


def diff(
    x: TensorLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Each element less the one before it, `n` times over."""
    return ops.diff(x, n, axis, prepend, append)


export_functions(globals())
