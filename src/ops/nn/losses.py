"""Elementwise losses. Each takes `(prediction, target)`, and its mean over nothing is zero."""

from __future__ import annotations

from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import promote_floats
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..arguments import real
from ..formulas import fma, formula
from ..math.arithmetic import STRONG_MULTIPLY, abs, div_no_nan, log, maximum, minimum, sign
from ..math.logic import CHECK_RANGE, where
from ..math.reductions import SUM
from ..math.transcendental import exp, exp_nonpositive, log1p, sigmoid
from ..precision import rounded_once
from .activations import softplus

__all__ = [
    "binary_cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "sigmoid_cross_entropy",
]

# PyTorch's limits, which keep the loss and the gradient of a certain but wrong prediction finite.
_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


@formula(
    cost=12,
    vjp=[lambda g, x, target: g * (sigmoid(x) - target), lambda g, x: STRONG_MULTIPLY(-g, x)],
)
def _SIGMOID_CROSS_ENTROPY(x: Tensor, target: Tensor) -> Tensor:
    miss = where(x > 0, 1 - target, 0 - target)
    return STRONG_MULTIPLY(x, miss) + log1p(exp_nonpositive(-abs(x)))


@formula(
    cost=7,
    label="sigmoid_cross_entropy",
    vjp=[
        lambda g, x, target, weight: g * (1 - target + target * weight) * sigmoid(x) * sigmoid(-x),
        lambda g, x, weight: -g * (sigmoid(x) + weight * sigmoid(-x)),
        lambda g, x, target: -g * target * sigmoid(-x),
    ],
)
def _POS_WEIGHTED_SLOPE(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    decay = exp_nonpositive(-abs(x))
    positive = target * weight
    negative = 1 - target
    return where(x < 0, negative * decay - positive, negative - positive * decay) / (1 + decay)


@formula(
    cost=13,
    label="sigmoid_cross_entropy",
    vjp=[
        lambda g, x, target, weight: g * _POS_WEIGHTED_SLOPE(x, target, weight),
        lambda g, x, weight: STRONG_MULTIPLY(
            g, STRONG_MULTIPLY(weight, softplus(-x)) - softplus(x)
        ),
        lambda g, x, target: STRONG_MULTIPLY(g * target, softplus(-x)),
    ],
)
def _POS_WEIGHTED_CROSS_ENTROPY(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    positive = target * weight
    negative = 1 - target
    miss = where(x > 0, negative, 0 - positive)
    return STRONG_MULTIPLY(x, miss) + (positive + negative) * log1p(exp_nonpositive(-abs(x)))


def _variance(p: Tensor) -> Tensor:
    """`p * (1 - p)`, kept above zero by PyTorch's margin, or by less where that would show."""
    margin = _LEAST_VARIANCE**2 if p.dtype == "float64" else _LEAST_VARIANCE
    return (p + margin) * (1 - p + margin)


@formula(
    cost=4,
    vjp=[
        lambda g, p, target: g * (p - target) / _variance(p),
        lambda g, up, p, target: g * up * (p * p - 2 * p * target + target) / _variance(p) ** 2,
        lambda g, up, p: -g * up / maximum((1 - p) * p, _LEAST_VARIANCE),
    ],
)
def _BINARY_CROSS_ENTROPY_GRAD(up: Tensor, p: Tensor, target: Tensor) -> Tensor:
    return up * (p - target) / maximum((1 - p) * p, _LEAST_VARIANCE)


@formula(
    cost=16,
    vjp=[
        lambda g, p, target: _BINARY_CROSS_ENTROPY_GRAD(g, p, target),
        lambda g, p: g * (log1p(-p) - log(p)),
    ],
)
def _BINARY_CROSS_ENTROPY(p: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * maximum(log1p(-p), _LEAST_LOG) - target * maximum(log(p), _LEAST_LOG)


@formula(cost=1, label="mse_loss", vjp=BY_DECOMPOSITION)
def _SQUARED_DIFFERENCE_GRAD(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (a - b) * (2 * g)


@formula(
    cost=1,
    label="mse_loss",
    vjp=[_SQUARED_DIFFERENCE_GRAD, lambda g, a, b: _SQUARED_DIFFERENCE_GRAD(g, b, a)],
)
def _SQUARED_DIFFERENCE(a: Tensor, b: Tensor) -> Tensor:
    difference = a - b
    return difference * difference


def _times_slope(g: Tensor, error: Tensor, delta: float) -> Tensor:
    """As a lambda in that op's own rules, this would leave mypy unable to type the op."""
    return _HUBER_GRAD(g, error, delta)


def _within(g: Tensor, error: Tensor, delta: float) -> Tensor:
    """`g` where Huber's loss curves. At exactly `delta` it does not, as in PyTorch."""
    return where(abs(error) < delta, g, 0)


@formula(
    cost=1,
    label="huber_loss",
    vjp=[
        _times_slope,
        lambda g, up, error, delta: _within(g * up, error, delta),
    ],
)
def _HUBER_GRAD(up: Tensor, error: Tensor, delta: float) -> Tensor:
    return up * minimum(maximum(error, -delta), delta)


@formula(cost=1, label="huber_loss", vjp=[_times_slope])
def _HUBER(error: Tensor, delta: float) -> Tensor:
    size = abs(error)
    near = minimum(size, delta)
    return near * fma(near, -0.5, size)


# A formula has at most three parameters, so only the default `delta` leaves room to subtract too.
@formula(
    cost=1,
    label="huber_loss",
    vjp=[
        lambda g, a, b: _times_slope(g, a - b, 1.0),
        lambda g, up, a, b: _within(g * up, a - b, 1),
        lambda g, up, a, b: _within(-g * up, a - b, 1),
    ],
)
def _UNIT_HUBER_GRAD(up: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _HUBER_GRAD(up, a - b, 1.0)


@formula(
    cost=1,
    label="huber_loss",
    vjp=[lambda g, a, b: _UNIT_HUBER_GRAD(g, a, b), lambda g, a, b: _UNIT_HUBER_GRAD(g, b, a)],
)
def _UNIT_HUBER(a: Tensor, b: Tensor) -> Tensor:
    return _HUBER(a - b, 1.0)


@formula(cost=2, label="l1_loss", vjp=BY_DECOMPOSITION)
def _DISTANCE_GRAD(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * sign(a - b)


@formula(cost=1, label="l1_loss", vjp=[_DISTANCE_GRAD, lambda g, a, b: _DISTANCE_GRAD(g, b, a)])
def _DISTANCE(a: Tensor, b: Tensor) -> Tensor:
    return abs(a - b)


@formula(
    cost=8,
    label="kl_div",
    vjp=[lambda g, target: -g * target, lambda g, logs, target: g * (log(target) + 1 - logs)],
)
def _DIVERGENCE(logs: Tensor, target: Tensor) -> Tensor:
    return where(target == 0, 0, target * (log(target) - logs))


@formula(cost=5, label="kl_div", vjp=BY_DECOMPOSITION)
def _DIVERGENCE_OF_LOGS(logs: Tensor, target: Tensor) -> Tensor:
    return STRONG_MULTIPLY(exp(target), target - logs)


def reduced(name: str, losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    if reduction == "none":
        return losses
    if reduction not in ("mean", "sum"):
        raise ValueError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    axes = tuple(range(losses.ndim))
    if reduction == "mean" and weights is not None:
        return div_no_nan(SUM(losses, axes, False, 1), SUM(weights, axes, False, 1))
    return SUM(losses, axes, False, max(losses.size, 1) if reduction == "mean" else 1)


def _check_same_shape(name: str, prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape:
        raise ValueError(f"{name}: shapes {prediction.shape} and {target.shape} differ")


def check_broadcasts(name: str, what: str, weight: Tensor, x: Tensor) -> None:
    """Raise unless `weight` broadcasts to the shape of `x`. A larger one would add losses."""
    sizes = zip(reversed(weight.shape), reversed(x.shape), strict=False)
    if weight.ndim > x.ndim or not all(own == size or own == 1 for own, size in sizes):
        raise ValueError(f"{name}: a {what} of shape {weight.shape} does not fit shape {x.shape}")


def _elementwise_loss(op: Op, prediction: TensorLike, target: TensorLike, reduction: str) -> Tensor:
    prediction, target = promote_floats(op.label, prediction, target)
    _check_same_shape(op.label, prediction, target)
    return reduced(op.label, op(prediction, target), reduction)


@rounded_once
def sigmoid_cross_entropy(
    logits: TensorLike,
    targets: TensorLike,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """Binary cross-entropy of `sigmoid(logits)`, without overflow.

    `pos_weight` scales the loss of the positive targets. It is broadcast to the logits' shape, so a
    vector has a weight for each class on the last axis.
    """
    if pos_weight is None:
        return _elementwise_loss(_SIGMOID_CROSS_ENTROPY, logits, targets, reduction)
    name = "sigmoid_cross_entropy"
    logits, targets, pos_weight = promote_floats(name, logits, targets, pos_weight)
    _check_same_shape(name, logits, targets)
    check_broadcasts(name, "pos_weight", pos_weight, logits)
    return reduced(name, _POS_WEIGHTED_CROSS_ENTROPY(logits, targets, pos_weight), reduction)


@rounded_once
def binary_cross_entropy(
    probabilities: TensorLike, targets: TensorLike, *, reduction: str = "mean"
) -> Tensor:
    """`-targets * log(probabilities) - (1 - targets) * log(1 - probabilities)`.

    Both must be from 0 to 1, and a logarithm counts as at least -100. If you have the logits, use
    `sigmoid_cross_entropy`, which stays accurate where a probability would round to 0 or 1.
    """
    name = "binary_cross_entropy"
    probabilities, targets = promote_floats(name, probabilities, targets)
    CHECK_RANGE(probabilities, 0.0, 1.0, name, "a probability must be from 0 to 1")
    CHECK_RANGE(targets, 0.0, 1.0, name, "a target must be from 0 to 1")
    return _elementwise_loss(_BINARY_CROSS_ENTROPY, probabilities, targets, reduction)


@rounded_once
def mse_loss(prediction: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    return _elementwise_loss(_SQUARED_DIFFERENCE, prediction, target, reduction)


@rounded_once
def huber_loss(
    prediction: TensorLike, target: TensorLike, *, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it."""
    name = "huber_loss"
    if not real(f"{name}: delta", delta) > 0:
        raise ValueError(f"{name}: delta must be positive, not {delta}")
    if delta == 1:
        return _elementwise_loss(_UNIT_HUBER, prediction, target, reduction)
    prediction, target = promote_floats(name, prediction, target)
    _check_same_shape(name, prediction, target)
    return reduced(name, _HUBER(prediction - target, float(delta)), reduction)


@rounded_once
def l1_loss(prediction: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return _elementwise_loss(_DISTANCE, prediction, target, reduction)


@rounded_once
def kl_div(
    log_probs: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`target * (log(target) - log_probs)`, which is zero where the target is.

    The reduction "batchmean" sums, and divides by the size of the first axis. That gives the mean
    divergence of a batch, where "mean" divides by the number of elements.
    """
    op = _DIVERGENCE_OF_LOGS if log_target else _DIVERGENCE
    if reduction != "batchmean":
        return _elementwise_loss(op, log_probs, target, reduction)
    losses = _elementwise_loss(op, log_probs, target, "none")
    return SUM(losses, tuple(range(losses.ndim)), False, max((*losses.shape[:1], 1)))
