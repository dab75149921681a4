"""Limiting the joint norm of gradients."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import ops
from ..core.dispatch import Op
from ..core.op import BY_DECOMPOSITION
from ..core.promotion import as_float
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor
from ..core.typing import Structure, TensorLike
from ..kernels.arrays.array import float_info
from ..kernels.launchers.optimizers import global_norm
from ..ops.math.logic import CHECK_RANGE
from ..ops.math.variance import NORM, SCALED_RATIO, SHRINK
from ..ops.nn.embedding import RowSparse

_NAME = "clip_by_global_norm"


def _global_norm_in_ops(*arguments: Any) -> Tensor:
    *tensors, shrink = arguments
    return ops.norm(ops.stack([NORM(x, tuple(range(x.ndim)), False, shrink) for x in tensors]))


# The norm times `shrink`, which is a power of two that keeps it from overflowing.
_GLOBAL_NORM = Op(
    "global_norm",
    lambda *arguments: global_norm(arguments[:-1], arguments[-1]),
    "*gradients",
    "shrink",
    module=__name__,
    vjp=BY_DECOMPOSITION,
    decomposition=_global_norm_in_ops,
)


def _prepared(gradient: TensorLike) -> Tensor:
    return gradient._distinct() if isinstance(gradient, RowSparse) else as_float(_NAME, gradient)


def _scaled(gradient: Tensor, divisor: Tensor, factor: Tensor) -> Tensor:
    if isinstance(gradient, RowSparse):
        rows = _scaled(gradient.rows, divisor, factor)
        return RowSparse(gradient, gradient.ids, rows, distinct=True)
    if gradient.dtype == factor.dtype:
        return SCALED_RATIO(gradient, divisor, factor)
    if factor.dtype == np.float64:  # which may be out of the gradient's range
        return SCALED_RATIO(gradient.astype(factor.dtype), divisor, factor).astype(gradient.dtype)
    return SCALED_RATIO(gradient, divisor.astype(gradient.dtype), factor.astype(gradient.dtype))


def _scaling(norm: Tensor, limit: Tensor | float) -> tuple[Tensor, Tensor]:
    """A divisor and a factor: 1 and `limit / norm`, or `norm` and `limit` if that underflows."""
    within = (norm <= limit) | (limit == math.inf)
    norm, limit = ops.where(within, 1, norm), ops.where(within, ops.ones_like(norm), limit)
    ratio = limit / norm
    underflows = ratio < float(float_info(ratio.dtype).smallest_normal)
    return ops.where(underflows, norm, 1), ops.where(underflows, limit, ratio)


def clip_by_global_norm(grads: Structure, limit: float | Tensor) -> tuple[Structure, Tensor]:
    """Scale nested gradients down so that their joint norm is at most `limit`.

    Returns them, and their norm before. None is passed over, and sparse gradients stay sparse.
    """
    if isinstance(limit, Tensor):
        CHECK_RANGE(limit, math.ulp(0), math.inf, _NAME, "the limit must be positive")
    elif not limit > 0:
        raise ValueError(f"{_NAME}: the limit must be positive, got {limit}")
    leaves, structure = flatten(_NAME, grads)
    leaves = [None if each is None else _prepared(each) for each in leaves]
    tensors = [getattr(each, "rows", each) for each in leaves if each is not None]
    count = sum(each.size for each in tensors)
    # Shrink no more than needed, or tiny norms underflow. A parallel tensor's size may be ragged.
    shrink = 0.5 ** ((count.bit_length() + 1) // 2) if type(count) is int else SHRINK
    norm = _GLOBAL_NORM(*tensors, shrink)
    if isinstance(limit, Tensor) or limit * shrink <= float(float_info(norm.dtype).max):
        scaling = _scaling(norm, limit * shrink)
        leaves = [None if each is None else _scaled(each, *scaling) for each in leaves]
    return unflatten(structure, leaves), norm / shrink
