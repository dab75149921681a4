"""Layers that change the size of an image: pooling and upsampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..ops.nn.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from ..ops.nn.resizing import adaptive_avg_pool1d, adaptive_avg_pool2d, interpolate
from ._common import like_weights, per_axis
from ._module import Module

_Size = int | Sequence[int]


class _Pooling(Module):
    _op: Callable[..., Tensor]
    _axes = 2
    ceil_mode = False  # for a pickle from before there was this option

    def __init__(
        self,
        kernel_size: _Size,
        stride: _Size | None = None,
        padding: _Size = 0,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, self._axes)
        self.stride = per_axis(
            self, "stride", kernel_size if stride is None else stride, self._axes
        )
        self.padding = per_axis(self, "padding", padding, self._axes, least=0)
        if ceil_mode:
            self.ceil_mode = True

    def forward(self, x: TensorLike) -> Tensor:
        """Pool (batch, channels) and the window's axes, or one sample."""
        return self._op(
            x, self.kernel_size, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode
        )


class MaxPool1d(_Pooling):
    """The maximum of each window. The stride defaults to the window's size."""

    _axes = 1
    _op = staticmethod(max_pool1d)


class MaxPool2d(_Pooling):
    """The maximum of each window. The stride defaults to the window's size."""

    _op = staticmethod(max_pool2d)


class AvgPool1d(_Pooling):
    """The mean of each window, padding included. The stride defaults to the window's size."""

    _axes = 1
    _op = staticmethod(avg_pool1d)


class AvgPool2d(_Pooling):
    """The mean of each window, padding included. The stride defaults to the window's size."""

    _op = staticmethod(avg_pool2d)


class AdaptiveAvgPool1d(Module):
    """Averages any length down to `output_size`."""

    def __init__(self, output_size: _Size) -> None:
        (self.output_size,) = per_axis(self, "output_size", output_size, 1)

    def forward(self, x: TensorLike) -> Tensor:
        """Pool (batch, channels, length), or one sample."""
        return adaptive_avg_pool1d("AdaptiveAvgPool1d", x, self.output_size)


class AdaptiveAvgPool2d(Module):
    """Averages any image down to `output_size`. A size of None keeps that axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        sizes = output_size if isinstance(output_size, tuple | list) else (output_size,) * 2
        per_axis(self, "output_size", [1 if size is None else size for size in sizes], 2)
        self.output_size = tuple(sizes)

    def forward(self, x: TensorLike) -> Tensor:
        """Pool (batch, channels, height, width), or one sample."""
        x = like_weights(x, None)
        pairs = zip(self.output_size, x.shape[-2:], strict=False)
        return adaptive_avg_pool2d(x, [own if size is None else size for size, own in pairs])


class Upsample(Module):
    """Resizes to a `size` or by a `scale_factor`, with the options of `hotgrad.interpolate`."""

    def __init__(
        self,
        size: _Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError("Upsample: give either size or scale_factor")
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = bool(align_corners)

    def forward(self, x: TensorLike) -> Tensor:
        """Resize (batch, channels) and one or two more axes."""
        return interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)
