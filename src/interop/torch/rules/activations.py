"""The rules for activations and dropout."""

import functools
from typing import Any

import torch

from .... import ops
from ....core.tensor import Tensor
from ..aten_rules import require, rule
from .elementwise import clamp, scaled

for _name in "gelu hardswish leaky_relu mish silu".split():
    rule(_name)(getattr(ops, _name))
rule("dropout")(lambda x, p, training: ops.dropout(x, p, training=bool(training)))
rule("log_sigmoid")(lambda x: -ops.softplus(-x))
rule("hardtanh")(functools.partial(clamp, torch.nn.functional.hardtanh))


@rule("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    require(x.dtype != "float64", "float64")  # where PyTorch's slope is still float32's sixth
    return ops.where(abs(x) < 3, x + 3, ops.clip(ops.stop_gradient(x) + 3, 0, 6)) / 6


@rule("elu")
def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    require(input_scale == 1, "a scale for the input")
    is_nan = ops.isnan(x)  # where PyTorch passes the gradient on
    return scaled(ops.where(is_nan, x, ops.elu(ops.where(is_nan, 0, x), alpha)), scale)


@rule("softplus")
def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    require(beta == 1 and threshold <= 80, "a beta, or a threshold at which PyTorch overflows")
    return ops.where(x > threshold, x, ops.softplus(x))


@rule("glu")
def _glu(x: Tensor, axis: int) -> Tensor:
    values, gates = ops.split(x, 2, axis)
    return values * ops.sigmoid(gates)
