"""The rules for convolutions."""

from typing import Any

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.convolution import conv1d, conv2d
from ....ops.nn.convolution_variants import conv3d, conv_transpose1d, conv_transpose2d
from ....ops.nn.windows import sizes_for
from ..aten_rules import require, rule

# By the number of the weight's axes.
_PLAIN: dict[int, Any] = {3: conv1d, 4: conv2d, 5: conv3d}
_TRANSPOSED: dict[int, Any] = {3: conv_transpose1d, 4: conv_transpose2d}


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


@rule("conv_transpose1d conv_transpose2d.input")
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
    require(weight.size and weight.ndim in _TRANSPOSED, "a weight of this shape")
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
