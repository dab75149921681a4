"""The GPU's launchers of convolutions, which choose between cuDNN and our own kernels.

Arrays here are (batch or outputs, channels, height, width). cuDNN gets them with channels last.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ...arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16
from ...arrays.planning import Planning
from ...launchers import convolution as common
from ...launchers.elementwise import cast, copy
from ...launchers.pooling import Slides, channels_first, channels_last
from ...launchers.views import narrow, permute
from ..fusion import run_fused
from ..kernels.convolution import KERNELS, pad_channels
from ..kernels.rounding import in_bfloat16
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, launcher
from . import library, running
from .checking import Reference
from .plans import Problem, Sizes, layout_of

_ORDER = 1, 3, 2, 0  # of the axes, from the innermost out
_CHANNELS_LAST = 4, 1, 3, 2  # as strides that only give that order
# Tensor cores take 16 bytes of channels at a time.
_MULTIPLES = {"bfloat16": 8, "tf32": 4, "float32": 1}


def _is_chosen(image: Sizes, out: Sizes, slides: Slides, groups: int, precision: str) -> bool:
    if not math.prod(image) * math.prod(out):
        return False
    # Without tensor cores ours are as fast, and a product needs no plan.
    is_faster = precision != "float32" and not (
        common.is_depthwise(out[1], image[1], groups) or common.is_pointwise(slides, groups)
    )
    obstacle = "it is not used for float64" if precision == "float64" else None
    return library.is_chosen("convolution", obstacle, is_faster)


def _by_own_kernels(
    operation: str, slides: Slides, groups: int, gpu: Gpu, out: Array, a: Array, b: Array
) -> None:
    attrs = slides, groups, "float32" if a.dtype == np.float32 else "bfloat16"
    with Planning() as launches:
        if operation == "conv_wgrad":
            made = common.convolve_weight_grad(a, b, *attrs, on=KERNELS)
        elif operation == "conv_dgrad":
            weight = cast(b, np.float32)
            made = common.convolve_input_grad(a, weight, out.shape, *attrs, KERNELS, out.dtype)
        else:
            rest = cast(b, np.float32), None, slides, groups, False, attrs[2]
            made = common.convolve(a, *rest, on=KERNELS, dtype=out.dtype)
        copy(made, out)
    run_fused(gpu, launches, [out, a, b])


@gpu_call(writes=1)
def _convolve(
    gpu: Gpu, out: Array, a: Array, b: Array, operation: str, slides: Slides, precision: str
) -> None:
    x, weight, y = {
        "conv_fprop": (a, b, out),
        "conv_dgrad": (out, b, a),
        "conv_wgrad": (a, out, b),
    }[operation]
    # Both ends of an axis have the same padding. With any other, a weight's gradient is wrong.
    names, groups = ("padding", "stride", "dilation"), x.shape[1] // weight.shape[1]
    window = tuple((name, tuple(getattr(slide, name) for slide in slides)) for name in names)
    result, *operands = (layout_of(each, _ORDER) for each in (out, a, b))
    problem = Problem(operation, precision, (result,), tuple(operands), window)
    fits = not any(n % _MULTIPLES[precision] for n in (weight.shape[1], y.shape[1] // groups))
    flops, unit = 2 * y.size * math.prod(weight.shape[1:]), precision if fits else "float32"
    work = Work(f"cuDNN's {operation}", bytes_of(out, a, b), flops, f"convolution, {unit}")
    own = functools.partial(_by_own_kernels, operation, slides, groups)
    if not running.run(gpu, problem, (out, a, b), work, Reference(own)):
        own(gpu, out, a, b)


def _result(
    operation: str, shape: Sizes, a: Array, b: Array, slides: Slides, groups: int, precision: str
) -> Array:
    """It has the operands' precision, since cuDNN is far slower otherwise."""
    dtype = BFLOAT16_BITS if precision == "bfloat16" else np.dtype(np.float32)
    multiple = _MULTIPLES[precision] if groups == 1 else 1

    def padded(sizes: Sizes, is_weight: bool) -> Sizes:
        first, channels = (-(-size // multiple) * multiple for size in sizes[:2])
        return first if is_weight else sizes[0], channels, *sizes[2:]

    def operand(x: Array, is_weight: bool) -> Array:
        if (wanted := padded(x.shape, is_weight)) != x.shape:
            pad_channels(wider := empty(wanted, dtype, _CHANNELS_LAST), x)
            return wider
        if precision == "bfloat16":
            return in_bfloat16(x, _CHANNELS_LAST)
        return channels_first(channels_last(x))

    out = empty(padded(shape, operation == "conv_wgrad"), dtype, _CHANNELS_LAST)
    operands = operand(a, False), operand(b, operation != "conv_wgrad")
    _convolve(out, *operands, operation, slides, precision)
    return narrow(narrow(out, 0, 0, shape[0]), 1, 0, shape[1])


def _image_in(x: Array, dtype: Any) -> Array:
    """Dense, with its channels last."""
    is_ready = x.dense and is_bfloat16(x.dtype) == is_bfloat16(dtype)
    return x if is_ready else copy(x, empty(x.shape, dtype, _CHANNELS_LAST))


@launcher("fused_conv2d")
def convolve_and_finish(
    x: Array,
    weight: Array,
    scale: Array | None,
    bias: Array | None,
    addend: Array | None,
    slides: Slides,
    groups: int,
    relu: bool,
    precision: str,
    dtype: Any = None,
) -> Array:
    sides = (slide.positions(side) for slide, side in zip(slides, x.shape[2:], strict=True))
    shape = x.shape[0], weight.shape[0], *sides
    if not _is_chosen(x.shape, shape, slides, groups, precision):
        rest = scale, bias, addend, slides, groups, relu, precision
        return common.convolve_and_finish(x, weight, *rest, KERNELS, dtype)
    out = _result("conv_fprop", shape, x, weight, slides, groups, precision)
    if scale or bias or addend or relu:
        out = _image_in(out, np.float32)
        after = common.Epilogue(scale, bias, addend and permute(addend, (0, 2, 3, 1)), relu)
        common.finish_separately(permute(out, (0, 2, 3, 1)), after)
    return _image_in(out, x.dtype if dtype is None else dtype)


@launcher("conv2d")
def convolve(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    return convolve_and_finish(x, weight, None, bias, None, **attrs)


@launcher("conv2d_input_grad")
def input_grad(
    g: Array,
    weight: Array,
    shape: Sizes,
    slides: Slides,
    groups: int,
    precision: str,
    dtype: Any = None,
) -> Array:
    attrs = slides, groups, precision
    if not _is_chosen(shape, g.shape, *attrs):
        return common.convolve_input_grad(g, weight, shape, *attrs, KERNELS, dtype)
    out = _result("conv_dgrad", shape, g, weight, *attrs)
    return _image_in(out, g.dtype if dtype is None else dtype)


@launcher("conv2d_weight_grad")
def weight_grad(x: Array, g: Array, slides: Slides, groups: int, precision: str) -> Array:
    attrs = slides, groups, precision
    if not _is_chosen(x.shape, g.shape, *attrs):
        return common.convolve_weight_grad(x, g, *attrs, KERNELS)
    shape = g.shape[1], x.shape[1] // groups, slides[0].size, slides[1].size
    return copy(_result("conv_wgrad", shape, x, g, *attrs), empty(shape, np.float32))
