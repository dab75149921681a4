"""Replacing NaN and the infinities."""

from __future__ import annotations

import math

from ...core.dispatch import IDENTITY
from ...core.promotion import as_tensor, convert
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.arrays.array import float_info
from ..arguments import named
from ..formulas import formula
from ..shape.manipulation import broadcast_to
from .logic import isfinite, isnan, where

__all__ = ["nan_to_num"]


@formula(
    cost=1,
    vjp=[
        lambda g, x: where(isfinite(x), g, 0),
        lambda g, x: where(isnan(x), g, 0),
        lambda g, x: where(x == math.inf, g, where(x == -math.inf, -g, 0)),
    ],
)
def _NAN_TO_NUM(x: Tensor, nan: Tensor, high: Tensor) -> Tensor:
    return where(x == x, where(x == math.inf, high, where(x == -math.inf, -high, x)), nan)


def _replacement(value: TensorLike, x: Tensor) -> Tensor:
    given = convert("nan_to_num", value, x.dtype)
    return broadcast_to(given, x.shape) if given.ndim else given


@named
def nan_to_num(
    x: TensorLike,
    *,
    nan: TensorLike = 0.0,
    posinf: TensorLike | None = None,
    neginf: TensorLike | None = None,
) -> Tensor:
    """Replace NaN with `nan`, and each infinity with its argument or the nearest finite number.

    The gradient is zero where an element was replaced.
    """
    x = as_tensor("nan_to_num", x)
    if not x._is_float:
        return IDENTITY(x)
    largest = float(float_info(x.dtype).max)
    high = _replacement(largest if posinf is None else posinf, x)
    result = _NAN_TO_NUM(x, _replacement(nan, x), high)
    if posinf is None and neginf is None:
        return result
    return where(x == -math.inf, _replacement(-largest if neginf is None else neginf, x), result)
