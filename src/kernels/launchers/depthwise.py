"""Depthwise convolution, in which each channel has one filter of its own."""

import math
from itertools import product
from typing import NamedTuple

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from ..system.debug import count_python_path
from .elementwise import contiguous, copy, full
from .images import Slide, Slides, channels_first, channels_last
from .views import permute, reshape, subscript

_DEPTHWISE = Kernel("sliding", "depthwise")


def _multiply_windows(
    image: Array,
    start: int,
    rows: list[tuple[int, int]],
    depth: list[tuple[int, int]],
    b: Array,
    bias: Array | None,
    groups: int,
    taps_are_rows: bool,
    relu: bool,
    name: str,
) -> Array:
    """Multiply windows of an image, given as (size, step) for the axes of rows and of depth, by b.

    The taps, which are the rows or the depth, lack their last axis: a group's channels.
    """
    (rows if taps_are_rows else depth).insert(0, (1, 0))
    shape, steps = zip(*rows, *depth, strict=True)
    out = empty((math.prod(shape[:3]), b.shape[1]), b.dtype)
    count_python_path("convolution: depthwise")
    windows = image.view((*shape, groups), (*steps, 1), start)
    _DEPTHWISE(out, windows, b, bias, relu=relu, op_name=name)
    return out


def _windows_of(
    x: Array, slides: Slides
) -> tuple[Array, list[tuple[int, int]], list[tuple[int, int]]]:
    """The padded image, the axes of its windows' positions, and those of their taps."""
    image = channels_last(x, [(slide.padding, slide.padding) for slide in slides])
    batch, height, width, channels = image.shape
    axes = list(zip(slides, x.shape[2:], (width * channels, channels), strict=True))
    positions = [(slide.positions(length), slide.stride * step) for slide, length, step in axes]
    taps = [(slide.size, slide.dilation * step) for slide, _, step in axes]
    return image, [(batch, height * width * channels), *positions], taps


def _as_matrix(x: Array, columns: int) -> Array:
    """Row-major, with the last `columns` axes merged and the others too."""
    return reshape(contiguous(x), (math.prod(x.shape[:-columns]), math.prod(x.shape[-columns:])))


def convolve(
    x: Array, weight: Array, bias: Array | None, slides: Slides, groups: int, relu: bool
) -> Array:
    image, positions, taps = _windows_of(x, slides)
    b, bias = _as_matrix(permute(weight, (2, 3, 1, 0)), 1), bias and contiguous(bias)
    out = _multiply_windows(image, 0, positions, taps, b, bias, groups, False, relu, "conv2d")
    return channels_first(reshape(out, (*(size for size, _ in positions), weight.shape[0])))


def convolve_weight_grad(x: Array, g: Array, slides: Slides, groups: int) -> Array:
    image, positions, taps = _windows_of(x, slides)
    b, name = _as_matrix(permute(g, (0, 2, 3, 1)), 1), "conv2d_weight_grad"
    out = _multiply_windows(image, 0, taps, positions, b, None, groups, True, False, name)
    shape = slides[0].size, slides[1].size, x.shape[1] // groups, g.shape[1]
    return permute(reshape(out, shape), (3, 2, 0, 1))


class _Phase(NamedTuple):
    """The pixels along an axis that the same taps reach: one in each stride."""

    pixels: range
    taps: range  # last first, so that the positions that they read rise
    position: int  # that the first tap reads for the first pixel
    spacing: int  # between the positions that neighbouring taps read


def _phases(slide: Slide, length: int) -> list[_Phase]:
    _, stride, padding, dilation = slide
    common, phases = math.gcd(stride, dilation), []
    for first in range(min(stride, length)):
        for tap in range(slide.size - 1, max(slide.size - 1 - stride, -1), -1):
            position, missed = divmod(first + padding - dilation * tap, stride)
            if not missed:
                taps = range(tap, -1, -stride // common)
                phases.append(
                    _Phase(range(first, length, stride), taps, position, dilation // common)
                )
                break
    return phases


def convolve_input_grad(
    g: Array, weight: Array, shape: tuple[int, ...], slides: Slides, groups: int
) -> Array:
    """Each phase of the stride is a convolution of its own, so no zeros are multiplied."""
    batch, channels, height, width = shape
    margins = [
        (
            max(-((slide.padding - slide.dilation * (slide.size - 1)) // slide.stride), 0),
            max((length - 1 + slide.padding) // slide.stride - (count - 1), 0),
        )
        for slide, length, count in zip(slides, (height, width), g.shape[2:], strict=True)
    ]
    image = channels_last(g, margins)
    _, rows, columns, outputs = image.shape
    grouped = permute(
        reshape(weight, (groups, outputs // groups, *weight.shape[1:])), (3, 4, 1, 0, 2)
    )
    phases = list(product(_phases(slides[0], height), _phases(slides[1], width)))
    strided = slides[0].stride * slides[1].stride > 1 or not phases
    whole = full((batch, height, width, channels), 0, g.dtype) if strided else None
    for down, across in phases:
        taps = tuple(slice(phase.taps.start, None, phase.taps.step) for phase in (down, across))
        sizes = batch, len(down.pixels), len(across.pixels)
        part = _multiply_windows(
            image,
            ((down.position + margins[0][0]) * columns + across.position + margins[1][0]) * outputs,
            list(zip(sizes, (rows * columns * outputs, columns * outputs, outputs), strict=True)),
            [
                (len(down.taps), down.spacing * columns * outputs),
                (len(across.taps), across.spacing * outputs),
            ],
            _as_matrix(subscript(grouped, taps), 2),
            None,
            groups,
            False,
            False,
            "conv2d_input_grad",
        )
        part = reshape(part, (*sizes, channels))
        if whole is None:
            count_python_path("convolution: input's gradient in one phase")
            return channels_first(part)
        pixels = (slice(phase.pixels.start, None, phase.pixels.step) for phase in (down, across))
        copy(part, subscript(whole, (slice(None), *pixels)))
    assert whole is not None
    count_python_path("convolution: input's gradient phase by phase")
    return channels_first(whole)
