"""The rules for convolutions."""

import math
from typing import Any

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.convolution import conv1d, conv2d
from ....ops.nn.convolution_variants import conv3d, conv_transpose1d, conv_transpose2d
from ....ops.nn.windows import sizes_for
from ..aten_rules import require, rule

# By the number of the weight's axes.
_PLAIN: dict[int, Any] = {3: conv1d, 4: conv2d, 5: conv3d}


@rule("conv1d conv2d conv3d")
def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Any:
    require(weight.size, "an empty weight")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _PLAIN[weight.ndim](x, weight, bias, **options)


@rule("conv1d.padding conv2d.padding conv3d.padding")
def _convolve_with_named_padding(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: str,
    dilation: list[int],
    groups: int,
) -> Any:
    """Where "same" needs an odd amount of padding, the far end gets more."""
    window = weight.shape[2:]
    gaps = sizes_for("dilation", dilation, len(window), 1)
    totals = [(padding == "same") * gap * (n - 1) for gap, n in zip(gaps, window, strict=True)]
    if any(total % 2 for total in totals):
        channels = -len(window) - 1  # which stay last in memory, as the kernels want them
        widths = [(0, 0)] * (x.ndim + channels) + [(0, total % 2) for total in totals] + [(0, 0)]
        x = ops.moveaxis(ops.pad(ops.moveaxis(x, channels, -1), widths), -1, channels)
    return _convolve(x, weight, bias, stride, [total // 2 for total in totals], dilation, groups)


def _conv_transpose3d(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **options: list[int]
) -> Tensor:
    """Each slice is spread over an image for each tap in depth, and overlaps are added."""
    if x.ndim == 4:
        return _conv_transpose3d(x[None], weight, bias, groups, **options)[0]
    sizes = {name: sizes_for(name, values, 3, 0) for name, values in options.items()}
    stride, padding, extra, gap = (
        sizes[name][0] for name in ("stride", "padding", "output_padding", "dilation")
    )
    require(groups == gap == 1 and extra < stride, "groups, or a dilation in depth")
    (batch, inputs, depth, *sides), (_, outputs, taps, *window) = x.shape, weight.shape
    images = conv_transpose2d(
        ops.moveaxis(x, 2, 1).reshape(batch * depth, inputs, *sides),
        ops.moveaxis(weight, 2, 1).reshape(len(weight), taps * outputs, *window),
        groups=1,
        **{name: values[1:] for name, values in sizes.items()},
    )
    sides, length = list(images.shape[2:]), (depth - 1) * stride + taps + extra
    spread = ops.moveaxis(images, 1, -1).reshape(batch, depth, math.prod(sides), taps, outputs)
    spread, blocks, parts = spread.swapaxes(2, 3), -(-(taps + extra) // stride), []
    for block in range(-(-taps // stride)):
        part = spread[:, :, block * stride : (block + 1) * stride]
        widths = [(0, 0), (block, blocks - 1 - block), (0, stride - part.shape[2]), (0, 0), (0, 0)]
        parts.append(ops.pad(part, widths) if any(map(any, widths)) else part)
    whole = ops.add_n(parts).reshape(batch, (depth + blocks - 1) * stride, *sides, outputs)
    out = whole[:, padding : length - padding]
    return ops.moveaxis(out if bias is None else out + bias.reshape(outputs), -1, 1)


_TRANSPOSED: dict[int, Any] = {3: conv_transpose1d, 4: conv_transpose2d, 5: _conv_transpose3d}


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Any:
    require(weight.size, "an empty weight")
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _TRANSPOSED[weight.ndim](x, weight, bias, output_padding=output_padding, **options)


@rule("convolution")
def _either(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    require(x.ndim == weight.ndim, "an input without a batch axis")
    if is_transposed:
        return _transposed(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(x, weight, bias, stride, padding, dilation, groups)
