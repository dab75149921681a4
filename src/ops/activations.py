"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from ..core.dispatch import Op
from ..core.op import BY_DECOMPOSITION
from ..core.promotion import apply_to_float, as_float, as_tensor
from ..core.tensor import Tensor
from ..kernels.arrays.array import normalize_axis
from ..kernels.launchers import softmax as _softmax
from .arguments import real
from .basic import SUM_TO, elementwise
from .elementwise import SIGMOID, STRONG_MULTIPLY, clip, erf, exp, fused_rule, log, maximum
from .shape import moveaxis

__all__ = ["gelu", "leaky_relu", "log_softmax", "relu", "sigmoid", "silu", "softmax", "softplus"]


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


def _softmax_rule(g: Tensor, out: Tensor, logarithm: bool) -> Tensor:
    if logarithm:
        return g - exp(out) * row_sums(g)
    return _CENTERED_PRODUCT(g, row_sums(STRONG_MULTIPLY(g, out)), out)


def _softmax_in_ops(x: Tensor, logarithm: bool) -> Tensor:
    if not x.size:
        return x
    shifted = x - x.max(-1, keepdims=True)
    total = row_sums(exp(shifted))
    return shifted - log(total) if logarithm else exp(shifted) / total


RELU_GRAD: Op = elementwise("relu_grad", "g out", [lambda g, out: RELU_GRAD(g, out), None])
RELU = elementwise("relu", "x", [RELU_GRAD])
_LEAKY_GRAD: Op = elementwise(
    "leaky_relu_grad",
    "g x",
    [lambda g, x, slope: _LEAKY_GRAD(g, x, slope), None],
    attributes="slope",
)
_LEAKY_RELU = elementwise("leaky_relu", "x", [_LEAKY_GRAD], attributes="slope")
_SILU = elementwise("silu", "x", [fused_rule("silu_grad", "x", _silu_slope)])
_SOFTPLUS = elementwise("softplus", "x", [lambda g, x: g * sigmoid(x)])
_GELUS = {
    "none": elementwise("gelu", "x", [fused_rule("gelu_grad", "x", _gelu_slope)]),
    "tanh": elementwise(
        "gelu_tanh", "x", [fused_rule("gelu_tanh_grad", "x", _gelu_tanh_slope)], label="gelu"
    ),
}
_CENTERED_PRODUCT = elementwise(
    "softmax_grad",
    "a center b",
    BY_DECOMPOSITION,
    formula="centered_product",
    decomposition=lambda a, center, b: STRONG_MULTIPLY(a - center, b),
)
_SOFTMAX = Op(
    "softmax",
    _softmax.softmax,
    "x",
    "logarithm",
    vjp=[_softmax_rule],
    decomposition=_softmax_in_ops,
    overwrites=True,
)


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
