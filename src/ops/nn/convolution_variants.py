"""Transposed and three-dimensional convolutions, which run on the two-dimensional kernels."""

from __future__ import annotations

from ...core.promotion import promote_optional
from ...core.tensor import Tensor
from ...core.typing import Shape, TensorLike
from ...kernels.launchers.pooling import Slide
from ..arguments import integer, named
from ..precision import rounded_once
from ..shape.manipulation import concat, expand_dims, moveaxis, pad, permute_dims, reshape, squeeze
from .convolution import (
    CHANNELS_LAST,
    CONVOLVE_TRANSPOSED,
    check_weight,
    conv2d,
    may_round_factors,
    padded_by_mode,
)
from .windows import per_axis, sizes_for

__all__ = ["conv3d", "conv_transpose1d", "conv_transpose2d"]


def _transposed(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Shape,
    padding: Shape,
    output_padding: Shape,
    dilation: Shape,
    groups: int,
) -> Tensor:
    x, weight, bias = promote_optional("conv", x, weight, bias)
    weight, groups = check_weight(x, weight, axes), integer("groups", groups, 1)
    outputs, is_batch = weight.shape[1] * groups, x.ndim == axes + 2
    if x.shape[-axes - 1] != len(weight) or len(weight) % groups or 0 in x.shape[-axes:]:
        raise ValueError(
            f"shape {x.shape} does not fit a weight of {weight.shape} in {groups} groups"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"a bias of shape {bias.shape} does not fit a weight of {weight.shape}")
    slides = tuple(
        map(
            Slide,
            per_axis("the window", weight.shape[2:], axes, 1),
            per_axis("stride", stride, axes, 1),
            per_axis("padding", padding, axes, 0),
            per_axis("dilation", dilation, axes, 1),
        )
    )
    x = x if is_batch else x[None]
    if axes == 1:
        x, weight = CHANNELS_LAST(expand_dims(x, 2)), expand_dims(weight, 2)
    extras, lengths, missing = per_axis("output_padding", output_padding, axes, 0), [], []
    for slide, count, extra in zip(slides, x.shape[2:], extras, strict=True):
        reach = slide.dilation * (slide.size - 1) + 1
        lengths.append((count - 1) * slide.stride + reach - 2 * slide.padding + extra)
        if extra >= max(slide.stride, slide.dilation):
            raise ValueError(f"output_padding {extra} must be less than the stride or the dilation")
        if lengths[-1] < 1:
            raise ValueError(f"padding {padding} leaves nothing of shape {x.shape}")
        missing.append((0, slide.positions(lengths[-1]) - count))
    if any(map(any, missing)):  # the convolution that this is the gradient of has more outputs
        x = pad(x, [(0, 0), (0, 0), *missing])
    shape = len(x), outputs, *lengths
    out: Tensor = CONVOLVE_TRANSPOSED(x, weight, shape, slides, groups, may_round_factors(x))
    out = out if bias is None else out + bias[:, None, None]
    out = out if axes == 2 else squeeze(CHANNELS_LAST(out), 2)
    return out if is_batch else out[0]


@named
@rounded_once
def conv_transpose2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    output_padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
) -> Tensor:
    """Spread each pixel over a window, with a weight of (in, out / groups, rows, columns).

    This is the gradient of `conv2d` by its input. `output_padding` lengthens the end of each axis.
    """
    return _transposed(2, x, weight, bias, stride, padding, output_padding, dilation, groups)


@named
@rounded_once
def conv_transpose1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    output_padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
) -> Tensor:
    """Spread each element of (batch, channels, length), by a weight of (in, out / groups, taps)."""
    return _transposed(1, x, weight, bias, stride, padding, output_padding, dilation, groups)


@named
@rounded_once
def conv3d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """Correlate (batch, channels, depth, height, width) with (out, in / groups) and three more."""
    x, weight, bias = promote_optional("conv3d", x, weight, bias)
    weight, groups = check_weight(x, weight, 3), integer("groups", groups, 1)
    strides, gaps = sizes_for("stride", stride, 3, 1), sizes_for("dilation", dilation, 3, 1)
    volumes, margins = padded_by_mode(
        x if x.ndim == 5 else x[None], sizes_for("padding", padding, 3, 0), padding_mode
    )
    (batch, channels, depth, height, width), (outputs, inputs, taps, *window) = (
        volumes.shape,
        weight.shape,
    )
    count = Slide(taps, strides[0], margins[0], gaps[0]).positions(depth)
    if channels != inputs * groups or min(count, depth, taps) < 1:
        raise ValueError(
            f"shape {x.shape} does not fit a weight of {weight.shape} in {groups} groups"
        )
    # Each output slice is an image whose channels are those of all the slices that it reads.
    volumes = reshape(moveaxis(volumes, 1, -1), (batch, depth, height, width, groups, inputs))
    if margins[0]:
        volumes = pad(volumes, [(0, 0), (margins[0],) * 2, *[(0, 0)] * 4])
    slices = [volumes[:, tap * gaps[0] :: strides[0]][:, :count] for tap in range(taps)]
    images = reshape(concat(slices, -1), (batch * count, height, width, taps * channels))
    filters = reshape(moveaxis(weight, 2, 1), (outputs, taps * inputs, *window))
    options = {"stride": strides[1:], "padding": margins[1:], "dilation": gaps[1:]}
    out = moveaxis(conv2d(moveaxis(images, -1, 1), filters, bias, **options, groups=groups), 1, -1)  # type: ignore[arg-type]
    out = permute_dims(reshape(out, (batch, count, *out.shape[1:])), (0, 4, 1, 2, 3))
    return out if x.ndim == 5 else out[0]
