"""Convolution on arrays: choosing its method by shape, and the phases of a strided gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays.array import BFLOAT16_BITS, Array, empty, scalar
from ..arrays.launch import Kernel, load_family
from ..system.debug import count_python_path
from . import depthwise, microkernels
from .elementwise import Formula, cast, contiguous, copy
from .pooling import Slide, Slides, channels_first
from .products import fused_product
from .reductions import total
from .views import narrow, permute, reshape, subscript

_CONVOLVE = Kernel("convolution", "convolve", takes_bfloat16=True)
_WEIGHT_GRADIENT = Kernel("convolution", "weight_gradient", takes_bfloat16=True)
_ADD, _MULTIPLY = Formula("conv2d", 2, "add"), Formula("conv2d", 2, "multiply")
_SUBTRACT, _DIVIDE = Formula("batch_norm", 2, "subtract"), Formula("batch_norm", 2, "divide")
_RELU, _SQRT = Formula("conv2d", 1, "relu"), Formula("batch_norm", 1, "sqrt")

# Kernels read this as they run, so a trace that was planned earlier follows it too.
_TRANSFORM_ALLOWED = scalar(1, np.int64)


class Epilogue(NamedTuple):
    """What follows a convolution: `sums * scale + bias + addend`, and then perhaps relu."""

    scale: Array | None = None  # for each channel
    bias: Array | None = None  # for each channel
    addend: Array | None = None  # shaped like the output
    relu: bool = False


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
    return outputs == inputs == groups > 1


def is_pointwise(slides: Slides, groups: int) -> bool:
    down, across = slides
    return groups == down.size == down.stride == across.size == across.stride == 1 and (
        down.padding == across.padding == 0
    )


def as_rows(x: Array) -> Array:
    """A row for each pixel."""
    batch, channels, height, width = x.shape
    return reshape(contiguous(permute(x, (0, 2, 3, 1))), (batch * height * width, channels))


class _Method:
    """How one group is convolved, given its output, its inputs, and the dtype of its sums."""

    def __init__(self, out: Array, inputs: int, slides: Slides, like: Array, autocast: bool):
        taps, self.slides = slides[0].size * slides[1].size, slides
        self.family = load_family("convolution", like.dtype.name)
        self.plain = microkernels.plain(like.dtype)
        self.kernel = microkernels.choose(
            like.dtype, autocast, math.prod(out.shape[:3]), out.shape[3], taps * inputs
        )
        self.transforms = all(
            slide.size == 3 and slide.stride == abs(slide.dilation) == 1 for slide in slides
        ) and self.family.transform_pays(out.shape, inputs)
        self.sizes = self.kernel.address, out.shape, inputs, taps, self.transforms
        self.allowed = _TRANSFORM_ALLOWED if self.transforms else None

    def source(self, x: Array) -> Array:
        """An image whose pixels would each be rounded for several windows is rounded first."""
        down, across = self.slides
        overlap = down.size * across.size > down.stride * across.stride
        if self.kernel.rounds and overlap and not self.transforms:
            return cast(x, BFLOAT16_BITS)
        return x

    def launch(self, kernel: Kernel, name: str, relu: bool, *operands: Array | None) -> None:
        down, across = self.slides
        kernel(
            *operands,
            stride_down=down.stride,
            stride_across=across.stride,
            top=down.padding,
            left=across.padding,
            dilation_down=down.dilation,
            dilation_across=across.dilation,
            relu=relu,
            microkernel=self.kernel.address,
            plain_microkernel=self.plain.address,
            op_name=name,
        )


def _groups_of(array: Array, axis: int, groups: int) -> list[Array]:
    if groups == 1:
        return [array]
    size = array.shape[axis] // groups
    return [narrow(array, axis, at * size, (at + 1) * size) for at in range(groups)]


def _epilogues_of(after: Epilogue, groups: int) -> list[Epilogue]:
    scales, biases, addends = (
        [None] * groups if x is None else _groups_of(x, x.ndim - 1, groups)
        for x in (after.scale, after.bias, after.addend)
    )
    return [Epilogue(scales[at], biases[at], addends[at], after.relu) for at in range(groups)]


def _convolve_into(
    out: Array, x: Array, weight: Array, slides: Slides, after: Epilogue, autocast: bool, name: str
) -> None:
    """For one group, with pixels first. The input's gradient has negative dilations."""
    method = _Method(out, x.shape[3], slides, weight, autocast)
    size = method.family.workspace_bytes(*method.sizes)
    spaces = empty((size,), np.uint8), method.allowed and empty(out.shape[:3], np.uint8)
    operands = out, method.source(x), weight, method.allowed, *spaces, *after[:3]
    method.launch(_CONVOLVE, name, after.relu, *operands)


def finish_separately(out: Array, after: Epilogue) -> Array:
    """For an output with pixels first."""
    for formula, other in ((_MULTIPLY, after.scale), (_ADD, after.bias), (_ADD, after.addend)):
        if other is not None:
            formula(out, other, out=out)
    return _RELU(out, out=out) if after.relu else out


def convolve_and_finish(
    x: Array, weight: Array, slides: Slides, groups: int, after: Epilogue, autocast: bool
) -> Array:
    (batch, channels, height, width), outputs = x.shape, weight.shape[0]
    shape = batch, slides[0].positions(height), slides[1].positions(width), outputs
    scale, bias, addend, relu = after
    is_simple = scale is None and addend is None
    after = Epilogue(
        scale and contiguous(scale),
        bias and contiguous(bias),
        addend and pixels_first(addend),
        relu,
    )
    if not (math.prod(shape) and weight.size):
        count_python_path("convolution: empty")
        out = copy(scalar(0, x.dtype), empty(shape, x.dtype))
        return channels_first(finish_separately(out, after))
    if is_depthwise(outputs, channels, groups):
        if is_simple:
            return depthwise.convolve(x, weight, bias, slides, groups, relu)
        out = permute(depthwise.convolve(x, weight, None, slides, groups, False), (0, 2, 3, 1))
        return channels_first(finish_separately(out, after))
    weight = contiguous(weight)
    if is_simple and is_pointwise(slides, groups):
        count_python_path("convolution: a matrix product")
        matrix = reshape(weight, (outputs, channels))
        rows = fused_product(bias, as_rows(x), matrix, None, False, True, False, relu, autocast)
        return channels_first(reshape(rows, shape))
    count_python_path("convolution: one group" if groups == 1 else "convolution: group by group")
    out = empty(shape, x.dtype)
    for part, image, filters, epilogue in zip(
        _groups_of(out, 3, groups),
        _groups_of(pixels_first(x), 3, groups),
        _groups_of(weight, 0, groups),
        _epilogues_of(after, groups),
        strict=True,
    ):
        _convolve_into(part, image, filters, slides, epilogue, autocast, "conv2d")
    return channels_first(out)


def convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    slides: Slides,
    groups: int,
    relu: bool,
    autocast: bool,
) -> Array:
    return convolve_and_finish(x, weight, slides, groups, Epilogue(bias=bias, relu=relu), autocast)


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


def convolve_weight_grad(x: Array, g: Array, slides: Slides, groups: int, autocast: bool) -> Array:
    outputs, channels = g.shape[1], x.shape[1]
    shape = outputs, channels // groups, slides[0].size, slides[1].size
    if not (x.size and g.size):
        return copy(scalar(0, x.dtype), empty(shape, x.dtype))
    if is_depthwise(outputs, channels, groups):
        return depthwise.convolve_weight_grad(x, g, slides, groups)
    if is_pointwise(slides, groups):
        rows = fused_product(
            None, as_rows(g), as_rows(x), None, True, False, False, False, autocast
        )
        return reshape(rows, shape)
    upstreams = _groups_of(contiguous(permute(g, (0, 2, 3, 1))), 3, groups)
    method = _Method(upstreams[0], shape[1], slides, x, autocast)
    images = _groups_of(method.source(pixels_first(x)), 3, groups)
    splits = method.family.gradient_splits(*method.sizes)
    shares = empty((splits, *shape), x.dtype)
    for operands in zip(upstreams, images, _groups_of(shares, 1, groups), strict=True):
        method.launch(_WEIGHT_GRADIENT, "conv2d_weight_grad", False, *operands, method.allowed)
    return reshape(shares, shape) if splits == 1 else total(shares, (0,), False)


class _Phase(NamedTuple):
    """The pixels along an axis that the same taps reach: one in each stride."""

    pixels: slice
    taps: slice
    slide: Slide  # over the upstream gradient. Its size is 0 if no tap reaches these pixels


def phases(slide: Slide, length: int) -> Iterator[_Phase]:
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


def convolve_input_grad(
    g: Array, weight: Array, shape: tuple[int, ...], slides: Slides, groups: int, autocast: bool
) -> Array:
    """Each phase of the stride is a convolution of its own, so no zeros are multiplied."""
    (batch, channels, height, width), outputs = shape, g.shape[1]
    if g.size and weight.size and is_depthwise(outputs, channels, groups):
        return depthwise.convolve_input_grad(g, weight, shape, slides, groups)
    weight = contiguous(weight)
    if is_pointwise(slides, groups):
        matrix = reshape(weight, (outputs, channels))
        rows = fused_product(None, as_rows(g), matrix, None, False, False, False, False, autocast)
        return channels_first(reshape(rows, (batch, height, width, channels)))
    out = empty((batch, height, width, channels), g.dtype)
    if not (g.size and weight.size):
        return channels_first(copy(scalar(0, g.dtype), out))
    everything, upstreams = slice(None), _groups_of(pixels_first(g), 3, groups)
    for down, across in product(phases(slides[0], height), phases(slides[1], width)):
        pixels = subscript(out, (everything, down.pixels, across.pixels))
        if not (down.slide.size and across.slide.size):
            count_python_path("convolution: a phase that no tap reaches")
            copy(scalar(0, g.dtype), pixels)
            continue
        taps = subscript(weight, (everything, everything, down.taps, across.taps))
        for part, upstream, filters in zip(
            _groups_of(pixels, 3, groups), upstreams, _groups_of(taps, 0, groups), strict=True
        ):
            turned, phase = permute(filters, (1, 0, 2, 3)), (down.slide, across.slide)
            _convolve_into(part, upstream, turned, phase, Epilogue(), autocast, "conv2d_input_grad")
    return channels_first(out)
