"""Activation functions."""

from __future__ import annotations

import math

from ...core.batching import by_broadcasting
from ...core.dispatch import Op, is_differentiated
from ...core.op import BY_DECOMPOSITION, in_place
from ...core.promotion import as_float, as_tensor
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.arrays.array import is_bfloat16, normalize_axis
from ...kernels.launchers import softmax as _softmax
from ..arguments import real
from ..basic import SUM_TO
from ..formulas import float_function, fma, formula, inlined
from ..math.arithmetic import STRONG_MULTIPLY, abs, clip, log, maximum, minimum
from ..math.logic import where
from ..math.transcendental import erf, exp, exp_nonpositive, expm1, log1p, sigmoid
from ..precision import narrowed, widened
from ..shape.manipulation import moveaxis, split

__all__ = [
    "elu",
    "gelu",
    "hardswish",
    "leaky_relu",
    "log_softmax",
    "mish",
    "relu",
    "relu6",
    "silu",
    "softmax",
    "softplus",
]

# Beyond these limits a gate is exactly 0 or 1, even in float64. Clamping `x` to them keeps its
# powers from overflowing, and avoids infinity times zero.
_GELU_LIMIT = 40
_SILU_LIMIT = 800
_MISH_LIMIT = 20
# GELU's tanh formula has the gate sigmoid(_LINEAR * x + _CUBIC * x**3).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@inlined
def _at_least(x: Tensor, low: float) -> Tensor:
    """`maximum`, for a limit that is not NaN, which takes the CPU one instruction."""
    return maximum(x, low)


@inlined
def _bounded(x: Tensor, limit: float) -> Tensor:
    return clip(x, -limit, limit)


@formula(cost=1, vjp=[in_place(lambda g, out: RELU_GRAD(g, out)), None])
def RELU_GRAD(g: Tensor, out: Tensor) -> Tensor:
    return where(out <= 0, 0, g)


@formula(cost=1, vjp=[RELU_GRAD])
def RELU(x: Tensor) -> Tensor:
    return _at_least(x, 0)


@formula(cost=1, vjp=[lambda g, x: RELU6_GRAD(g, x), None])
def RELU6_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return where((x > 0) & (x < 6), g, 0)


@float_function(cost=1, vjp=[RELU6_GRAD])
def relu6(x: Tensor) -> Tensor:
    """`clip(x, 0, 6)`, with a gradient of zero at both corners."""
    return where(x > 6, 6, _at_least(x, 0))


@formula(cost=1, vjp=[lambda g, x, slope: _LEAKY_RELU_GRAD(g, x, slope), None])
def _LEAKY_RELU_GRAD(g: Tensor, x: Tensor, slope: float) -> Tensor:
    return where(x > 0, g, g * slope)


@formula(cost=1, vjp=[_LEAKY_RELU_GRAD])
def _LEAKY_RELU(x: Tensor, slope: float) -> Tensor:
    return where(x > 0, x, x * slope)


@formula(cost=1, label="prelu_grad", vjp=BY_DECOMPOSITION)
def _PRELU_SLOPE_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return where(x >= 0, 0, g * x)


@formula(
    cost=1,
    vjp=[
        lambda g, x, slope: where(x >= 0, g, g * slope),  # at zero, these take PyTorch's side
        None,
        lambda g, up, x: where(x >= 0, 0, g * up),
    ],
)
def _PRELU_GRAD(up: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, up, up * slope)


@formula(cost=1, vjp=[lambda g, x, slope: _PRELU_GRAD(g, x, slope), _PRELU_SLOPE_GRAD])
def PRELU(x: Tensor, slope: Tensor) -> Tensor:
    return where(x > 0, x, x * slope)


@formula(cost=7, vjp=BY_DECOMPOSITION)
def _SILU_CURVATURE(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    x = _bounded(x, _SILU_LIMIT)
    gate = sigmoid(x)
    return a * (b * (gate * (1 - gate) * fma(x, fma(gate, -2, 1), 2)))


# Its first input is not called `g`, since to a rule that name means the rule's own upstream.
@formula(cost=7, vjp=[lambda g, x: SILU_GRAD(g, x), lambda g, up, x: _SILU_CURVATURE(g, up, x)])
def SILU_GRAD(up: Tensor, x: Tensor) -> Tensor:
    x = _bounded(x, _SILU_LIMIT)
    gate = sigmoid(x)
    return up * gate * fma(x, 1 - gate, 1)


@float_function(cost=6, vjp=[in_place(lambda g, x: SILU_GRAD(g, x))])
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _at_least(x, -_SILU_LIMIT) * sigmoid(x)


SILU: Op = vars(silu)["op"]


@float_function(cost=12, vjp=[lambda g, x: g * sigmoid(x)])
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return _at_least(x, 0) + log1p(exp_nonpositive(-abs(x)))


@formula(cost=5, vjp=BY_DECOMPOSITION)
def _ELU_GRAD(g: Tensor, x: Tensor, alpha: float) -> Tensor:
    return where(x <= 0, g * alpha * exp_nonpositive(where(x < 0, x, 0)), g)


@formula(cost=6, vjp=[_ELU_GRAD])
def _ELU(x: Tensor, alpha: float) -> Tensor:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@formula(cost=1, vjp=BY_DECOMPOSITION)
def HARDSWISH_GRAD(g: Tensor, x: Tensor) -> Tensor:
    return where(x <= -3, 0, where(x >= 3, g, g * fma(x, 1 / 3, 0.5)))


@float_function(cost=1, vjp=[HARDSWISH_GRAD])
def hardswish(x: Tensor) -> Tensor:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return _at_least(x, -3) * clip(fma(x, 1 / 6, 0.5), 0, 1)


@formula(cost=9, vjp=BY_DECOMPOSITION)
def _MISH_GRAD(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -_SILU_LIMIT, _MISH_LIMIT)
    power = exp(x)
    above = power * (power + 2)
    share = 1 / (above + 2)
    return g * share * fma(4 * x * power, (power + 1) * share, above)


@float_function(cost=7, vjp=[_MISH_GRAD])
def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    power = exp(minimum(x, _MISH_LIMIT))
    above = power * (power + 2)
    return _at_least(x, -_SILU_LIMIT) * (above / (above + 2))


@inlined
def _normal_cdf(x: Tensor) -> Tensor:
    """For a finite `x`. The CPU and the GPU have their own, which stay accurate far below zero."""
    return 0.5 + 0.5 * erf(x / math.sqrt(2))


@formula(cost=10, vjp=BY_DECOMPOSITION)
def _GELU_CURVATURE(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    x = _bounded(x, _GELU_LIMIT)
    bell = exp_nonpositive(x * x * -0.5)
    return a * (b * (bell * (1 / math.sqrt(2 * math.pi)) * fma(-x, x, 2)))


@formula(cost=10, vjp=[lambda g, x: _GELU_GRAD(g, x), lambda g, up, x: _GELU_CURVATURE(g, up, x)])
def _GELU_GRAD(up: Tensor, x: Tensor) -> Tensor:
    x = _bounded(x, _GELU_LIMIT)
    bell = exp_nonpositive(x * x * -0.5)
    return up * fma(x * (1 / math.sqrt(2 * math.pi)), bell, _normal_cdf(x))


@formula(cost=9, vjp=[in_place(lambda g, x: _GELU_GRAD(g, x))])
def _GELU(x: Tensor) -> Tensor:
    return _at_least(x, -_GELU_LIMIT) * _normal_cdf(_bounded(x, _GELU_LIMIT))


@inlined
def _tanh_gate(x: Tensor) -> Tensor:
    return sigmoid(x * fma(x * x, _CUBIC, _LINEAR))


@formula(cost=8, vjp=BY_DECOMPOSITION)
def _GELU_TANH_GRAD(g: Tensor, x: Tensor) -> Tensor:
    x = _bounded(x, _GELU_LIMIT)
    gate = _tanh_gate(x)
    return g * gate * fma(x * fma(x * x, 3 * _CUBIC, _LINEAR), 1 - gate, 1)


@formula(cost=7, label="gelu", vjp=[_GELU_TANH_GRAD])
def _GELU_TANH(x: Tensor) -> Tensor:
    return _at_least(x, -_GELU_LIMIT) * _tanh_gate(x)


@formula(cost=1, label="softmax_grad", vjp=BY_DECOMPOSITION)
def _CENTERED_PRODUCT(a: Tensor, center: Tensor, b: Tensor) -> Tensor:
    return STRONG_MULTIPLY(a - center, b)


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


_GELUS = {"none": _GELU, "tanh": _GELU_TANH}
_SOFTMAX = Op(
    "softmax",
    _softmax.softmax_in_any_layout,
    "x",
    "logarithm",
    vjp=[_softmax_rule],
    decomposition=_softmax_in_ops,
    overwrites=True,
    batch=by_broadcasting,
)


def relu(x: TensorLike) -> Tensor:
    """`maximum(x, 0)`, with a gradient of zero at zero."""
    x = as_tensor("relu", x)
    return RELU(x) if x._is_float else maximum(x, 0)


def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _LEAKY_RELU(as_float("leaky_relu", x), real("leaky_relu: the slope", negative_slope))


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _ELU(as_float("elu", x), real("elu: alpha", alpha))


def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's CDF at `x`, exactly or by the "tanh" formula."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _GELUS[approximate](as_float("gelu", x))


def _normalized(name: str, x: TensorLike, axis: int, logarithm: bool) -> Tensor:
    x = as_float(name, x)
    if is_bfloat16(x.dtype) and is_differentiated(x):  # the rule needs the result before rounding
        return narrowed(_normalized(name, widened(x), axis, logarithm), x.dtype)
    if normalize_axis(name, axis, x.ndim) == x.ndim - 1:
        return _SOFTMAX(x, logarithm)
    return moveaxis(_SOFTMAX(moveaxis(x, axis, -1), logarithm), -1, axis)


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to one along an axis."""
    return _normalized("softmax", x, axis, False)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`log(softmax(x))`, without underflow."""
    return _normalized("log_softmax", x, axis, True)


@formula(cost=6, vjp=BY_DECOMPOSITION)
def _GLU_GRAD(g: Tensor, values: Tensor, gates: Tensor) -> Tensor:
    share = sigmoid(gates)
    return g * values * (share * (1 - share))


@formula(cost=5, vjp=[lambda g, gates: _GLU(g, gates), _GLU_GRAD])
def _GLU(values: Tensor, gates: Tensor) -> Tensor:
    return values * sigmoid(gates)


def glu(name: str, x: TensorLike, axis: int) -> Tensor:
    """The first half of an axis, times the sigmoid of its second half."""
    x = as_float(name, x)
    if x.shape[normalize_axis(name, axis, x.ndim)] % 2:
        raise ValueError(f"{name}: cannot halve axis {axis} of shape {x.shape}")
    return _GLU(*split(x, 2, axis))
