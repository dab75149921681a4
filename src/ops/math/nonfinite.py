"""Replacing NaN and the infinities."""

from __future__ import annotations

import math

from ...core.dispatch import IDENTITY
from ...core.promotion import as_tensor, convert
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.arrays.array import float_info
from ..arguments import named
from ..shape.manipulation import broadcast_to
from .logic import isnan, where

__all__ = ["nan_to_num"]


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
    result = x = as_tensor("nan_to_num", x)
    if not x._is_float:
        return IDENTITY(x)
    largest = float(float_info(x.dtype).max)
    for found, value in (
        (isnan(x), nan),
        (x == math.inf, largest if posinf is None else posinf),
        (x == -math.inf, -largest if neginf is None else neginf),
    ):
        if type(value) not in (float, int):
            value = broadcast_to(convert("nan_to_num", value, x.dtype), x.shape)
        result = where(found, value, result)
    return result
