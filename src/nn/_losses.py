"""Losses and similarities as modules."""

from __future__ import annotations

from .. import ops
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.nn.similarities import cosine_similarity
from ._common import like_weights
from ._module import Module


class L1Loss(Module):
    """The absolute error."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, prediction: TensorLike, target: TensorLike) -> Tensor:
        """Apply `l1_loss`."""
        return ops.l1_loss(prediction, target, reduction=self.reduction)


class NLLLoss(Module):
    """Minus the log-probability of each label. As in PyTorch, the classes are axis 1."""

    weight: Variable | None

    def __init__(
        self, weight: TensorLike | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, log_probs: TensorLike, labels: TensorLike) -> Tensor:
        """Apply `nll_loss`."""
        log_probs = like_weights(log_probs, self.weight)
        return ops.nll_loss(
            ops.moveaxis(log_probs, 1, -1) if log_probs.ndim > 2 else log_probs,
            labels,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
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
