"""Convolution on arrays: choosing its method by shape, and the phases of a strided gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel
from ..system.debug import count_python_path
from . import depthwise
from .bfloat16_products import serial_tile
from .elementwise import Formula, contiguous, copy
from .pooling import Slide, Slides, channels_first
from .products import fused_product
from .reductions import total
from .views import narrow, permute, reshape, subscript

_CONVOLVE = Kernel("convolution", "convolve")
_WEIGHT_GRADIENT = Kernel("convolution", "weight_gradient")
_ADD, _MULTIPLY = Formula("conv2d", 2, "add"), Formula("conv2d", 2, "multiply")
_SUBTRACT, _DIVIDE = Formula("batch_norm", 2, "subtract"), Formula("batch_norm", 2, "divide")
_RELU, _SQRT = Formula("conv2d", 1, "relu"), Formula("batch_norm", 1, "sqrt")

# Kernels read this as they run, so a trace that was planned earlier follows it too.
_TRANSFORM_ALLOWED = scalar(1, np.int64)

# These restate the kernels' blocks, in cpu/images.pxi, cpu/winograd.pxi and _tuning.pxd.
_BLOCK_BYTES, _LINE_BYTES, _TILE, _POINTS, _GRADIENT_ROWS = 256, 64, 4, 36, 576
# With fewer channels, a vector of the widest target is not filled.
_FEWEST_CHANNELS = 16
# With more, too few tiles' patches fit in a thread's scratch space.
_MOST_CHANNEL_BYTES = 8192
# Up to this many tiles, transforming the filters in each task beats storing them and reading them.
_FEW_TILES = 128
# A weight's gradient is split over the pixels until it has this many tasks, for any thread count.
_GRADIENT_TASKS = 16
# A share has at least so many, so that its products take ten times as long as writing its sums.
_SPLIT_PIXELS, _SPLIT_TILES = 1024, 128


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


def _pixels_first(x: Array) -> Array:
    """(batch, height, width, channels), with dense channels. Other axes may have any strides."""
    x = permute(x, (0, 2, 3, 1))
    return x if x.strides[3] == 1 or x.shape[3] == 1 else contiguous(x)


def _is_depthwise(outputs: int, inputs: int, groups: int) -> bool:
    return outputs == inputs == groups > 1


def _is_pointwise(slides: Slides, groups: int) -> bool:
    down, across = slides
    return groups == down.size == down.stride == across.size == across.stride == 1 and (
        down.padding == across.padding == 0
    )


def _as_rows(x: Array) -> Array:
    """A row for each pixel."""
    batch, channels, height, width = x.shape
    return reshape(contiguous(permute(x, (0, 2, 3, 1))), (batch * height * width, channels))


def _tiles(out: Array) -> int:
    batch, height, width, _ = out.shape
    return batch * -(-height // _TILE) * -(-width // _TILE)


def _suits_transform(out: Array, x: Array, slides: Slides) -> bool:
    """Whether Winograd's tiles would save at least a third of the multiplications."""
    if any(slide.size != 3 or slide.stride != 1 or abs(slide.dilation) != 1 for slide in slides):
        return False
    channels = x.shape[3], out.shape[3]
    return (
        min(channels) >= _FEWEST_CHANNELS
        and max(channels) * x.dtype.itemsize <= _MOST_CHANNEL_BYTES
        and _POINTS * _tiles(out) <= 6 * math.prod(out.shape[:3])
    )


def _blocks(channels: int, like: Array) -> int:
    return -(-channels * like.dtype.itemsize // _BLOCK_BYTES)


def _workspace(out: Array, x: Array) -> Array | None:
    """Room for the transformed weight, if that will be used often enough to be worth storing."""
    if _tiles(out) <= _FEW_TILES:
        return None
    point_bytes = _BLOCK_BYTES**2 // x.dtype.itemsize + _LINE_BYTES
    blocks = _blocks(out.shape[3], x) * _blocks(x.shape[3], x)
    return empty((blocks, _POINTS, point_bytes), np.uint8)


def _tile(autocast: bool, out: Array, x: Array, slides: Slides) -> int:
    """The setting that takes the direct method to the bfloat16 tile, where that pays."""
    depth = slides[0].size * slides[1].size * x.shape[3]
    return serial_tile(autocast, math.prod(out.shape[:3]), out.shape[3], depth)


def _launch(
    kernel: Kernel, name: str, slides: Slides, relu: bool, tile: int, *operands: Array | None
) -> None:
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
        tile=tile,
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
    allowed = _TRANSFORM_ALLOWED if _suits_transform(out, x, slides) else None
    workspace = allowed and _workspace(out, x)
    doubtful = allowed and empty(out.shape[:3], np.uint8)
    operands = out, x, weight, allowed, workspace, doubtful, after.scale, after.bias, after.addend
    _launch(_CONVOLVE, name, slides, after.relu, _tile(autocast, out, x, slides), *operands)


def _finish_separately(out: Array, after: Epilogue) -> Array:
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
        addend and _pixels_first(addend),
        relu,
    )
    if not (math.prod(shape) and weight.size):
        count_python_path("convolution: empty")
        out = copy(scalar(0, x.dtype), empty(shape, x.dtype))
        return channels_first(_finish_separately(out, after))
    if _is_depthwise(outputs, channels, groups):
        if is_simple:
            return depthwise.convolve(x, weight, bias, slides, groups, relu)
        out = permute(depthwise.convolve(x, weight, None, slides, groups, False), (0, 2, 3, 1))
        return channels_first(_finish_separately(out, after))
    weight = contiguous(weight)
    if is_simple and _is_pointwise(slides, groups):
        count_python_path("convolution: a matrix product")
        matrix = reshape(weight, (outputs, channels))
        rows = fused_product(bias, _as_rows(x), matrix, None, False, True, False, relu, autocast)
        return channels_first(reshape(rows, shape))
    count_python_path("convolution: one group" if groups == 1 else "convolution: group by group")
    out = empty(shape, x.dtype)
    for part, image, filters, epilogue in zip(
        _groups_of(out, 3, groups),
        _groups_of(_pixels_first(x), 3, groups),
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


def _splits(g: Array, x: Array, slides: Slides, by_transform: bool) -> int:
    """Into how many shares the pixels are cut for a weight's gradient."""
    taps, pixels = slides[0].size * slides[1].size, math.prod(g.shape[:3])
    if by_transform:
        lines = g.shape[0] * -(-g.shape[1] // _TILE)  # a share is whole lines of tiles
        tasks = _blocks(x.shape[3], x) * _blocks(g.shape[3], x)
        # With few tiles and few tasks, smaller shares are still better than idle cores.
        small_shares = 1 << max(math.isqrt(_tiles(g) // (8 * tasks)).bit_length() - 1, 0)
        most = min(max(_tiles(g) // _SPLIT_TILES, small_shares), lines)
    else:
        tasks, most = (
            -(-taps * x.shape[3] // _GRADIENT_ROWS) * _blocks(g.shape[3], x),
            pixels // _SPLIT_PIXELS,
        )
    return max(min(_GRADIENT_TASKS // tasks, most), 1)


def convolve_weight_grad(x: Array, g: Array, slides: Slides, groups: int, autocast: bool) -> Array:
    outputs, channels = g.shape[1], x.shape[1]
    shape = outputs, channels // groups, slides[0].size, slides[1].size
    if not (x.size and g.size):
        return copy(scalar(0, x.dtype), empty(shape, x.dtype))
    if _is_depthwise(outputs, channels, groups):
        return depthwise.convolve_weight_grad(x, g, slides, groups)
    if _is_pointwise(slides, groups):
        rows = fused_product(
            None, _as_rows(g), _as_rows(x), None, True, False, False, False, autocast
        )
        return reshape(rows, shape)
    upstreams, images = (_groups_of(_pixels_first(each), 3, groups) for each in (g, x))
    by_transform = _suits_transform(upstreams[0], images[0], slides)
    splits = _splits(upstreams[0], images[0], slides, by_transform)
    allowed = _TRANSFORM_ALLOWED if by_transform else None
    tile = _tile(autocast, upstreams[0], images[0], slides)
    shares = empty((splits, *shape), x.dtype)
    for operands in zip(upstreams, images, _groups_of(shares, 1, groups), strict=True):
        _launch(_WEIGHT_GRADIENT, "conv2d_weight_grad", slides, False, tile, *operands, allowed)
    return reshape(shares, shape) if splits == 1 else total(shares, (0,), False)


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


def convolve_input_grad(
    g: Array, weight: Array, shape: tuple[int, ...], slides: Slides, groups: int, autocast: bool
) -> Array:
    """Each phase of the stride is a convolution of its own, so no zeros are multiplied."""
    (batch, channels, height, width), outputs = shape, g.shape[1]
    if g.size and weight.size and _is_depthwise(outputs, channels, groups):
        return depthwise.convolve_input_grad(g, weight, shape, slides, groups)
    weight = contiguous(weight)
    if _is_pointwise(slides, groups):
        matrix = reshape(weight, (outputs, channels))
        rows = fused_product(None, _as_rows(g), matrix, None, False, False, False, False, autocast)
        return channels_first(reshape(rows, (batch, height, width, channels)))
    out = empty((batch, height, width, channels), g.dtype)
    if not (g.size and weight.size):
        return channels_first(copy(scalar(0, g.dtype), out))
    everything, upstreams = slice(None), _groups_of(_pixels_first(g), 3, groups)
    for down, across in product(_phases(slides[0], height), _phases(slides[1], width)):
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
