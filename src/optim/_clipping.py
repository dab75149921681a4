"""Limiting the joint norm of gradients."""

from __future__ import annotations

import math

from .. import ops
from ..core.dispatch import Op
from ..core.op import BY_DECOMPOSITION
from ..core.promotion import as_float
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor
from ..core.typing import Structure, TensorLike
from ..kernels.arrays.array import float_info
from ..kernels.launchers.optimizers import global_norm
from ..ops.logic import CHECK_RANGE
from ..ops.lookup import RowSparse

_NAME = "clip_by_global_norm"
_GLOBAL_NORM = Op(
    "global_norm",
    lambda *arrays: global_norm(arrays),
    "*gradients",
    module=__name__,
    vjp=BY_DECOMPOSITION,
    decomposition=lambda *tensors: ops.norm(ops.stack([ops.norm(each) for each in tensors])),
)


def _prepared(gradient: TensorLike) -> Tensor:
    return gradient._distinct() if isinstance(gradient, RowSparse) else as_float(_NAME, gradient)


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    if isinstance(gradient, RowSparse):
        return RowSparse(gradient, gradient.ids, _scaled(gradient.rows, factor), distinct=True)
    return gradient * (factor if factor.dtype == gradient.dtype else factor.astype(gradient.dtype))


def _factor(norm: Tensor, limit: Tensor | float) -> Tensor | None:
    """What the gradients are multiplied by, or None if no norm can exceed the limit."""
    if isinstance(limit, Tensor):
        within = (norm <= limit) | ops.isinf(limit)
        return ops.where(within, 1, limit) / ops.where(within, 1, norm)
    kind = float_info(norm.dtype)
    if limit > float(kind.max):
        return None
    return limit / ops.maximum(norm, max(limit, float(kind.smallest_subnormal)))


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
    norm = _GLOBAL_NORM(*(getattr(each, "rows", each) for each in leaves if each is not None))
    factor = _factor(norm, limit)
    scaled = [g if g is None or factor is None else _scaled(g, factor) for g in leaves]
    return unflatten(structure, scaled), norm
