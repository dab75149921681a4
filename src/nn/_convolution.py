"""Convolution and pooling layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ._common import check_sizes, like_weights, per_axis, uniform_weights
from ._module import Module

_Size = int | Sequence[int]


class _Convolution(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size | str = 0,
        dilation: _Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check_sizes(self, in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{type(self).__name__}: {groups} groups do not divide {in_channels} input "
                f"and {out_channels} output channels"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, self._axes)
        self.stride = per_axis(self, "stride", stride, self._axes)
        self.dilation = per_axis(self, "dilation", dilation, self._axes)
        self.groups = groups
        totals = self._total_padding(padding)
        self.padding = tuple(total // 2 for total in totals)
        self._trailing = tuple(total % 2 for total in totals)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan = math.prod(shape[1:])
        self.weight = uniform_weights(shape, fan)
        self.bias = uniform_weights((out_channels,), fan) if bias else None

    def _total_padding(self, padding: _Size | str) -> list[int]:
        """The padding of both ends of each axis together; odd for an even filter and "same"."""
        if not isinstance(padding, str):
            return [2 * size for size in per_axis(self, "padding", padding, self._axes, least=0)]
        if padding == "valid":
            return [0] * self._axes
        if padding != "same" or set(self.stride) != {1}:
            raise ValueError(
                f"{type(self).__name__}: padding must be a size, 'valid', or 'same' with stride 1; "
                f"got {padding!r} with stride {self.stride}"
            )
        return [gap * (size - 1) for gap, size in zip(self.dilation, self.kernel_size, strict=True)]

    def _convolve(self, op: Callable[..., Tensor], x: TensorLike) -> Tensor:
        x = like_weights(x, self.weight)
        if any(self._trailing) and x.ndim > self._axes:
            leading = [(0, 0)] * (x.ndim - self._axes)
            x = ops.pad(x, leading + [(0, extra) for extra in self._trailing])
        return op(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class Conv1d(_Convolution):
    """A convolution along one axis, with `weight` of shape (out, in / groups, kernel_size)."""

    _axes = 1

    def forward(self, x: TensorLike) -> Tensor:
        """Convolve (batch, channels, length), or one sample."""
        return self._convolve(ops.conv1d, x)


class Conv2d(_Convolution):
    """A convolution over images, with `weight` of shape (out, in / groups, height, width)."""

    _axes = 2

    def forward(self, x: TensorLike) -> Tensor:
        """Convolve (batch, channels, height, width), or one sample."""
        return self._convolve(ops.conv2d, x)


class _Pooling(Module):
    def __init__(self, kernel_size: _Size, stride: _Size | None = None, padding: _Size = 0) -> None:
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, 2)
        self.stride = self.kernel_size if stride is None else per_axis(self, "stride", stride, 2)
        self.padding = per_axis(self, "padding", padding, 2, least=0)

    def _pool(self, op: Callable[..., Tensor], x: TensorLike) -> Tensor:
        return op(x, self.kernel_size, stride=self.stride, padding=self.padding)


class MaxPool2d(_Pooling):
    """The maximum of each window. The stride defaults to the window's size."""

    def forward(self, x: TensorLike) -> Tensor:
        """Pool (batch, channels, height, width), or one sample."""
        return self._pool(ops.max_pool2d, x)


class AvgPool2d(_Pooling):
    """The mean of each window, padding included. The stride defaults to the window's size."""

    def forward(self, x: TensorLike) -> Tensor:
        """Pool (batch, channels, height, width), or one sample."""
        return self._pool(ops.avg_pool2d, x)
