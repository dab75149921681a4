"""The rules for losses."""

import functools
import math
from collections.abc import Callable

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.loss_variants import classes_last, smooth_l1_loss, weighted_loss
from ..aten_rules import RULES, require, rule

_REDUCTIONS = "none", "mean", "sum"
_COSINE_EPS = 9.999999960041972e-13  # 1e-12 in float32, which PyTorch adds to a squared length


def _class_loss(
    op: Callable[..., Tensor],
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Tensor:
    require(labels.dtype == "int64", f"targets of {labels.dtype}")
    how, kept = _REDUCTIONS[reduction], labels != ignore_index
    loss = functools.partial(op, classes_last(scores), labels, ignore_index=ignore_index)
    if how != "mean":
        return loss(reduction=how, weight=weight)
    if weight is None:  # our mean over nothing is zero. PyTorch's is NaN, with a gradient of zero
        return ops.where(ops.any(kept), loss(), math.nan)
    total = ops.sum(ops.where(kept, ops.take(weight, ops.where(kept, labels, 0)), 0))
    return loss(reduction="sum", weight=weight) / total


@rule("cross_entropy_loss")
def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    op = functools.partial(ops.softmax_cross_entropy, label_smoothing=smoothing)
    if not target._is_float:
        return _class_loss(op, logits, target, weight, reduction, ignore_index)
    require(logits.size and ignore_index < 0, "an empty batch, or probabilities to ignore")
    how = _REDUCTIONS[reduction]
    return op(classes_last(logits), classes_last(target), weight=weight, reduction=how)


rule("nll_loss_nd nll_loss nll_loss2d")(functools.partial(_class_loss, ops.nll_loss))


def _loss(
    op: Callable[..., Tensor],
    x: Tensor,
    target: Tensor,
    reduction: int,
    weight: Tensor | None = None,
    **options: Tensor | float | None,
) -> Tensor:
    require(x.size and target._is_float, "an empty batch, or targets that are not floats")
    return weighted_loss(op, x, target, weight, _REDUCTIONS[reduction], **options)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (ops.mean if reduction == 1 else ops.sum)(losses) if reduction else losses


rule("mse_loss")(functools.partial(_loss, ops.mse_loss))
rule("huber_loss")(lambda x, y, how, delta: _loss(ops.huber_loss, x, y, how, delta=delta))
rule("smooth_l1_loss")(lambda x, y, how, beta: _loss(smooth_l1_loss, x, y, how, beta=beta))


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, how: int) -> Tensor:
    require(x.dtype != "float64", "float64")  # where PyTorch's second derivatives are 1e-12 off
    return _loss(ops.binary_cross_entropy, x, target, how, weight)


@rule("binary_cross_entropy_with_logits")
def _sigmoid_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    return _loss(ops.sigmoid_cross_entropy, x, target, reduction, weight, pos_weight=positive)


def _hinge(x: Tensor) -> Tensor:
    """`clamp_min`, whose gradient at zero depends on PyTorch's release."""
    clamped: Tensor = RULES["clamp_min"].function(x, 0.0)
    return clamped


@rule("margin_ranking_loss", "result")
def _margin_ranking(a: Tensor, b: Tensor, sign: Tensor, margin: float, reduction: int) -> Tensor:
    return _reduced(_hinge(-sign * (a - b) + margin), reduction)


@rule("hinge_embedding_loss", takes="fractions")
def _hinge_embedding(x: Tensor, sign: Tensor, margin: float, reduction: int) -> Tensor:
    require(x._is_float, "integers or booleans here")
    losses = ops.where(sign != 1, _hinge(margin - x), 0) + ops.where(sign != -1, x, 0)
    return _reduced(losses, reduction)


@rule("cosine_embedding_loss", "result")
def _cosine_embedding(a: Tensor, b: Tensor, sign: Tensor, margin: float, reduction: int) -> Tensor:
    squares = (ops.sum(a * a, -1) + _COSINE_EPS) * (ops.sum(b * b, -1) + _COSINE_EPS)
    cosine = ops.sum(a * b, -1) / ops.sqrt(squares)
    losses = ops.where(sign == 1, 1 - cosine, 0) + ops.where(sign == -1, _hinge(cosine - margin), 0)
    return _reduced(losses, reduction)
