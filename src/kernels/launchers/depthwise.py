"""Depthwise convolution, in which each channel has one filter of its own. No operand is empty."""

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from ..system.debug import count_python_path
from .elementwise import contiguous
from .pooling import Slides, channels_first, channels_last
from .reductions import total
from .views import permute, reshape

_FORWARD = Kernel("depthwise", "depthwise")
_INPUT_GRAD = Kernel("depthwise", "depthwise_input_grad")
_WEIGHT_GRAD = Kernel("depthwise", "depthwise_weight_grad")

# The weight's gradient is summed in chunks of the pixels, which the shape alone sets. A chunk has
# enough pixels to outweigh clearing and joining its sums, and few enough to round them little.
_FEWEST_PIXELS, _MOST_PIXELS, _CHUNKS = 128, 4096, 32


def _launch(kernel: Kernel, name: str, slides: Slides, relu: bool, *operands: Array | None) -> None:
    down, across = slides
    kernel(
        *operands,
        stride_down=down.stride,
        stride_across=across.stride,
        top=down.padding,
        left=across.padding,
        dilation_down=down.dilation,
        dilation_across=across.dilation,
        relu=relu,
        microkernel=0,
        plain_microkernel=0,
        op_name=name,
    )


def _filters(weight: Array) -> Array:
    """(rows, columns, channels). Every row of the image reads them, so transpose them once."""
    channels, _, rows, columns = weight.shape
    return reshape(contiguous(permute(weight, (2, 3, 0, 1))), (rows, columns, channels))


def convolve(
    x: Array, weight: Array, bias: Array | None, slides: Slides, groups: int, relu: bool
) -> Array:
    count_python_path("convolution: depthwise")
    batch, _, height, width = x.shape
    out = empty((batch, slides[0].positions(height), slides[1].positions(width), groups), x.dtype)
    operands = out, channels_last(x), _filters(weight), bias and contiguous(bias)
    _launch(_FORWARD, "conv2d", slides, relu, *operands)
    return channels_first(out)


def convolve_input_grad(
    g: Array, weight: Array, shape: tuple[int, ...], slides: Slides, groups: int
) -> Array:
    out = empty((shape[0], *shape[2:], groups), g.dtype)
    operands = out, channels_last(g), _filters(weight), None
    _launch(_INPUT_GRAD, "conv2d_input_grad", slides, False, *operands)
    return channels_first(out)


def convolve_weight_grad(x: Array, g: Array, slides: Slides, groups: int) -> Array:
    pixels, window = g.size // groups, (slides[0].size, slides[1].size)
    chunks = max(min(pixels // _FEWEST_PIXELS, _CHUNKS), pixels // _MOST_PIXELS, 1)
    sums = empty((chunks, *window, groups), x.dtype)
    operands = channels_last(g), channels_last(x), sums
    _launch(_WEIGHT_GRAD, "conv2d_weight_grad", slides, False, *operands)
    return contiguous(permute(total(sums, (0,), True), (3, 0, 1, 2)))
