"""Layer, RMS, batch, group and instance normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..core.context import changed
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..kernels.arrays.array import is_bfloat16
from ..ops.nn.group_norm import group_norm
from ..ops.nn.normalization import move_average
from ._common import check_probability, check_sizes, like_weights, per_axis
from ._module import Module


class _TrailingNorm(Module):
    """Normalises over the last axes, which the ops see merged into one."""

    def __init__(self, normalized_shape: int | Sequence[int], elementwise_affine: bool) -> None:
        axes = len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1
        self.normalized_shape = per_axis(self, "normalized_shape", normalized_shape, max(axes, 1))
        self.weight = Variable(ops.ones(self.normalized_shape)) if elementwise_affine else None

    def _normalize(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _apply(self, x: TensorLike, *parameters: Variable | None) -> Tensor:
        x = like_weights(x, self.weight)
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            raise ValueError(
                f"{type(self).__name__}: shape {x.shape} does not end in {self.normalized_shape}"
            )
        if axes == 1:
            return self._normalize(x, *parameters)
        rows = ops.reshape(x, (*x.shape[:-axes], math.prod(self.normalized_shape)))
        flat = (None if each is None else ops.reshape(each, (-1,)) for each in parameters)
        return ops.reshape(self._normalize(rows, *flat), x.shape)


class LayerNorm(_TrailingNorm):
    """Gives the last axes mean 0 and variance 1, then scales and shifts each element."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = eps
        shifted = elementwise_affine and bias
        self.bias = Variable(ops.zeros(self.normalized_shape)) if shifted else None

    def forward(self, x: TensorLike) -> Tensor:
        """Normalise (..., *normalized_shape)."""
        return self._apply(x, self.weight, self.bias)

    def _normalize(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        return ops.layer_norm(x, parameters[0], parameters[1], eps=self.eps)


class RMSNorm(_TrailingNorm):
    """Divides the last axes by their root mean square. `eps` defaults to the dtype's epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = eps

    def forward(self, x: TensorLike) -> Tensor:
        """Normalise (..., *normalized_shape)."""
        return self._apply(x, self.weight)

    def _normalize(self, x: Tensor, *parameters: Tensor | None) -> Tensor:
        dtype = np.float64 if x.dtype == np.float64 else np.float32
        eps = float(np.finfo(dtype).eps) if self.eps is None else self.eps
        return ops.rms_norm(x, parameters[0], eps=eps)


class _BatchNorm(Module):
    _counter_names = frozenset({"num_batches_tracked"})
    _ranks: tuple[int, ...]
    running_mean: Variable | None
    running_var: Variable | None
    num_batches_tracked: Variable | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        check_sizes(self, num_features=num_features)
        self.num_features = num_features
        self.eps = eps
        self.momentum = check_probability(self, "momentum", momentum)
        zeros, ones = ops.zeros((num_features,)), ops.ones((num_features,))
        self.weight = Variable(ones) if affine else None
        self.bias = Variable(zeros) if affine else None
        starts: dict[str, TensorLike] = {
            "running_mean": zeros,
            "running_var": ones,
            "num_batches_tracked": np.int64(0),
        }
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: TensorLike) -> Tensor:
        """Normalise each channel by the batch's statistics, or by the running ones in `eval`."""
        x = like_weights(x, self.running_mean if self.weight is None else self.weight)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(map(str, self._ranks))} axes with "
                f"{self.num_features} channels on the second, got shape {x.shape}"
            )
        training = self.training
        result = ops.batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            training=training or self.running_mean is None,
            momentum=self.momentum,
            eps=self.eps,
        )
        if training and self.num_batches_tracked is not None:
            self.num_batches_tracked.assign_add(1)
        return result


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of (batch, channels, height, width)."""

    _ranks = (4,)


class GroupNorm(Module):
    """Normalises each sample's `num_groups` runs of channels, then scales and shifts each one."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        check_sizes(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: {num_groups} groups do not divide {num_channels} channels"
            )
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.weight = Variable(ops.ones(num_channels)) if affine else None
        self.bias = Variable(ops.zeros(num_channels)) if affine else None

    def forward(self, x: TensorLike) -> Tensor:
        """Normalise (batch, channels, ...)."""
        x = like_weights(x, self.weight)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm2d(_BatchNorm):
    """Normalises each channel of each image by its own mean and variance."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, x: TensorLike) -> Tensor:
        """Normalise (batch, channels, height, width), or one sample.

        Running statistics, if they are tracked, take the place of an image's own in `eval`.
        """
        mean, variance = self.running_mean, self.running_var
        x = like_weights(x, mean if self.weight is None else self.weight)
        if x.ndim not in (3, 4) or x.shape[-3] != self.num_features:
            raise ValueError(
                f"InstanceNorm2d: expected images of {self.num_features} channels, got {x.shape}"
            )
        if x.ndim == 3:
            return ops.squeeze(self.forward(x[None]), 0)
        if mean is not None and not self.training:
            return ops.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        if math.prod(x.shape[2:]) < 2:
            raise ValueError(f"InstanceNorm2d: an image needs more than one pixel, got {x.shape}")
        out = group_norm(x, self.num_features, self.weight, self.bias, self.eps)
        if mean is not None and variance is not None and len(x):
            with changed(recorders=()):
                wide = x.astype(np.float32) if is_bfloat16(x.dtype) else x
                spread = ops.mean(ops.var(wide, (2, 3), correction=1), 0)
                center = ops.mean(wide, (0, 2, 3))
            move_average(mean, center, self.momentum)
            move_average(variance, spread, self.momentum)
        return out
