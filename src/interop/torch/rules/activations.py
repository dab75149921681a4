"""The rules for activations and dropout."""

import math
from typing import Any

import torch

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.activations import PRELU, glu
from ..aten_rules import require, rule
from .elementwise import clamp, scaled

_SELU_LIMIT = 1.7580993408473766  # selu's scale times its alpha, which alpha dropout negates

for _name in "gelu hardswish leaky_relu mish relu6 silu".split():
    rule(_name)(getattr(ops, _name))
rule("log_sigmoid")(lambda x: -ops.softplus(-x))


@rule("hardtanh")
def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == (0, 6):
        return ops.relu6(x)
    return clamp(torch.nn.functional.hardtanh, x, low, high)


@rule("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    require(x.dtype != "float64", "float64")  # where PyTorch's slope is still float32's sixth
    return ops.where(abs(x) < 3, x + 3, ops.clip(ops.stop_gradient(x) + 3, 0, 6)) / 6


@rule("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    require(input_scale > 0, "a scale for the input that is not positive")
    if input_scale != 1:
        return _elu(x * input_scale, alpha * input_scale, scale / input_scale, 1)
    return scaled(ops.elu(x, alpha), scale)


@rule("celu")
def _celu(x: Tensor, alpha: float) -> Any:
    require(alpha > 0, "an alpha that is not positive")
    return _elu(x, alpha, 1, 1 / alpha)


@rule("prelu", "result")
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    shape = (weight.size, *[1] * (x.ndim - 2)) if weight.size > 1 else ()
    return PRELU(x, weight.reshape(shape))


@rule("rrelu")
def _rrelu(x: Tensor, low: float, high: float, training: bool, _: object) -> Tensor:
    require(not training and low <= high, "random slopes")
    return ops.leaky_relu(x, (low + high) / 2)


rule("threshold")(lambda x, limit, value: ops.where(x <= limit, value, x))
rule("hardshrink")(lambda x, limit: ops.where(abs(x) <= limit, 0, x))


@rule("softshrink")
def _softshrink(x: Tensor, limit: float) -> Tensor:
    require(limit >= 0, "a negative limit")
    return ops.where(abs(x) <= limit, 0, x - ops.stop_gradient(ops.clip(x, -limit, limit)))


@rule("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    require(beta and threshold <= 80, "a beta of zero, or a threshold at which PyTorch overflows")
    if beta == 1:
        return ops.where(x > threshold, x, ops.softplus(x))
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


rule("glu")(lambda x, axis: glu("glu", x, axis))
rule("dropout")(lambda x, p, training: ops.dropout(x, p, training=bool(training)))


def _mask(x: Tensor, p: float, by_channel: bool) -> Tensor:
    """Zero where dropout drops an element, and `1 / (1 - p)` elsewhere."""
    require(x.ndim > 1 or not by_channel, "an input without channels")
    shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape
    return ops.dropout(ops.ones(shape, "float64" if x.dtype == "float64" else "float32"), p)


rule("feature_dropout")(lambda x, p, training: x * _mask(x, p, True) if training else x)


def _alpha_dropout(x: Tensor, p: float, training: bool, by_channel: bool = False) -> Tensor:
    """Dropped elements take selu's lower limit, and then the mean and variance are restored."""
    require(0 <= p < 1, "this probability")
    if not (training and p):
        return x
    scale = 1 / math.sqrt((_SELU_LIMIT**2 * p + 1) * (1 - p))
    kept = ops.where(_mask(x, p, by_channel) == 0, -_SELU_LIMIT, x)
    return (kept + _SELU_LIMIT * p) * scale


rule("alpha_dropout")(_alpha_dropout)
rule("feature_alpha_dropout")(lambda x, p, training: _alpha_dropout(x, p, training, True))
