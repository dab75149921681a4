"""Losses. Each takes `(prediction, target)`, and its mean over nothing is zero."""

from __future__ import annotations

from typing import Any

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.promotion import as_float, as_indices, as_tensor, promote_floats, promote_optional
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ...kernels.launchers import softmax as _softmax
from ...kernels.launchers.indexing import REFUSED
from ..arguments import integer, named, real
from ..basic import BROADCAST, RESHAPE, SUM_TO
from ..formulas import fma, formula
from ..host import refuse
from ..linalg.matrix_products import BROADCAST_MUL
from ..math.arithmetic import STRONG_MULTIPLY, abs, div_no_nan, log, maximum, minimum, sign
from ..math.logic import CHECK_RANGE, isinf, where
from ..math.reductions import SUM, sum
from ..math.transcendental import exp, exp_nonpositive, log1p, sigmoid
from ..precision import rounded_once
from ..shape.creation import add_n, arange, full
from ..shape.indexing import GATHER, take
from .activations import log_softmax, row_sums, softmax, softplus

__all__ = [
    "binary_cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
]

_NAME = "softmax_cross_entropy"
# PyTorch's limits, which keep the loss and the gradient of a certain but wrong prediction finite.
_LEAST_LOG = -100
_LEAST_VARIANCE = 1e-12


def _column(x: Tensor) -> Tensor:
    return RESHAPE(x, (*x.shape, 1))


def _smoothed(targets: Tensor, smoothing: float) -> Tensor:
    return targets * (1 - smoothing) + smoothing / targets.shape[-1] if smoothing else targets


def _class_rule(
    g: Any, out: Any, abstract_logits: Tensor, labels: Tensor, ignored: Any, smoothing: float
) -> list[Any]:
    by_loss = None if g[0] is None else BROADCAST_MUL(_column(g[0]), out[1])
    if g[1] is None:
        return [by_loss, None]
    # The probabilities are recovered from backprop, so that the logits need not be kept.
    hits = (_column(labels) == arange(abstract_logits.shape[-1])).astype(abstract_logits.dtype)
    chances = out[1] + _smoothed(hits, smoothing)
    if ignored is not None:
        chances = where(_column(labels) != ignored, chances, 0)
    return [add_n([by_loss, chances * (g[1] - row_sums(g[1] * chances))]), None]


def _probability_rule(
    needs: Any, g: Any, out: Any, logits: Tensor, labels: Tensor, smoothing: float
) -> list[Any]:
    by_logits, by_targets = [], []
    if g[0] is not None:
        by_logits.append(BROADCAST_MUL(_column(g[0]), out[1]) if needs[0] else None)
        by_targets.append(
            STRONG_MULTIPLY(_column(-g[0]), log_softmax(logits)) if needs[1] else None
        )
    if g[1] is not None:
        chances = softmax(logits)
        centered = g[1] - row_sums(g[1] * chances)
        by_logits.append(chances * centered * row_sums(_smoothed(labels, smoothing)))
        by_targets.append(-centered)
    return [add_n(by_logits), add_n(by_targets) * (1 - smoothing) if needs[1] else None]


def _cross_entropy_in_ops(
    logits: Tensor, labels: Tensor, ignored: int | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    classes, kept = logits.shape[-1], full((), True)
    if not labels._is_float:
        column = labels.astype("int64")[..., None]
        kept = kept if ignored is None else column != ignored
        bad = kept & ((column < 0) | (column >= classes))
        refuse(bad, _softmax.cross_entropy, logits, labels, ignored, smoothing)
        labels = (column == arange(classes)).astype(logits.dtype)
    targets, logs = labels * (1 - smoothing) + smoothing / classes, log_softmax(logits)
    losses = 0 - row_sums(where((targets == 0) & isinf(logs), 0, targets * logs))
    return where(kept, losses, 0)[..., 0], where(kept, exp(logs) * row_sums(targets) - targets, 0)


# Each gives the rows' losses and `backprop`, their gradient, which is differentiable too.
CROSS_ENTROPY = Op(
    _NAME,
    _softmax.cross_entropy_in_any_layout,
    "logits labels",
    "ignored smoothing",
    backward=_class_rule,
    decomposition=_cross_entropy_in_ops,
    can_fail=True,
    overwrites=True,
    batch=with_leading_axis,
)
_WITH_PROBABILITIES = Op(
    "cross_entropy_of_probabilities",
    _softmax.cross_entropy_in_any_layout,
    "logits labels",
    "ignored smoothing",
    label=_NAME,
    backward=_probability_rule,
    decomposition=_cross_entropy_in_ops,
    batch=with_leading_axis,
)


def _kept(labels: Tensor, ignored: int | None) -> Tensor:
    labels = labels.astype("int64")
    return labels >= 0 if ignored is None else labels != ignored


def _weights_of(labels: Tensor, kept: Tensor, weight: Tensor) -> Tensor:
    return where(kept, take(weight, where(kept, labels.astype("int64"), 0)), 0)


def _weighted_rule(
    needs: Any,
    g: Any,
    out: Any,
    logits: Tensor,
    labels: Tensor,
    weight: Tensor,
    ignored: Any,
    smoothing: float,
) -> list[Any]:
    if g[1] is None and not needs[2]:
        return [BROADCAST_MUL(_column(g[0]), out[1]), None, None]
    kept = _column(_kept(labels, ignored))
    hits = (_column(labels) == arange(weight.size)).astype(logits.dtype)
    shares = where(kept, _smoothed(hits, smoothing), 0)
    given = where(kept, logits, 0), shares * weight
    by_logits, by_targets = _probability_rule(needs[::2], g, out, *given, 0.0)
    by_weight = SUM_TO(where(kept, by_targets, 0) * shares, weight.shape) if needs[2] else None
    return [by_logits, None, by_weight]


def _weighted_in_two_passes(
    logits: Tensor, labels: Tensor, weight: Tensor, ignored: int | None, smoothing: float
) -> tuple[Tensor, Tensor]:
    losses, slopes = CROSS_ENTROPY(logits, labels, ignored, 0.0)
    kept = _kept(labels, ignored)
    own = _weights_of(labels, kept, weight) * (1 - smoothing)
    evenly = BROADCAST(weight * (smoothing / weight.size), logits.shape)
    spread, more = _WITH_PROBABILITIES(where(_column(kept), logits, 0), evenly, None, 0.0)
    return (
        STRONG_MULTIPLY(losses, own) + where(kept, spread, 0),
        where(_column(kept), _column(own) * slopes + more, 0),
    )


# With smoothing, every class's weight counts in each row, so it cannot be applied afterwards.
_WEIGHTED = Op(
    "weighted_cross_entropy",
    _softmax.weighted_cross_entropy,
    "logits labels weight",
    "ignored smoothing",
    label=_NAME,
    backward=_weighted_rule,
    decomposition=_weighted_in_two_passes,
    can_fail=True,
)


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


@formula(
    cost=1,
    label="huber_loss",
    vjp=[  # at exactly `delta` the curvature counts as zero, as in PyTorch
        lambda g, a, b, delta: where(abs(a - b) < delta, g, 0),
        lambda g, a, b, delta: where(abs(a - b) < delta, -g, 0),
    ],
)
def _HUBER_SLOPE(a: Tensor, b: Tensor, delta: float) -> Tensor:
    return minimum(maximum(a - b, -delta), delta)


@formula(
    cost=1,
    label="huber_loss",
    vjp=[
        lambda g, a, b, delta: g * _HUBER_SLOPE(a, b, delta),
        lambda g, a, b, delta: g * _HUBER_SLOPE(b, a, delta),
    ],
)
def _HUBER(a: Tensor, b: Tensor, delta: float) -> Tensor:
    size = abs(a - b)
    near = minimum(size, delta)
    return near * fma(near, -0.5, size)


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
    if reduction == "mean" and weights is not None:
        return div_no_nan(sum(losses), sum(weights))
    count = max(losses.size, 1) if reduction == "mean" else 1
    return SUM(losses, tuple(range(losses.ndim)), False, count)


@rounded_once
def softmax_cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    weight: TensorLike | None = None,
) -> Tensor:
    """Cross-entropy over the last axis. Labels are integers, or probabilities shaped like logits.

    Rows labelled `ignore_index` count for nothing. `weight` is per class; with integer labels the
    mean then divides by the weights of the labels that were kept.
    """
    ignored, smoothing = _softmax.loss_options(ignore_index, label_smoothing)
    targets = as_tensor(_NAME, labels)
    if weight is None:
        logits = as_float(_NAME, logits)
    else:
        logits, weight = promote_optional(_NAME, logits, weight)
        if weight.shape != logits.shape[-1:]:
            raise ValueError(
                f"{_NAME}: a weight of shape {weight.shape} does not fit shape {logits.shape}"
            )
    if targets._is_float:
        logits, targets = promote_floats(_NAME, logits, labels)
        if weight is not None and targets.shape == logits.shape:
            targets, smoothing = (
                STRONG_MULTIPLY(_smoothed(targets, smoothing), weight.astype(targets.dtype)),
                0.0,
            )
        return reduced(
            _NAME, _WITH_PROBABILITIES(logits, targets, ignored, smoothing)[0], reduction
        )
    if weight is None:
        losses = CROSS_ENTROPY(logits, targets, ignored, smoothing)[0]
        if ignored is None or reduction != "mean":
            return reduced(_NAME, losses, reduction)
        return reduced(_NAME, losses, reduction, _kept(targets, ignored).astype(logits.dtype))
    if smoothing:
        losses = _WEIGHTED(logits, targets, weight, ignored, smoothing)[0]
    else:
        losses = CROSS_ENTROPY(logits, targets, ignored, 0.0)[0]
    weights = _weights_of(targets, _kept(targets, ignored), weight)
    return reduced(
        _NAME, losses if smoothing else STRONG_MULTIPLY(losses, weights), reduction, weights
    )


def _check_same_shape(name: str, prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape:
        raise ValueError(f"{name}: shapes {prediction.shape} and {target.shape} differ")


def check_broadcasts(name: str, what: str, weight: Tensor, x: Tensor) -> None:
    """Raise unless `weight` broadcasts to the shape of `x`. A larger one would add losses."""
    sizes = zip(reversed(weight.shape), reversed(x.shape), strict=False)
    if weight.ndim > x.ndim or not all(own == size or own == 1 for own, size in sizes):
        raise ValueError(f"{name}: a {what} of shape {weight.shape} does not fit shape {x.shape}")


def _elementwise_loss(
    op: Op, prediction: TensorLike, target: TensorLike, reduction: str, *attrs: float
) -> Tensor:
    prediction, target = promote_floats(op.label, prediction, target)
    _check_same_shape(op.label, prediction, target)
    return reduced(op.label, op(prediction, target, *attrs), reduction)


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
    if not real("huber_loss: delta", delta) > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    return _elementwise_loss(_HUBER, prediction, target, reduction, float(delta))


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


@named
@rounded_once
def nll_loss(
    log_probs: TensorLike,
    labels: TensorLike,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
    weight: TensorLike | None = None,
) -> Tensor:
    """Minus the log-probability of each label. The classes are the last axis.

    The options are those of `softmax_cross_entropy`.
    """
    name, labels = "nll_loss", as_indices("nll_loss", labels)
    log_probs, weight = promote_optional(name, log_probs, weight)
    if not log_probs.ndim or labels.shape != log_probs.shape[:-1]:
        raise ValueError(f"labels of shape {labels.shape} do not fit shape {log_probs.shape}")
    if weight is not None and weight.shape != log_probs.shape[-1:]:
        raise ValueError(f"a weight of shape {weight.shape} does not fit shape {log_probs.shape}")
    kept = None if ignore_index is None else labels != integer("ignore_index", ignore_index)
    labels = labels if kept is None else where(kept, labels, 0)
    picked = GATHER(log_probs, _column(labels), labels.ndim, True, REFUSED, name)
    if kept is None and weight is None and reduction != "none":
        return 0 - reduced(name, picked, reduction)
    losses = -RESHAPE(picked, labels.shape)
    weights = None if weight is None else take(weight, labels)
    if kept is not None:
        losses = where(kept, losses, 0)
        weights = kept.astype(losses.dtype) if weights is None else where(kept, weights, 0)
    losses = losses if weight is None else STRONG_MULTIPLY(losses, weights)
    return reduced(name, losses, reduction, weights)
