"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..core.dispatch import Op
from ..core.op import BY_DECOMPOSITION
from ..core.promotion import as_float, promote_optional
from ..core.tensor import Tensor
from ..core.typing import Shape, Sizes, TensorLike
from ..kernels.launchers import convolution as _convolution
from ..kernels.launchers import images as _images
from ..kernels.launchers.images import Slide, Slides
from .activations import relu
from .arguments import integer, integers, named
from .contractions import einsum
from .creation import add_n, zeros
from .logic import isnan, where
from .precision import may_round
from .reductions import SUM
from .shape import pad, reshape, stack
from .slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT

__all__ = ["avg_pool2d", "conv1d", "conv2d", "max_pool2d"]


def _padded(x: Tensor, slides: Slides, value: float = 0) -> Tensor:
    widths = [(0, 0), (0, 0), *((slide.padding, slide.padding) for slide in slides)]
    return pad(x, widths, constant_values=value)


def _taps(shape: tuple[int, ...], slides: Slides) -> Iterator[tuple[Any, ...]]:
    """For each tap of the window, the subscript of what it reads in the padded image."""
    down, across = (
        [
            slice(start, start + (slide.positions(length) - 1) * slide.stride + 1, slide.stride)
            for start in range(0, slide.size * slide.dilation, slide.dilation)
        ]
        for slide, length in zip(slides, shape[2:], strict=True)
    )
    return ((..., rows, columns) for rows in down for columns in across)


def _convolve_by_taps(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slides: Slides,
    groups: int,
    rectified: bool,
    autocast: bool,
) -> Tensor:
    image, (outputs, channels) = _padded(x, slides), weight.shape[:2]
    image = _by_groups(image, groups)
    grouped = reshape(weight, (groups, outputs // groups, channels, math.prod(weight.shape[2:])))
    taps = enumerate(_taps(x.shape, slides))
    total = add_n([einsum("ngchw,goc->ngohw", image[key], grouped[..., tap]) for tap, key in taps])
    out = reshape(total, (x.shape[0], outputs, *total.shape[3:]))
    out = out if bias is None else out + bias[:, None, None]
    return relu(out) if rectified else out


def _fused_in_ops(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    addend: Tensor | None,
    slides: Slides,
    groups: int,
    rectified: bool,
    autocast: bool,
) -> Tensor:
    out = CONVOLVE(x, weight, None, slides, groups, False, autocast)
    out = out * scale[:, None, None] + bias[:, None, None]
    out = out if addend is None else out + addend
    return relu(out) if rectified else out


def _fold_in_ops(
    offset: Tensor | None,
    center: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    scale = (1 if weight is None else weight) / (variance + eps).sqrt()
    shift = ((0 if offset is None else offset) - center) * scale
    return scale, shift if bias is None else shift + bias


def _by_groups(x: Tensor, groups: int) -> Tensor:
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _spread_taps(parts: Iterable[Tensor], shape: Sizes, slides: Slides) -> Tensor:
    """An image of `shape`, with a part added to what each tap reads."""
    (_, _, top, _), (_, _, side, _) = slides
    padded, total = (*shape[:2], shape[2] + 2 * top, shape[3] + 2 * side), None
    for part, key in zip(parts, _taps(shape, slides), strict=True):
        total = ADD_TO_SUBSCRIPT(total, part, padded, key)
    return SUBSCRIPT(total, (..., slice(top, top + shape[2]), slice(side, side + shape[3])))


def _input_grad_by_taps(
    g: Tensor, w: Tensor, shape: Sizes, slides: Slides, groups: int, autocast: bool
) -> Tensor:
    count = math.prod(w.shape[2:])
    grouped = reshape(w, (groups, w.shape[0] // groups, w.shape[1], count))
    parts = (
        einsum("ngohw,goc->ngchw", _by_groups(g, groups), grouped[..., tap]) for tap in range(count)
    )
    return _spread_taps((reshape(x, (*shape[:2], *g.shape[2:])) for x in parts), shape, slides)


def _weight_grad_by_taps(
    x: Tensor, g: Tensor, slides: Slides, groups: int, autocast: bool
) -> Tensor:
    image, grouped = _by_groups(_padded(x, slides), groups), _by_groups(g, groups)
    taps = [einsum("ngohw,ngchw->goc", grouped, image[key]) for key in _taps(x.shape, slides)]
    window = slides[0].size, slides[1].size
    return reshape(stack(taps, -1), (g.shape[1], x.shape[1] // groups, *window))


def _max_pool_by_taps(x: Tensor, slides: Slides) -> tuple[Tensor, Tensor]:
    image = _padded(x, slides, -math.inf)
    best, *others = (image[key] for key in _taps(x.shape, slides))
    chosen = zeros(best.shape, f"i{x.dtype.itemsize}")
    for tap, values in enumerate(others, start=1):
        better = (best < values) | isnan(values)
        best, chosen = where(better, values, best), where(better, tap, chosen)
    return best, chosen


def _avg_pool_by_taps(x: Tensor, slides: Slides) -> Tensor:
    image = _padded(x, slides)
    total: Tensor = add_n([image[key] for key in _taps(x.shape, slides)])
    return total / (slides[0].size * slides[1].size)


def _unpool_by_taps(g: Tensor, chosen: Tensor | None, shape: Sizes, slides: Slides) -> Tensor:
    count = slides[0].size * slides[1].size
    parts = (g / count if chosen is None else where(chosen == tap, g, 0) for tap in range(count))
    return _spread_taps(parts, shape, slides)


# The three convolutions are each other's derivatives. Only a trace's plan asks for the relu.
CONVOLVE: Op = Op(
    "conv2d",
    _convolution.convolve,
    "x weight bias",
    "slides groups relu autocast",
    defaults={"relu": False, "autocast": False},
    vjp=[
        lambda g, x_shape, weight, slides, groups, autocast: _BY_INPUT(
            g, weight, x_shape, slides, groups, autocast
        ),
        lambda g, x, slides, groups, autocast: _BY_WEIGHT(x, g, slides, groups, autocast),
        lambda g: SUM(g, (0, 2, 3)),
    ],
    decomposition=_convolve_by_taps,
)
# `relu(convolution * scale + bias + addend)`, which only a trace's plan makes.
FUSED_CONVOLVE = Op(
    "fused_conv2d",
    lambda x, weight, scale, bias, addend, slides, groups, relu, autocast: (
        _convolution.convolve_and_finish(
            x, weight, slides, groups, _convolution.Epilogue(scale, bias, addend, relu), autocast
        )
    ),
    "x weight scale bias addend",
    "slides groups relu autocast",
    label="conv2d",
    decomposition=_fused_in_ops,
)
# Its scale and bias, for a convolution whose own bias is `offset`, and then a batch norm.
FOLD_NORM = Op(
    "fold_batch_norm",
    _convolution.fold_norm,
    "offset center variance weight bias",
    "eps",
    label="batch_norm",
    decomposition=_fold_in_ops,
)
_BY_INPUT: Op = Op(
    "conv2d_input_grad",
    _convolution.convolve_input_grad,
    "upstream weight",
    "shape slides groups autocast",
    vjp=[
        lambda g, weight, slides, groups, autocast: CONVOLVE(
            g, weight, None, slides, groups, False, autocast
        ),
        lambda g, upstream, slides, groups, autocast: _BY_WEIGHT(
            g, upstream, slides, groups, autocast
        ),
    ],
    jvp="multilinear",
    decomposition=_input_grad_by_taps,
)
_BY_WEIGHT: Op = Op(
    "conv2d_weight_grad",
    _convolution.convolve_weight_grad,
    "x upstream",
    "slides groups autocast",
    vjp=[
        lambda g, x_shape, upstream, slides, groups, autocast: _BY_INPUT(
            upstream, g, x_shape, slides, groups, autocast
        ),
        lambda g, x, slides, groups, autocast: CONVOLVE(
            x, g, None, slides, groups, False, autocast
        ),
    ],
    jvp="multilinear",
    decomposition=_weight_grad_by_taps,
)
UNPOOL = Op(
    "pool2d_grad",
    _images.unpool,
    "g chosen",
    "shape slides",
    vjp=BY_DECOMPOSITION,
    decomposition=_unpool_by_taps,
)
# It gives the largest elements, and which tap of its window each one is.
MAX_POOL = Op(
    "max_pool2d",
    _images.max_pool,
    "x",
    "slides",
    backward=lambda g, out, x_shape, slides: [UNPOOL(g[0], out[1], x_shape, slides)],
    decomposition=_max_pool_by_taps,
)
AVG_POOL = Op(
    "avg_pool2d",
    _images.avg_pool,
    "x",
    "slides",
    vjp=[lambda g, x_shape, slides: UNPOOL(g, None, x_shape, slides)],
    jvp="linear",
    decomposition=_avg_pool_by_taps,
)


def _per_axis(what: str, value: Shape, axes: int, least: int) -> tuple[int, ...]:
    """For the height and the width. With one axis, the height gets the value that does nothing."""
    if axes == 2 and type(value) is tuple and len(value) == 2:  # as a layer gives it, every step
        down, across = value
        if type(down) is type(across) is int and least <= down == across < 2**31:
            return value
    given = integers(what, value, least)
    if len(given) not in (1, axes) or max(given) >= 2**31:
        raise ValueError(f"{what} {value} does not suit {axes} axes")
    return (least, *given) if axes == 1 else given * (2 // len(given))


def _slides(
    x: Tensor, axes: int, size: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Slides:
    if x.ndim not in (axes + 1, axes + 2):
        raise ValueError(f"expected (batch, channels) and {axes} more axes, not shape {x.shape}")
    down, across = map(
        Slide,
        _per_axis("the window", size, axes, 1),
        _per_axis("stride", stride, axes, 1),
        _per_axis("padding", padding, axes, 0),
        _per_axis("dilation", dilation, axes, 1),
    )
    height, width = x.shape[-2:] if axes == 2 else (1, x.shape[-1])
    if min(down.positions(height), across.positions(width), height, width) < 1:
        raise ValueError(f"a window of {size} does not fit shape {x.shape} with padding {padding}")
    return down, across


def _convolve(
    axes: int,
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
) -> Tensor:
    x, weight, bias = promote_optional("conv", x, weight, bias)
    if weight is None or weight.ndim != axes + 2:
        raise ValueError(
            f"the weight needs {axes + 2} axes, not shape {getattr(weight, 'shape', None)}"
        )
    slides = _slides(x, axes, weight.shape[2:], stride, padding, dilation)
    groups, (outputs, channels) = integer("groups", groups, 1), weight.shape[:2]
    if x.shape[-axes - 1] != channels * groups or outputs % groups:
        raise ValueError(
            f"shape {x.shape} does not fit a weight of {weight.shape} in {groups} groups"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"a bias of shape {bias.shape} does not fit a weight of {weight.shape}")
    batched = x.ndim == axes + 2
    x, attributes = x if batched else x[None], (slides, groups, False, may_round(x, weight, bias))
    if axes == 1:
        out = CONVOLVE(x[:, :, None], weight[:, :, None], bias, *attributes)[:, :, 0]
    else:
        out = CONVOLVE(x, weight, bias, *attributes)
    return out if batched else out[0]


@named
def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, height, width) with (out, in / groups, rows, columns)."""
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


@named
def conv1d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Shape = 1,
    padding: Shape = 0,
    dilation: Shape = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, channels, length) with a weight of (out, in / groups, taps)."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


def _pooling(op: Op, x: TensorLike, size: Shape, stride: Shape | None, padding: Shape) -> Tensor:
    x = as_float(op.label, x)
    slides = _slides(x, 2, size, size if stride is None else stride, padding, 1)
    if any(2 * slide.padding > slide.size for slide in slides):
        raise ValueError(f"padding {padding} is more than half a window of {size}")
    out = op(x if x.ndim == 4 else x[None], slides)
    out = out[0] if op is MAX_POOL else out
    return out if x.ndim == 4 else out[0]


@named
def max_pool2d(
    x: TensorLike, size: Shape, *, stride: Shape | None = None, padding: Shape = 0
) -> Tensor:
    """The largest of each window. The first of a tie gets all the gradient."""
    return _pooling(MAX_POOL, x, size, stride, padding)


@named
def avg_pool2d(
    x: TensorLike, size: Shape, *, stride: Shape | None = None, padding: Shape = 0
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    return _pooling(AVG_POOL, x, size, stride, padding)
