"""Losses and similarities as modules."""

from __future__ import annotations

from .. import ops
from ..core.promotion import as_float, as_tensor, promote_floats
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.arguments import integer, real
from ..ops.nn.loss_variants import classes_last, smooth_l1_loss, weighted_loss
from ..ops.nn.similarities import cosine_similarity
from ._common import check_probability, like_weights
from ._module import Module


def _register_weights(loss: Module, **weights: TensorLike | None) -> None:
    """Keep them as floats even if they are whole numbers, since inputs are cast to their dtype."""
    for name, weight in weights.items():
        what = f"{type(loss).__name__}: {name}"
        loss.register_buffer(name, None if weight is None else as_float(what, weight))


class L1Loss(Module):
    """The absolute error."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, prediction: TensorLike, target: TensorLike) -> Tensor:
        """Apply `l1_loss`."""
        return ops.l1_loss(prediction, target, reduction=self.reduction)


class MSELoss(Module):
    """The squared error."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, prediction: TensorLike, target: TensorLike) -> Tensor:
        """Apply `mse_loss`."""
        return ops.mse_loss(prediction, target, reduction=self.reduction)


class HuberLoss(Module):
    """Half the squared error up to `delta`, and linear beyond it."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        if not real("HuberLoss: delta", delta) > 0:
            raise ValueError(f"HuberLoss: delta must be positive, not {delta}")
        self.reduction = reduction
        self.delta = float(delta)

    def forward(self, prediction: TensorLike, target: TensorLike) -> Tensor:
        """Apply `huber_loss`."""
        return ops.huber_loss(prediction, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(Module):
    """The absolute error less `beta / 2`, with a parabola in its place up to `beta`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        if not real("SmoothL1Loss: beta", beta) >= 0:
            raise ValueError(f"SmoothL1Loss: beta must be at least 0, not {beta}")
        self.reduction = reduction
        self.beta = float(beta)

    def forward(self, prediction: TensorLike, target: TensorLike) -> Tensor:
        """Apply `huber_loss` and divide by `beta`, or apply `l1_loss` if that is zero."""
        return smooth_l1_loss(prediction, target, reduction=self.reduction, beta=self.beta)


class BCELoss(Module):
    """Binary cross-entropy of probabilities. `weight` is broadcast to their shape."""

    weight: Variable | None

    def __init__(self, weight: TensorLike | None = None, *, reduction: str = "mean") -> None:
        _register_weights(self, weight=weight)
        self.reduction = reduction

    def forward(self, probabilities: TensorLike, targets: TensorLike) -> Tensor:
        """Apply `binary_cross_entropy`."""
        return weighted_loss(
            ops.binary_cross_entropy, probabilities, targets, self.weight, self.reduction
        )


class BCEWithLogitsLoss(Module):
    """Binary cross-entropy of `sigmoid(logits)`.

    `weight` scales each loss, and `pos_weight` only the part of the positive targets. Both are
    broadcast to the logits' shape, so for images a weight for each class has shape (classes, 1, 1).
    """

    weight: Variable | None
    pos_weight: Variable | None

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        reduction: str = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        _register_weights(self, weight=weight, pos_weight=pos_weight)
        self.reduction = reduction

    def forward(self, logits: TensorLike, targets: TensorLike) -> Tensor:
        """Apply `sigmoid_cross_entropy`."""
        loss, positive = ops.sigmoid_cross_entropy, self.pos_weight
        return weighted_loss(
            loss, logits, targets, self.weight, self.reduction, pos_weight=positive
        )


class NLLLoss(Module):
    """Minus the log-probability of each label. As in PyTorch, the classes are axis 1."""

    weight: Variable | None

    def __init__(
        self, weight: TensorLike | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        _register_weights(self, weight=weight)
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, log_probs: TensorLike, labels: TensorLike) -> Tensor:
        """Apply `nll_loss`."""
        return ops.nll_loss(
            classes_last(like_weights(log_probs, self.weight)),
            labels,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            weight=self.weight,
        )


class CrossEntropyLoss(Module):
    """Cross-entropy of `softmax(logits)`. As in PyTorch, the classes are axis 1.

    Labels are integers, shaped like the logits without that axis, or probabilities shaped like the
    logits. Logits with one axis are a single example.
    """

    weight: Variable | None

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        _register_weights(self, weight=weight)
        self.ignore_index = integer("CrossEntropyLoss: ignore_index", ignore_index)
        self.reduction = reduction
        self.label_smoothing = check_probability(self, "label_smoothing", label_smoothing)

    def forward(self, logits: TensorLike, labels: TensorLike) -> Tensor:
        """Apply `softmax_cross_entropy`."""
        logits, given = like_weights(logits, self.weight), as_tensor("CrossEntropyLoss", labels)
        shape, are_probabilities = logits.shape, given._is_float
        rows = (shape[0], *shape[2:]) if logits.ndim > 1 else ()
        if given.shape != (shape if are_probabilities else rows):
            raise ValueError(
                f"CrossEntropyLoss: {given.dtype} labels of shape {given.shape} do not fit logits "
                f"of shape {shape}, whose classes are axis {int(logits.ndim > 1)}. Give integers "
                f"of shape {rows}, or probabilities of shape {shape}"
            )
        if are_probabilities and logits.ndim > 2:
            labels = classes_last(promote_floats("CrossEntropyLoss", logits, labels)[1])
        return ops.softmax_cross_entropy(
            classes_last(logits),
            labels if are_probabilities else given,
            reduction=self.reduction,
            # The default names no class. Any other is refused beside probabilities.
            ignore_index=None if are_probabilities and self.ignore_index < 0 else self.ignore_index,
            label_smoothing=self.label_smoothing,
            weight=self.weight,
        )


class KLDivLoss(Module):
    """The Kullback-Leibler divergence of a target from log-probabilities."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = reduction
        self.log_target = log_target

    def forward(self, log_probs: TensorLike, target: TensorLike) -> Tensor:
        """Apply `kl_div`."""
        return ops.kl_div(log_probs, target, reduction=self.reduction, log_target=self.log_target)


class CosineSimilarity(Module):
    """The cosine of the angle between vectors along axis `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim = dim
        self.eps = eps

    def forward(self, a: TensorLike, b: TensorLike) -> Tensor:
        """Apply `cosine_similarity`."""
        return cosine_similarity(a, b, self.dim, eps=self.eps)


class CTCLoss(Module):
    """Connectionist temporal classification. Unlike in PyTorch, the batch is the first axis."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity

    def forward(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike,
        target_lengths: TensorLike,
    ) -> Tensor:
        """Apply `ctc_loss`."""
        return ops.ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
        )
