"""Group normalisation on arrays, whose channels are axis 1."""

import math

import numpy as np

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous
from .reductions import total
from .views import permute, reshape, subscript

_GROUP_NORM = Kernel("group_norm", "group_norm")


def _run(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    g: Array | None,
    statistics: Array,
    eps: float,
) -> tuple[Array, Array]:
    """The result, in the memory layout of `x`, and the kernel's sums."""
    (batch, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
    is_last = x.strides[1] == 1 and channels > 1
    order = (0, *range(2, x.ndim), 1) if is_last else tuple(range(x.ndim))
    planes = (batch, pixels, channels, 1) if is_last else (batch, 1, channels, pixels)
    out = empty([x.shape[axis] for axis in order], x.dtype)
    images, upstream = (a and reshape(contiguous(permute(a, order)), planes) for a in (x, g))
    table, sums = empty((batch, 4, channels), x.dtype), empty((batch, 2, channels), np.float64)
    vectors = weight and contiguous(weight), bias and contiguous(bias)
    operands = reshape(out, planes), images, *vectors, upstream, statistics, table, sums
    _GROUP_NORM(*operands, eps=eps, op_name="group_norm" if g is None else "group_norm_grad")
    return permute(out, tuple(map(order.index, range(x.ndim)))), sums


def group_norm(
    x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array]:
    """The result for an input that is not empty, and the moments that its gradient reads."""
    statistics = empty((x.shape[0], groups, 3), x.dtype)
    return _run(x, weight, bias, None, statistics, eps)[0], statistics


def group_norm_grad(
    g: Array, x: Array, statistics: Array, weight: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """The gradients of x, the weight and the bias."""
    by_x, sums = _run(x, weight, None, g, contiguous(statistics), eps)
    sums = cast(total(sums, (0,), False), x.dtype)
    return by_x, subscript(sums, (1,)), subscript(sums, (0,))
