"""Special functions for statistics, which follow those of `scipy.special`."""

from __future__ import annotations

from ._public import publish
from .core.promotion import promote_floats
from .core.tensor import Tensor
from .core.typing import TensorLike
from .ops.arguments import named
from .ops.math.error_functions import erfc, erfinv, log_ndtr, ndtr
from .ops.math.gamma_functions import digamma, lgamma
from .ops.math.transcendental import XLOGY, logit
from .ops.precision import rounded_once

__all__ = ["digamma", "erfc", "erfinv", "lgamma", "log_ndtr", "logit", "ndtr", "xlogy"]


@named
@rounded_once
def xlogy(x: TensorLike, y: TensorLike) -> Tensor:
    """`x * log(y)`, but zero where `x` is zero, unless `y` is NaN."""
    return XLOGY(*promote_floats("xlogy", x, y))


publish(globals())
