"""Special functions for statistics, which follow those of `scipy.special`."""

from __future__ import annotations

import math

from ._public import publish
from .core.promotion import as_float, promote_floats
from .core.tensor import Tensor
from .core.typing import TensorLike
from .ops import log, log1p, where
from .ops.arguments import named
from .ops.math.error_functions import erfc, erfinv, log_ndtr, ndtr
from .ops.math.gamma_functions import digamma, lgamma
from .ops.precision import rounded_once

__all__ = ["digamma", "erfc", "erfinv", "lgamma", "log_ndtr", "logit", "ndtr", "xlogy"]


@rounded_once
def logit(x: TensorLike) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`."""
    x = as_float("logit", x)
    is_central = abs(x - 0.5) < 0.25  # there, the two logarithms would cancel
    central = where(is_central, x, 0.5)
    return where(is_central, log1p((2 * central - 1) / (1 - central)), log(x) - log1p(-x))


@named
@rounded_once
def xlogy(x: TensorLike, y: TensorLike) -> Tensor:
    """`x * log(y)`, but zero where `x` is zero, unless `y` is NaN."""
    x, y = promote_floats("xlogy", x, y)
    # Only a logarithm that is not finite is replaced, so that the gradient by `x` stays right.
    return x * log(where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


publish(globals())
