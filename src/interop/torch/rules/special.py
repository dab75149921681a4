"""The rules for exponential, trigonometric and special functions."""

import functools
import math
from collections.abc import Callable

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ....ops.math.arithmetic import hypot
from ....ops.math.error_functions import erfc, erfinv, log_ndtr, ndtr
from ....ops.math.gamma_functions import digamma, lgamma
from ....ops.math.transcendental import XLOGY, logit
from ..aten_rules import require, require_range, rule
from .gradients import with_gradients

for _name in "exp expm1 log log1p log2 log10 erf sigmoid".split():
    rule(_name, "result", "fractions")(getattr(ops, _name))
for _name in "sin cos tan atan tanh asinh".split():
    rule(_name, "result", "fractions")(getattr(ops, _name))
rule("logaddexp", "result")(ops.logaddexp)
rule("erfc", "result", "fractions")(erfc)
rule("erfinv", "result", "fractions", bfloat16=False)(erfinv)
rule("special_ndtr", "result", "fractions")(ndtr)
# PyTorch's gradients of these two lose more digits than rounding explains.
rule("digamma", "result", "fractions", differentiable=False)(digamma)
rule("special_log_ndtr", "result", "fractions", differentiable=False, bfloat16=False)(log_ndtr)

# These have PyTorch's formulas, which lose digits near 1, and for acosh are finite below -1.
for _name, _formula in {
    "asin": lambda g, _, x: g * ops.rsqrt(1 - x * x),
    "acos": lambda g, _, x: -g * ops.rsqrt(1 - x * x),
    "acosh": lambda g, _, x: g * ops.rsqrt(x * x - 1),
    "atanh": lambda g, _, x: g / (1 - x * x),
}.items():
    rule(_name, "result", "fractions", bfloat16=False)(
        with_gradients(getattr(ops, _name), _formula)
    )


@rule("lgamma", "result", "fractions")
def _lgamma(x: Tensor) -> Tensor:
    out = lgamma(x)
    if is_differentiated(x):  # at a pole, PyTorch's second derivative is finite
        require_range(ops.any(ops.isinf(out)), 0, 0)
    return out


def _hyperbolic(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyTorch's result may overflow a little before the true one does."""
    if x.size:
        require_range(ops.max(abs(x)), 0, 709 if x.dtype == "float64" else 88)
    return op(x)


rule("sinh", "result", "fractions")(functools.partial(_hyperbolic, ops.sinh))
rule("cosh", "result", "fractions")(functools.partial(_hyperbolic, ops.cosh))
rule("atan2", "result", "fractions")(
    with_gradients(
        ops.atan2,
        lambda g, _, y, x: ops.div_no_nan(g * x, y * y + x * x),
        lambda g, _, y, x: ops.div_no_nan(-g * y, y * y + x * x),
    )
)
rule("hypot", "result")(
    with_gradients(hypot, lambda g, out, a, _: g * a / out, lambda g, out, _, b: g * b / out)
)
rule("xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self", "result", "fractions")(
    with_gradients(
        XLOGY,
        lambda g, _, x, y: ops.where((x == 0) & (y <= 0), 0, XLOGY(g, y)),
        lambda g, _, x, y: g * x / y,
    )
)
_logit_or_nan = with_gradients(
    logit, lambda g, _, x: ops.where((x < 0) | (x > 1), math.nan, g / (x * (1 - x)))
)


@rule("logit", "result", "fractions", bfloat16=False)
def _logit(x: Tensor, eps: float | None) -> Tensor:
    if eps is None:
        return _logit_or_nan(x)
    require(0 <= eps < 0.5, "this eps")
    low = ops.full((), eps, x.dtype)
    return logit(ops.clip(x, low, 1 - low))
