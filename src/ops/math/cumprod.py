"""Products along an axis, which overflow or underflow only if the result does.

The CPU has kernels for them and their gradients. Other devices, and higher derivatives, use the
decompositions here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import ASTYPE
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers.reductions import product_grad, running_product
from ..arguments import named
from ..shape.creation import ones_like, stop_gradient
from ..shape.indexing import on_axis
from ..shape.manipulation import concat, moveaxis, reshape, stack
from .arithmetic import abs, clip, floor, widened
from .logic import where

__all__ = ["cumprod"]

_LARGEST_POWER = 2040  # of two. Half of it is in float64's range


class _Balanced(NamedTuple):
    """Factors along the first axis, scaled so that all their running products are near one."""

    factors: Tensor  # in float64, where rounding errors do not add up
    exponents: Tensor  # the power of two that each has been divided by
    totals: Tensor  # the running sums of those


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    exponent = clip(exponent, -_LARGEST_POWER, _LARGEST_POWER)
    half = floor(exponent / 2)
    return x * 2.0**half * 2.0 ** (exponent - half)


def _balanced(x: Tensor) -> _Balanced:
    wide = ASTYPE(x, np.dtype(np.float64))
    sizes = abs(stop_gradient(wide))
    logarithms = where((sizes > 0) & (sizes < math.inf), sizes, 1).log()
    totals = floor(logarithms.cumsum(0) / math.log(2))
    exponents = concat([totals[:1], totals[1:] - totals[:-1]])
    return _Balanced(_times_power_of_two(wide, -exponents), exponents, totals)


def _interleaved(at_even: Tensor, at_odd: Tensor) -> Tensor:
    half = len(at_odd)
    pairs = reshape(stack([at_even[:half], at_odd], 1), (2 * half, *at_odd.shape[1:]))
    return concat([pairs, at_even[half:]]) if len(at_even) > half else pairs


def _running_in_pairs(x: Tensor) -> Tensor:
    """Running products along the first axis, by recursion on pairs. Nothing is divided by."""
    if len(x) < 2:
        return x
    at_odd = _running_in_pairs(x[:-1:2] * x[1::2])
    return _interleaved(concat([x[:1], at_odd[: (len(x) - 1) // 2] * x[2::2]]), at_odd)


def _carried_sums(terms: Tensor, x: Tensor) -> Tensor:
    """By the same recursion, each `sums[i] = terms[i] + x[i] * sums[i - 1]`."""
    if len(x) < 2:
        return terms
    at_odd = _carried_sums(terms[1::2] + x[1::2] * terms[:-1:2], x[:-1:2] * x[1::2])
    later = terms[2::2] + x[2::2] * at_odd[: (len(x) - 1) // 2]
    return _interleaved(concat([terms[:1], later]), at_odd)


def _total_in_pairs(x: Tensor) -> Tensor:
    while len(x) > 1:
        pairs = x[:-1:2] * x[1::2]
        x = concat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x


def product_in_ops(x: Tensor) -> Tensor:
    """The product along the first axis, which must not be empty, and is kept with size one."""
    if not x._is_float:
        return _total_in_pairs(x)
    factors, _, totals = _balanced(x)
    return ASTYPE(_times_power_of_two(_total_in_pairs(factors), totals[-1:]), x.dtype)


def _running_in_ops(x: Tensor, axis: int) -> Tensor:
    factors, _, totals = _balanced(moveaxis(x, axis, 0))
    products = _times_power_of_two(_running_in_pairs(factors), totals)
    return moveaxis(ASTYPE(products, x.dtype), 0, axis)


def _delayed(x: Tensor) -> Tensor:
    return concat([ones_like(x[:1]), x[:-1]])


def _gradient_in_ops(g: Tensor, x: Tensor, axis: int) -> Tensor:
    if not x.size:
        return x * g
    g, (factors, exponents, totals) = moveaxis(g, axis, 0), _balanced(moveaxis(x, axis, 0))
    before, backwards = _running_in_pairs(_delayed(factors)), _delayed(factors[::-1])
    if len(g) == 1:
        others = before * _running_in_pairs(backwards)[::-1]
        gradient = g * _times_power_of_two(others, totals[-1:] - exponents)
    else:
        after = _carried_sums(_times_power_of_two(g, totals)[::-1], backwards)[::-1]
        gradient = _times_power_of_two(before * after, -exponents)
    return moveaxis(ASTYPE(gradient, x.dtype), 0, axis)


# `g` is the gradient of the running products, or with a size of 1 on the axis, of the last one.
PRODUCT_GRAD = Op(
    "prod_grad",
    product_grad,
    "g x",
    "axis",
    vjp=BY_DECOMPOSITION,
    batch=with_leading_axis,
    decomposition=_gradient_in_ops,
)
_RUNNING_PRODUCT = Op(
    "cumprod",
    running_product,
    "x",
    "axis",
    vjp=[lambda g, x, axis: PRODUCT_GRAD(g, x, axis)],
    batch=with_leading_axis,
    decomposition=_running_in_ops,
)


@named
def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running products along an axis, or of the flattened tensor. Integers give int64.

    Each is out of range only if its own value is, and the gradient is right at zeros.
    """
    x, axis = on_axis("cumprod", x, axis)
    if x._is_float:
        return _RUNNING_PRODUCT(x, axis)
    return moveaxis(_running_in_pairs(moveaxis(widened(x), axis, 0)), 0, axis)
