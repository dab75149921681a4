"""Layer and RMS normalisation on arrays. With float32, any of those may be bfloat16."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import Formula, cast, contiguous
from .reductions import total
from .views import reshape, subscript

_NORMALIZE = Kernel("norms", "normalize", takes_bfloat16=True)
_NORMALIZE_GRAD = Kernel("norms", "normalize_grad", takes_bfloat16=True)
_FLOAT32 = np.dtype(np.float32)
_ADD = Formula("add", 2)


def sums_dtype(x: Array) -> np.dtype[np.generic]:
    """The dtype that a float array's elements are computed in."""
    return _FLOAT32 if (own := x.dtype).itemsize == 2 else own


def dense_rows(x: Array) -> Array:
    rows = reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return rows if rows.strides[1] == 1 else contiguous(rows)


def _partial_sums(rows: Array, dtype: DTypeLike) -> Array:
    """Room for two sums of each column from each chunk of rows. The shape alone sets the chunks."""
    count, columns = rows.shape
    chunks = max(1, min(count // 8, rows.size // 16384, max(64, count // 128)))
    return empty((chunks, 2, columns), dtype)


def _joined(partial: Array) -> tuple[Array, Array]:
    sums = total(partial, (0,), False)
    return subscript(sums, (0,)), subscript(sums, (1,))


def normalize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    centered: bool,
    eps: float,
    dtype: DTypeLike | None = None,
) -> Array:
    """Over the last axis: layer normalisation, or RMS normalisation if not `centered`."""
    out, wide = empty(x.shape, x.dtype if dtype is None else dtype), sums_dtype(x)
    vectors = weight and contiguous(cast(weight, wide)), bias and contiguous(cast(bias, wide))
    name = "layer_norm" if centered else "rms_norm"
    _NORMALIZE(dense_rows(out), dense_rows(x), *vectors, centered=centered, eps=eps, op_name=name)
    return out


def normalize_grad(
    g: Array,
    x: Array,
    weight: Array | None,
    centered: bool,
    eps: float,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias. Only the first is rounded, if `dtype` asks."""
    return add_normalize_grad(None, g, x, weight, centered, eps, dtype)


def add_normalize_grad(
    addend: Array | None,
    g: Array,
    x: Array,
    weight: Array | None,
    centered: bool,
    eps: float,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]:
    """The same, with an array of x's shape added to its gradient."""
    rows, wide = dense_rows(x), sums_dtype(x)
    dtype = wide if dtype is None else np.dtype(dtype)
    if addend and addend.donated and addend.contiguous and addend.dtype.itemsize == dtype.itemsize:
        out, addend.donated = addend, False
    else:
        out = empty(x.shape, dtype)
    partial, weight = _partial_sums(rows, wide), weight and contiguous(cast(weight, wide))
    operands = (
        dense_rows(out),
        partial,
        dense_rows(g),
        rows,
        weight,
        addend and dense_rows(addend),
    )
    name = "layer_norm_grad" if centered else "rms_norm_grad"
    _NORMALIZE_GRAD(*operands, centered=centered, eps=eps, op_name=name)
    return out, *_joined(partial)


def _sum(first: Array, *others: Array | None) -> Array:
    for term in filter(None, others):
        first = _ADD(cast(first, sums_dtype(first)), cast(term, sums_dtype(term)))
    return first


def normalize_sum(
    x: Array,
    branch: Array,
    weight: Array | None,
    bias: Array | None,
    centered: bool,
    eps: float,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """The norm of `x + branch`, and that sum, which is never rounded."""
    whole = _sum(x, branch)
    return normalize(whole, weight, bias, centered, eps, dtype), whole


def normalize_grad_of_sum(
    addend: Array | None,
    g: Array,
    second: Array | None,
    third: Array | None,
    x: Array,
    weight: Array | None,
    centered: bool,
    eps: float,
    sums: int,
    copies: bool,
    dtype: DTypeLike | None = None,
    copy_dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    """The gradient of x twice, and then the first `sums` of the weight's and the bias's.

    The second has a dtype of its own only if it `copies`.
    """
    by_x, *totals = add_normalize_grad(addend, _sum(g, second, third), x, weight, centered, eps)
    out = by_x if dtype is None else cast(by_x, dtype)
    copy = cast(by_x, copy_dtype) if copies and copy_dtype is not None else out
    return out, copy, *totals[:sums]
