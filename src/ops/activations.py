"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from ..core.dispatch import Op, Via
from ..core.promotion import apply_to_float, as_float, as_tensor
from ..core.tensor import Tensor
from ..kernels.arrays.array import normalize_axis
from ..kernels.launchers import softmax as _softmax
from ..kernels.launchers.elementwise import Formula
from .arguments import real
from .basic import SUM_TO, elementwise
from .elementwise import SIGMOID, STRONG_MULTIPLY, clip, erf, exp, fused_rule, maximum
from .shape import moveaxis


def _silu_slope(g: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return g * gate * (1 + clip(x, -800, 800) * (1 - gate))


def _gelu_slope(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -40, 40)
    return g * (0.5 + 0.5 * erf(x / math.sqrt(2)) + x * exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _gelu_tanh_slope(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -40, 40)
    scaled, cubic = x * math.sqrt(8 / math.pi), 0.044715 * x * x
    gate = sigmoid(scaled * (1 + cubic))
    return g * gate * (1 + scaled * (1 + 3 * cubic) * (1 - gate))


def row_sums(x: Tensor) -> Tensor:
    return SUM_TO(x, (*x.shape[:-1], 1))


def _softmax_rule(g: Tensor, y: Tensor, _x: Tensor, logarithm: bool) -> Tensor:
    if logarithm:
        return g - exp(y) * row_sums(g)
    return _CENTERED_PRODUCT(g, row_sums(STRONG_MULTIPLY(g, y)), y)


RELU_GRAD = elementwise("relu_grad", Via(None, 2), None)
RELU = elementwise("relu", Via(RELU_GRAD, 0))
_LEAKY_GRAD: Op = elementwise(
    "leaky_relu_grad", lambda h, _out, _g, x, slope: _LEAKY_GRAD(h, x, slope), None
)
_LEAKY_RELU = elementwise("leaky_relu", lambda g, _y, x, slope: _LEAKY_GRAD(g, x, slope))
_SILU_GRAD = fused_rule("silu_grad", _silu_slope)
_GELU_GRAD = fused_rule("gelu_grad", _gelu_slope)
_GELU_TANH_GRAD = fused_rule("gelu_tanh_grad", _gelu_tanh_slope)
_SILU = elementwise("silu", Via(_SILU_GRAD, 1))
_SOFTPLUS = elementwise("softplus", lambda g, _y, x: g * sigmoid(x))
_GELUS = {
    "none": elementwise("gelu", Via(_GELU_GRAD, 1)),
    "tanh": elementwise("gelu", Via(_GELU_TANH_GRAD, 1), formula="gelu_tanh"),
}
_CENTERED_PRODUCT = Op(
    "softmax_grad",
    Formula("softmax_grad", 3, "centered_product"),
    3,
    decomposition=lambda a, center, b: STRONG_MULTIPLY(a - center, b),
)
_SOFTMAX = Op("softmax", _softmax.softmax, vjp=[_softmax_rule], overwrites=True)


def relu(x: Any) -> Tensor:
    """`maximum(x, 0)`, with a gradient of zero at zero."""
    x = as_tensor("relu", x)
    return RELU(x) if x.dtype.kind == "f" else maximum(x, 0)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _LEAKY_RELU(as_float("leaky_relu", x), real("leaky_relu: the slope", negative_slope))


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply_to_float(SIGMOID, x)


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply_to_float(_SILU, x)


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply_to_float(_SOFTPLUS, x)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's CDF at `x`, exactly or by the "tanh" formula."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _GELUS[approximate](as_float("gelu", x))


def _normalized(name: str, x: Any, axis: int, logarithm: bool) -> Tensor:
    x = as_float(name, x)
    if normalize_axis(name, axis, x.ndim) == x.ndim - 1:
        return _SOFTMAX(x, logarithm)
    return moveaxis(_SOFTMAX(moveaxis(x, axis, -1), logarithm), -1, axis)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to one along an axis."""
    return _normalized("softmax", x, axis, False)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, without underflow."""
    return _normalized("log_softmax", x, axis, True)
