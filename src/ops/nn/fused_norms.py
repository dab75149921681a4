"""Normalisation joined with its neighbours. Only a trace's plan asks for these ops."""

from typing import NamedTuple

from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION, with_activations
from ...core.tensor import Tensor
from ...kernels.launchers import batch_norm as _batch_norm
from ...kernels.launchers import channel_gates as _gates
from ...kernels.launchers import norms as _norms
from ..math.reductions import sum
from .activations import (
    HARDSWISH_GRAD,
    RELU,
    RELU6_GRAD,
    RELU_GRAD,
    SILU,
    SILU_GRAD,
    hardswish,
    relu6,
)
from .normalization import BATCH_NORM, LAYER_NORM, RMS_NORM, channel_units, column, rows_grad


class Activation(NamedTuple):
    op: Op
    gradient: Op  # of the upstream gradient and the activation's input


# Those that a batch norm's kernels can apply.
ACTIVATIONS = {
    "relu": Activation(RELU, RELU_GRAD),
    "silu": Activation(SILU, SILU_GRAD),
    "relu6": Activation(relu6.op, RELU6_GRAD),
    "hardswish": Activation(hardswish.op, HARDSWISH_GRAD),
}


def _activated(
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    addend: Tensor | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    out: Tensor = BATCH_NORM(x, center, variance, own, weight, bias, eps)
    out = out if addend is None else out + addend
    return out if activation is None else ACTIVATIONS[activation].op(out)


def _sums(
    g: Tensor,
    gate: Tensor | None,
    offset: Tensor | None,
    rectified: Tensor | None,
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    g = g if gate is None else g * gate
    g = g if offset is None else g + offset
    if rectified is not None:
        g = RELU_GRAD(g, rectified)
    elif activation is not None:
        normed = BATCH_NORM(x, center, variance, own, weight, bias, eps)
        g = ACTIVATIONS[activation].gradient(g, normed)
    (unit, _), axes = channel_units(x, center, variance, own, eps), (0, *range(2, x.ndim))
    return g, sum(g * unit, axes), sum(g, axes)


def _input_grad(
    up: Tensor,
    x: Tensor,
    center: Tensor,
    variance: Tensor,
    own: Tensor | None,
    weight: Tensor | None,
    by_weight: Tensor,
    by_bias: Tensor,
    eps: float,
) -> Tensor:
    unit, scale = channel_units(x, center, variance, own, eps)
    if own is not None:
        count = x.size // max(x.shape[1], 1)
        up = up - (unit * column(by_weight, x) + column(by_bias, x)) / count
    return up * (scale if weight is None else scale * column(weight, x))


def _added_rows_grad(
    addend: Tensor, g: Tensor, x: Tensor, weight: Tensor | None, centered: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    by_x, by_weight, by_bias = rows_grad(g, x, weight, centered, eps)
    return addend + by_x, by_weight, by_bias


def _norm_of_sum(
    x: Tensor,
    branch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    whole = x + branch
    return (LAYER_NORM if centered else RMS_NORM)(whole, weight, bias, centered, eps), whole


def _norm_grad_of_sum(
    addend: Tensor | None,
    g: Tensor,
    second: Tensor | None,
    third: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    centered: bool,
    eps: float,
    sums: int,
    copies: bool,
) -> tuple[Tensor, ...]:
    for term in second, third:
        g = g if term is None else g + term
    by_x, *totals = rows_grad(g, x, weight, centered, eps)
    by_x = by_x if addend is None else addend + by_x
    return by_x, by_x, *totals[:sums]


# One of ACTIVATIONS, or None, of a batch norm plus an addend of its shape.
ACTIVATED_BATCH_NORM = Op(
    "activated_batch_norm",
    _batch_norm.activated_batch_norm,
    "x center variance own weight bias addend",
    "eps activation",
    label="batch_norm",
    vjp=BY_DECOMPOSITION,
    decomposition=_activated,
    dtypes=with_activations("x addend", dtype=[0], base=BATCH_NORM.dtypes),
)
# The gradient of a batch norm in two steps. The first takes `g * gate + offset` back through the
# activation, and gives that with the weight's and the bias's gradients. The second gives that of x.
BATCH_NORM_SUMS = Op(
    "batch_norm_sums",
    _batch_norm.batch_norm_sums,
    "upstream gate offset rectified x center variance own weight bias",
    "eps activation",
    label="batch_norm_grad",
    vjp=BY_DECOMPOSITION,
    decomposition=_sums,
    dtypes=with_activations("upstream rectified x", dtype=[0]),
    overwrites=True,
)
BATCH_NORM_INPUT_GRAD = Op(
    "batch_norm_input_grad",
    _batch_norm.batch_norm_input_grad,
    "upstream x center variance own weight by_weight by_bias",
    "eps",
    label="batch_norm_grad",
    vjp=BY_DECOMPOSITION,
    decomposition=_input_grad,
    dtypes=with_activations("upstream x", dtype=[0]),
    overwrites=True,
)
# The sum of a product over each channel of each image, without the product in memory.
GATE_GRAD = Op(
    "gate_grad",
    _gates.gate_grad,
    "upstream x",
    vjp=BY_DECOMPOSITION,
    decomposition=lambda g, x: sum(g * x, tuple(range(2, x.ndim)), True),
    dtypes=with_activations("upstream x"),
)
# The gradients of a layer or RMS norm, with that of x added to the one from a residual connection.
ADD_ROWS_GRAD = Op(
    "add_rows_grad",
    _norms.add_normalize_grad,
    "addend upstream x weight",
    "centered eps",
    label="norm_grad",
    vjp=BY_DECOMPOSITION,
    decomposition=_added_rows_grad,
    dtypes=with_activations("addend upstream x", dtype=[0]),
    overwrites=True,
)
# For a GPU: a layer or RMS norm of `x + branch`, and that sum.
NORM_OF_SUM = Op(
    "norm_of_sum",
    _norms.normalize_sum,
    "x branch weight bias",
    "centered eps",
    label="norm",
    vjp=BY_DECOMPOSITION,
    decomposition=_norm_of_sum,
    dtypes=with_activations("x branch", dtype=[0]),
)
# For a GPU: ADD_ROWS_GRAD of a sum of upstream gradients. It gives that of x twice.
NORM_GRAD_OF_SUM = Op(
    "norm_grad_of_sum",
    _norms.normalize_grad_of_sum,
    "addend upstream second third x weight",
    "centered eps sums copies",
    label="norm_grad",
    vjp=BY_DECOMPOSITION,
    decomposition=_norm_grad_of_sum,
    dtypes=with_activations("addend upstream second third x", dtype=[0], copy_dtype=[1]),
)
