"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.nn.convolution import PADDING_MODES, checked_padding_mode, conv1d, conv2d
from ..ops.nn.convolution_variants import conv3d, conv_transpose1d, conv_transpose2d
from ._common import check_sizes, like_weights, per_axis, uniform_weights
from ._module import Module

_Size = int | Sequence[int]


class _Convolution(Module):
    _op: Callable[..., Tensor]
    _axes: int
    _is_transposed = False
    padding_mode = "zeros"  # for a pickle from before there was this option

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
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode != "zeros":
            self.padding_mode = checked_padding_mode(padding_mode)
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
        rows, columns = (
            (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        )
        shape = (rows, columns // groups, *self.kernel_size)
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

    def forward(self, x: TensorLike) -> Tensor:
        """Convolve (batch, channels) and the window's axes, or one sample."""
        x = like_weights(x, self.weight)
        padding = self.padding
        if any(self._trailing) and x.ndim > self._axes:
            widths = [
                (each, each + extra) for each, extra in zip(padding, self._trailing, strict=True)
            ]
            x = ops.pad(
                x, [(0, 0)] * (x.ndim - self._axes) + widths, PADDING_MODES[self.padding_mode]
            )
            padding = (0,) * self._axes
        return self._op(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
        )


class Conv1d(_Convolution):
    """A convolution along one axis, with `weight` of shape (out, in / groups, kernel_size)."""

    _axes = 1
    _op = staticmethod(conv1d)


class Conv2d(_Convolution):
    """A convolution over images, with `weight` of shape (out, in / groups, height, width)."""

    _axes = 2
    _op = staticmethod(conv2d)


class Conv3d(_Convolution):
    """A convolution over volumes, with `weight` of shape (out, in / groups) and the window."""

    _axes = 3
    _op = staticmethod(conv3d)


class _TransposedConvolution(_Convolution):
    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size = 0,
        output_padding: _Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Size = 1,
    ) -> None:
        padding = per_axis(self, "padding", padding, self._axes, least=0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.output_padding = per_axis(self, "output_padding", output_padding, self._axes, least=0)

    def forward(self, x: TensorLike) -> Tensor:
        """Spread (batch, channels) and the window's axes, or one sample."""
        return self._op(
            like_weights(x, self.weight),
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
        )


class ConvTranspose1d(_TransposedConvolution):
    """Lengthens a sequence by `stride`, with `weight` of shape (in, out / groups, kernel_size)."""

    _axes = 1
    _op = staticmethod(conv_transpose1d)


class ConvTranspose2d(_TransposedConvolution):
    """Enlarges images by `stride`, with `weight` of shape (in, out / groups, height, width)."""

    _axes = 2
    _op = staticmethod(conv_transpose2d)
