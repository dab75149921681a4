"""Losses over classes, which are the last axis. Their mean over nothing is zero."""

from __future__ import annotations

from typing import Any

from ...core.batching import with_leading_axis
from ...core.dispatch import Op, Partial
from ...core.promotion import as_float, as_indices, as_tensor, promote_floats, promote_optional
from ...core.tensor import Tensor
from ...core.typing import Sizes, TensorLike
from ...kernels.launchers import softmax as _softmax
from ...kernels.launchers.indexing import REFUSED, SKIPPED
from ...kernels.launchers.nll import nll
from ..arguments import integer, named
from ..basic import BROADCAST, RESHAPE, SUM_TO
from ..host import refuse
from ..linalg.matrix_products import BROADCAST_MUL
from ..math.arithmetic import STRONG_MULTIPLY
from ..math.logic import isinf, where
from ..math.transcendental import exp
from ..precision import rounded_once
from ..shape.creation import add_n, arange, full, stop_gradient
from ..shape.indexing import GATHER, SCATTER_ADD, take
from .activations import log_softmax, row_sums, softmax
from .losses import reduced

__all__ = ["nll_loss", "softmax_cross_entropy"]

_NAME = "softmax_cross_entropy"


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


def _nll_rule(g: Any, out: Any, log_probs_shape: Sizes) -> list[Any]:
    attrs = log_probs_shape, len(log_probs_shape) - 1, True, SKIPPED, "nll_loss"
    return [Partial(SCATTER_ADD, out[1], _column(-g[0]), *attrs), None]


def _nll_in_ops(log_probs: Tensor, labels: Tensor, ignored: int | None) -> tuple[Tensor, ...]:
    column = _column(labels)
    kept = full(column.shape, True) if ignored is None else column != ignored
    picked = GATHER(log_probs, where(kept, column, 0), labels.ndim, True, REFUSED, "nll_loss")
    losses = where(kept, 0 - picked, 0)
    return losses[..., 0], where(kept, column, -1), kept.astype(losses.dtype)[..., 0]


# Gives the rows' losses, their classes, and which of them count. Only the losses have a
# derivative, so callers stop the gradient of the last.
_NLL = Op(
    "nll_loss",
    nll,
    "log_probs labels",
    "ignored",
    backward=_nll_rule,
    decomposition=_nll_in_ops,
    can_fail=True,
    batch=with_leading_axis,
)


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
    ignored = None if ignore_index is None else integer("ignore_index", ignore_index)
    losses, places, kept = _NLL(log_probs, labels, ignored)
    if weight is None:
        return reduced(name, losses, reduction, None if ignored is None else stop_gradient(kept))
    weights = GATHER(weight, RESHAPE(places, labels.shape), 0, False, SKIPPED, name)
    return reduced(name, STRONG_MULTIPLY(losses, weights), reduction, weights)
