"""PyTorch's forms of the losses, which the modules of `nn` and the PyTorch backend share."""

from __future__ import annotations

from collections.abc import Callable

from ...core.promotion import promote_floats
from ...core.tensor import Tensor
from ...core.typing import TensorLike
from ..precision import rounded_once
from ..shape.manipulation import moveaxis
from .losses import check_broadcasts, huber_loss, l1_loss, reduced


def classes_last(x: Tensor) -> Tensor:
    """PyTorch's classes are axis 1, unless there is no batch."""
    return moveaxis(x, 1, -1) if x.ndim > 2 else x


@rounded_once
def weighted_loss(
    loss: Callable[..., Tensor],
    prediction: TensorLike,
    target: TensorLike,
    weight: Tensor | None,
    reduction: str,
    **options: Tensor | float | None,
) -> Tensor:
    """An elementwise loss times `weight`. A mean still divides by the number of elements."""
    if weight is None:
        return loss(prediction, target, reduction=reduction, **options)
    name, losses = loss.__name__, loss(prediction, target, reduction="none", **options)
    losses, weight = promote_floats(name, losses, weight)
    check_broadcasts(name, "weight", weight, losses)
    return reduced(name, losses * weight, reduction)


@rounded_once
def smooth_l1_loss(
    prediction: TensorLike, target: TensorLike, *, reduction: str, beta: float
) -> Tensor:
    """Huber's loss, scaled to a slope of 1."""
    if beta == 0:
        return l1_loss(prediction, target, reduction=reduction)
    losses = huber_loss(prediction, target, reduction=reduction, delta=beta)
    return losses if beta == 1 else losses / beta
