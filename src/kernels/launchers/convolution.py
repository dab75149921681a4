"""Convolution on arrays: choosing its method by shape, and the phases of a strided gradient.

Every device shares these launchers, and gives them its own `ConvolutionKernels`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16, promote_types, scalar
from ..arrays.launch import Kernel, load_family
from ..system.debug import count_python_path
from . import microkernels
from .elementwise import Formula, cast, contiguous, copy
from .microkernels import Microkernel
from .pooling import Slide, Slides, channels_first, channels_last
from .products import fused_product
from .reductions import total
from .views import narrow, permute, reshape, subscript

Sizes = tuple[int, ...]
Dtypes = tuple[np.dtype[Any], ...]

_CONVOLVE = Kernel("convolution", "convolve", takes_bfloat16=True)
_WEIGHT_GRADIENT = Kernel("convolution", "weight_gradient", takes_bfloat16=True)
_DEPTHWISE = Kernel("depthwise", "depthwise", takes_bfloat16=True)
_DEPTHWISE_INPUT_GRAD = Kernel("depthwise", "depthwise_input_grad", takes_bfloat16=True)
_DEPTHWISE_WEIGHT_GRAD = Kernel("depthwise", "depthwise_weight_grad", takes_bfloat16=True)
_ADD, _MULTIPLY = Formula("conv2d", 2, "add"), Formula("conv2d", 2, "multiply")
_SUBTRACT, _DIVIDE = Formula("batch_norm", 2, "subtract"), Formula("batch_norm", 2, "divide")
_RELU, _SQRT = Formula("conv2d", 1, "relu"), Formula("batch_norm", 1, "sqrt")

# A depthwise weight's gradient is summed in chunks of the pixels, which the shape alone sets. A
# chunk has enough pixels to outweigh clearing and joining its sums, and few enough to round little.
_FEWEST_PIXELS, _MOST_PIXELS, _CHUNKS = 128, 1024, 64
_FEW_CHANNELS = 8  # they fill half of the widest vector
# Kernels read this as they run, so a trace that was planned earlier follows it too.
_TRANSFORM_ALLOWED = scalar(1, np.int64)


class Epilogue(NamedTuple):
    """What follows a convolution: `sums * scale + bias + addend`, and then perhaps relu."""

    scale: Array | None = None  # for each channel
    bias: Array | None = None  # for each channel
    addend: Array | None = None  # shaped like the output
    relu: bool = False


class ConvolutionKernels(NamedTuple):
    """A device's code for each method, with the arguments of the CPU's. No operand is empty.

    The launchers only pass `precision` on to it. On the CPU that is whether autocast is on.
    """

    product: Callable[..., Array]
    depthwise_into: Callable[..., None]
    convolve_into: Callable[..., None]
    weight_grad: Callable[..., Array]
    # The upstream gradient, as all the phases of a stride should read it.
    for_phases: Callable[..., Array] = lambda g, *_: g


def set_convolution(method: str) -> None:
    """With "auto", 3x3 convolutions may take Winograd's transform. With "direct", none does."""
    if not isinstance(method, str) or method not in ("auto", "direct"):
        raise ValueError(f"set_convolution: the method must be 'auto' or 'direct', not {method!r}")
    _TRANSFORM_ALLOWED.numpy(writable=True)[()] = method == "auto"


def pixels_first(x: Array) -> Array:
    """(batch, height, width, channels), with dense channels. Other axes may have any strides."""
    x = permute(x, (0, 2, 3, 1))
    return x if x.strides[3] == 1 or x.shape[3] == 1 else contiguous(x)


def is_depthwise(outputs: int, inputs: int, groups: int) -> bool:
    """Whether each channel has one filter of its own."""
    return outputs == inputs == groups > 1


def is_pointwise(slides: Slides, groups: int) -> bool:
    down, across = slides
    return groups == down.size == down.stride == across.size == across.stride == 1 and (
        down.padding == across.padding == 0
    )


def _as_rows(x: Array) -> Array:
    """A row for each pixel."""
    return reshape(channels_last(x), (-1, x.shape[1]))


def _launch(kernel: Kernel, slides: Slides, *operands: Array | None, **settings: Any) -> None:
    down, across = slides
    settings = {"relu": False, "microkernel": 0, "plain_microkernel": 0} | settings
    kernel(
        *operands,
        stride_down=down.stride,
        stride_across=across.stride,
        top=down.padding,
        left=across.padding,
        dilation_down=down.dilation,
        dilation_across=across.dilation,
        **settings,
    )


class _Method:
    """How one group is convolved, given the shape of its output with pixels first."""

    def __init__(
        self, kernel: Microkernel, shape: Sizes, inputs: int, slides: Slides, dtypes: Dtypes
    ):
        self.dtype = dtype = promote_types(dtypes[0], np.float32)  # of the sums
        self.kernel, self.slides, taps = kernel, slides, slides[0].size * slides[1].size
        self.family = load_family("convolution", dtype.name)
        self.transforms = (
            all(slide.size == 3 and slide.stride == abs(slide.dilation) == 1 for slide in slides)
            and not (kernel.replaces_winograd or any(map(is_bfloat16, dtypes)))
            and self.family.transform_pays(shape, inputs)
        )
        self.sizes = self.kernel.address, shape, inputs, taps, self.transforms
        self.allowed = _TRANSFORM_ALLOWED if self.transforms else None
        plain = microkernels.plain(dtype)
        self.settings = {"microkernel": self.kernel.address, "plain_microkernel": plain.address}

    def prepared(self, filters: Array, width: int) -> tuple[Array, int]:
        """The filters as the kernel wants them for an image so wide, and its workspace's size."""
        _, inputs, rows, columns = filters.shape
        if self.slides[1].stride == 1 and not self.transforms:
            size = self.family.narrow_workspace_bytes(*self.sizes[:4], columns, width)
            if size:
                return reshape(permute(filters, (3, 0, 1, 2)), (-1, inputs, rows, 1)), size
        return filters, self.family.workspace_bytes(*self.sizes)

    def source(self, x: Array) -> Array:
        """An image whose pixels would each be rounded for several windows is rounded first."""
        down, across = self.slides
        overlap = down.size * across.size > down.stride * across.stride
        if self.kernel.rounds and overlap and not self.transforms:
            return cast(x, BFLOAT16_BITS)
        return x


_remembered_method = functools.lru_cache(maxsize=256)(_Method)


def _method(
    shape: Sizes, inputs: int, slides: Slides, autocast: bool, *arrays: Array | None
) -> _Method:
    dtypes, depth = tuple([x.dtype for x in arrays if x]), slides[0].size * slides[1].size * inputs
    kernel = microkernels.choose(dtypes[0], autocast, math.prod(shape[:3]), shape[3], depth)
    return _remembered_method(kernel, shape, inputs, slides, dtypes)


def reads_bfloat16_well(
    like: Array, out: Sizes, channels: int, slides: Slides, groups: int, autocast: bool
) -> bool:
    """For a convolution with an output of this shape. Winograd's transform needs float32."""
    if not (math.prod(out) and channels):
        return False
    if is_depthwise(out[1], channels, groups):
        return True
    shape = out[0], out[2], out[3], out[1] // groups
    return not _method(shape, channels // groups, slides, autocast, like).transforms


def _groups_of(array: Array, axis: int, groups: int) -> list[Array]:
    if groups == 1:
        return [array]
    size = array.shape[axis] // groups
    return [narrow(array, axis, at * size, (at + 1) * size) for at in range(groups)]


def _depthwise_into(
    out: Array, x: Array, filters: Array, bias: Array | None, slides: Slides, relu: bool, back: bool
) -> None:
    """Channels are last and dense. Going `back` is the input's gradient."""
    count_python_path("convolution: depthwise")
    kernel, name = (_DEPTHWISE_INPUT_GRAD, "conv2d_input_grad") if back else (_DEPTHWISE, "conv2d")
    _launch(kernel, slides, out, x, filters, bias, relu=relu, op_name=name)


def _convolve_into(
    out: Array, x: Array, weight: Array, slides: Slides, after: Epilogue, autocast: bool, back: bool
) -> None:
    """With pixels first. Going `back` is the input's gradient, which has negative dilations."""
    groups = (out if back else x).shape[3] // weight.shape[1]
    name, channels = "conv2d_input_grad" if back else "conv2d", (out, x, *after[:3])
    parts: Any = [_groups_of(a, a.ndim - 1, groups) if a else [None] * groups for a in channels]
    for filters, part, image, *epilogue in zip(_groups_of(weight, 0, groups), *parts, strict=True):
        filters = permute(filters, (1, 0, 2, 3)) if back else filters
        method = _method(part.shape, image.shape[3], slides, autocast, part, image, *epilogue)
        filters, size = method.prepared(filters, image.shape[2])
        spaces = empty((size,), np.uint8), method.allowed and empty(part.shape[:3], np.uint8)
        operands = part, method.source(image), filters, method.allowed, *spaces, *epilogue
        _launch(_CONVOLVE, slides, *operands, relu=after.relu, op_name=name, **method.settings)


def _weight_grad(
    shape: tuple[int, ...], x: Array, g: Array, slides: Slides, groups: int, autocast: bool
) -> Array:
    g, name = channels_last(g), "conv2d_weight_grad"
    if is_depthwise(shape[0], x.shape[1], groups):
        pixels = g.size // groups
        chunks = max(min(pixels // _FEWEST_PIXELS, _CHUNKS), pixels // _MOST_PIXELS, 1)
        sums = empty((chunks, *shape[2:], groups), promote_types(x.dtype, np.float32))
        _launch(_DEPTHWISE_WEIGHT_GRAD, slides, g, channels_last(x), sums, op_name=name)
        return contiguous(permute(total(sums, (0,), True), (3, 0, 1, 2)))
    # The kernel steps from pixel to pixel by the width's stride. A width of one may have any
    # stride, so go by way of rows, which gives it the row-major one.
    upstreams = _groups_of(reshape(reshape(g, (-1, shape[0])), g.shape), 3, groups)
    method = _method(upstreams[0].shape, shape[1], slides, autocast, x, g)
    images = _groups_of(method.source(pixels_first(x)), 3, groups)
    out = empty(shape, method.dtype)
    splits = empty(method.family.gradient_splits(*method.sizes), method.dtype)
    for arrays in zip(upstreams, images, _groups_of(out, 0, groups), strict=True):
        operands = *arrays, method.allowed, splits
        _launch(_WEIGHT_GRADIENT, slides, *operands, op_name=name, **method.settings)
    return out


def _for_phases(g: Array, weight: Array, slides: Slides, autocast: bool) -> Array:
    if not autocast or slides[0].stride == slides[1].stride == 1:
        return g
    return _method((*g.shape[:3], weight.shape[1]), g.shape[3], slides, True, g).source(g)


_CPU = ConvolutionKernels(fused_product, _depthwise_into, _convolve_into, _weight_grad, _for_phases)


def _depthwise_filters(weight: Array) -> Array:
    """(rows, columns, channels). Every row of the image reads them, so transpose them once."""
    channels, _, rows, columns = weight.shape
    return reshape(contiguous(permute(weight, (2, 3, 0, 1))), (rows, columns, channels))


def finish_separately(out: Array, after: Epilogue) -> None:
    """For an output with pixels first."""
    for formula, other in ((_MULTIPLY, after.scale), (_ADD, after.bias), (_ADD, after.addend)):
        if other is not None:
            formula(out, other, out=out)
    if after.relu:
        _RELU(out, out=out)


def convolve_and_finish(
    x: Array,
    weight: Array,
    scale: Array | None,
    bias: Array | None,
    addend: Array | None,
    slides: Slides,
    groups: int,
    relu: bool,
    precision: Any,
    on: ConvolutionKernels = _CPU,
    dtype: np.dtype[Any] | None = None,
) -> Array:
    """A plan may give `x` and the addend as bfloat16, and ask for a result of that `dtype`."""
    (batch, channels, height, width), outputs = x.shape, weight.shape[0]
    shape = batch, slides[0].positions(height), slides[1].positions(width), outputs
    scale, bias = scale and contiguous(scale), bias and contiguous(bias)
    after = Epilogue(scale, bias, addend and pixels_first(addend), relu)
    is_simple, is_empty = scale is None and addend is None, not (math.prod(shape) and weight.size)
    if is_simple and is_pointwise(slides, groups) and not is_empty:
        count_python_path("convolution: a matrix product")
        matrix = reshape(contiguous(weight), (outputs, channels))
        operands = bias, _as_rows(x), matrix, None
        rows = on.product(*operands, False, True, False, relu, precision, dtype)
        return channels_first(reshape(rows, shape))
    out = empty(shape, x.dtype if dtype is None else dtype)
    if is_empty:
        count_python_path("convolution: empty")
        finish_separately(copy(scalar(0, weight.dtype), out), after)
    elif is_depthwise(outputs, channels, groups):
        sums = out if is_simple or out.dtype == weight.dtype else empty(shape, weight.dtype)
        arrays = sums, channels_last(x), _depthwise_filters(weight), bias if is_simple else None
        on.depthwise_into(*arrays, slides, relu and is_simple, False)
        if not is_simple:
            finish_separately(sums, after)
        if sums is not out:  # so that it is rounded only once
            copy(sums, out)
    else:
        count_python_path("convolution: group by group" if groups > 1 else "convolution: one group")
        weight = contiguous(weight)
        on.convolve_into(out, pixels_first(x), weight, slides, after, precision, False)
    return channels_first(out)


def convolve(x: Array, weight: Array, bias: Array | None, *attrs: Any, **named: Any) -> Array:
    return convolve_and_finish(x, weight, None, bias, None, *attrs, **named)


def fold_norm(
    offset: Array | None,
    center: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> tuple[Array, Array]:
    """The epilogue's scale and bias that add `offset` and then apply a batch norm."""
    zero, one, least = (scalar(value, center.dtype) for value in (0, 1, eps))
    scale = _DIVIDE(weight or one, _SQRT(_ADD(variance, least)))
    return scale, _ADD(_MULTIPLY(_SUBTRACT(offset or zero, center), scale), bias or zero)


def convolve_weight_grad(
    x: Array, g: Array, slides: Slides, groups: int, precision: Any, on: ConvolutionKernels = _CPU
) -> Array:
    shape = g.shape[1], x.shape[1] // groups, slides[0].size, slides[1].size
    if not (x.size and g.size):
        dtype = promote_types(x.dtype, np.float32)
        return copy(scalar(0, dtype), empty(shape, dtype))
    if is_pointwise(slides, groups):
        factors = _as_rows(g), _as_rows(x)
        matrix = on.product(None, *factors, None, True, False, False, False, precision)
        return reshape(matrix, shape)
    return on.weight_grad(shape, x, g, slides, groups, precision)


class _Phase(NamedTuple):
    """The pixels along an axis that the same taps reach: one in each stride."""

    pixels: slice
    taps: slice
    slide: Slide  # over the upstream gradient. Its size is 0 if no tap reaches these pixels


def _phases(slide: Slide, length: int) -> Iterator[_Phase]:
    size, stride, padding, dilation, _ = slide
    common = math.gcd(stride, dilation)
    for first in range(min(stride, length)):
        taps, position = range(0), 0
        for tap in range(min(size, stride // common)):
            position, missed = divmod(first + padding - dilation * tap, stride)
            if not missed:
                taps = range(tap, size, stride // common)
                break
        yield _Phase(
            slice(first, None, stride),
            slice(taps.start, taps.stop, taps.step),
            Slide(len(taps), 1, -position, -(dilation // common)),
        )


def _is_one_window(slides: Slides, shape: Sizes) -> bool:
    """Whether the window is the whole image, as in the first layer of a GAN's generator."""
    sides = zip(slides, shape[2:], strict=True)
    return all((each.size, each.padding, each.dilation) == (side, 0, 1) for each, side in sides)


def _may_join_phases(slides: Slides, channels: int) -> bool:
    """Whether every phase has a window of one size, and alone would leave most lanes idle."""
    is_even = all(each.size % each.stride == 0 and each.dilation == 1 for each in slides)
    return is_even and channels <= _FEW_CHANNELS and slides[0].stride * slides[1].stride > 1


def _join_phases_into(out: Array, g: Array, weight: Array, slides: Slides, autocast: bool) -> Array:
    """The input's gradient by one convolution, each of whose pixels holds a block of the result.

    The blocks are as large as the strides, and cover the padded image.
    """
    count_python_path("convolution: phases joined")
    (batch, height, width, channels), (down, across) = out.shape, slides
    block, window = (down.stride, across.stride), [each.size // each.stride for each in slides]
    taps = reshape(contiguous(weight), (-1, channels, window[0], block[0], window[1], block[1]))
    filters = reshape(contiguous(permute(taps, (0, 3, 5, 1, 2, 4))), (g.shape[1], -1, *window))
    rows, columns = (
        -(-(down.padding + height) // block[0]),
        -(-(across.padding + width) // block[1]),
    )
    blocks = empty((batch, rows, columns, filters.shape[1]), out.dtype)
    backwards = Slide(window[0], 1, 0, -1), Slide(window[1], 1, 0, -1)
    _convolve_into(blocks, pixels_first(g), filters, backwards, Epilogue(), autocast, True)
    lines = permute(reshape(blocks, (batch, rows, columns, block[0], -1)), (0, 1, 3, 2, 4))
    padded = reshape(contiguous(lines), (batch, rows * block[0], columns * block[1], channels))
    inside = narrow(padded, 1, down.padding, down.padding + height)
    return copy(narrow(inside, 2, across.padding, across.padding + width), out)


def convolve_input_grad(
    g: Array,
    weight: Array,
    shape: tuple[int, ...],
    slides: Slides,
    groups: int,
    precision: Any,
    on: ConvolutionKernels = _CPU,
    dtype: np.dtype[Any] | None = None,
) -> Array:
    """Each phase of the stride is a convolution of its own, so no zeros are multiplied."""
    (batch, channels, height, width), outputs = shape, g.shape[1]
    if is_pointwise(slides, groups) and g.size and weight.size:
        factors = _as_rows(g), reshape(contiguous(weight), (outputs, channels))
        rows = on.product(None, *factors, None, False, False, False, False, precision, dtype)
        return channels_first(reshape(rows, (batch, height, width, channels)))
    out = empty((batch, height, width, channels), g.dtype if dtype is None else dtype)
    if not (out.size and g.size and weight.size):
        return channels_first(copy(scalar(0, weight.dtype), out))
    if groups == 1 and _is_one_window(slides, shape):
        count_python_path("convolution: one window")
        factors = _as_rows(g), reshape(contiguous(weight), (outputs, -1))
        rows = on.product(None, *factors, None, False, False, False, False, precision, dtype)
        return copy(reshape(rows, shape), channels_first(out))
    if is_depthwise(outputs, channels, groups):
        filters = _depthwise_filters(weight)
        on.depthwise_into(out, channels_last(g), filters, None, slides, False, True)
        return channels_first(out)
    if on is _CPU and groups == 1 and _may_join_phases(slides, channels):
        return channels_first(_join_phases_into(out, g, weight, slides, precision))
    everything, weight = slice(None), contiguous(weight)
    g = on.for_phases(pixels_first(g), weight, slides, precision)
    for down, across in product(_phases(slides[0], height), _phases(slides[1], width)):
        pixels = subscript(out, (everything, down.pixels, across.pixels))
        if down.slide.size and across.slide.size:
            taps = subscript(weight, (everything, everything, down.taps, across.taps))
            phase = down.slide, across.slide
            on.convolve_into(pixels, g, taps, phase, Epilogue(), precision, True)
        else:
            count_python_path("convolution: a phase that no tap reaches")
            copy(scalar(0, weight.dtype), pixels)
    return channels_first(out)
