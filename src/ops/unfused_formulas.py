"""Each elementwise formula that is not primitive, in simpler ones. Only its values matter."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..core.op import all_ops
from ..core.tensor import Tensor
from ..kernels.launchers.elementwise import Formula
from .activations import relu, sigmoid, softplus
from .elementwise import abs, erf, exp, floor, log1p, maximum, minimum, sqrt
from .logic import isinf, where


def _round(x: Tensor) -> Tensor:
    down = floor(x)
    rest, odd = x - down, down != 2 * floor(down / 2)
    return where((rest > 0.5) | ((rest == 0.5) & odd), -(-down - 1), down)  # -0.3 gives -0.0


def _strong_multiply(a: Tensor, b: Tensor) -> Tensor:
    return where((b == 0) & isinf(a), 0, a) * where((a == 0) & isinf(b), 0, b)


def _sigmoid(x: Tensor) -> Tensor:
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _sigmoid_cross_entropy(x: Tensor, target: Tensor) -> Tensor:
    return _strong_multiply(x, (x > 0).astype(x.dtype) - target) + softplus(-abs(x))


def _huber(a: Tensor, b: Tensor, delta: float) -> Tensor:
    size = abs(a - b)
    near = minimum(size, delta)
    return near * (size - 0.5 * near)


def _gelu_tanh(x: Tensor) -> Tensor:
    return maximum(x, -40) * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


FORMULAS: dict[str, Callable[..., Any]] = {
    "negative": lambda x: x * -1,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "abs": lambda x: where(x < 0, -x, x + 0),
    "sign": lambda x: where(x < 0, -1, where(x > 0, 1, x + 0)),
    "ceil": lambda x: -floor(-x),
    "round": _round,
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "div_no_nan": lambda a, b: where(b == 0, 0, a / b),
    "strong_multiply": _strong_multiply,
    "logaddexp": lambda a, b: maximum(a, b) + log1p(exp(where(a == b, 0, -abs(a - b)))),
    "not_equal": lambda a, b: ~(a == b),
    "greater": lambda a, b: b < a,
    "less_equal": lambda a, b: (a < b) | (a == b),
    "greater_equal": lambda a, b: b <= a,
    "logical_not": lambda x: x == False,  # noqa: E712
    "isnan": lambda x: x != x,
    "isinf": lambda x: (x == math.inf) | (x == -math.inf),
    "isfinite": lambda x: (x < math.inf) & (x > -math.inf),
    "relu": lambda x: maximum(x, 0),
    "relu_grad": lambda g, y: where(y <= 0, 0, g),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_grad": lambda g, x, slope: where(x > 0, g, g * slope),
    "sigmoid": _sigmoid,
    "silu": lambda x: maximum(x, -800) * sigmoid(x),
    "softplus": lambda x: relu(x) + log1p(exp(-abs(x))),
    "gelu": lambda x: maximum(x, -40) * (0.5 + 0.5 * erf(x / math.sqrt(2))),
    "gelu_tanh": _gelu_tanh,
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "huber": _huber,
}

for _op in all_ops():
    if isinstance(_op.cpu, Formula) and _op.cpu.formula in FORMULAS:
        _op.decomposition = FORMULAS[_op.cpu.formula]
