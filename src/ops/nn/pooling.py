"""Max and average pooling."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...core.batching import merging_batches
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION, with_activations
from ...core.promotion import as_float
from ...core.tensor import Tensor
from ...core.typing import Shape, Sizes, TensorLike
from ...kernels.launchers import pooling as _images
from ...kernels.launchers.pooling import Slide, Slides
from ..arguments import named
from ..conversion import tensor
from ..math.logic import isnan, where
from ..precision import rounded_once
from ..shape.creation import add_n, zeros
from ..shape.manipulation import expand_dims, squeeze
from .windows import padded, slides_of, spread_taps, taps_of

__all__ = ["avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d"]


def _max_pool_by_taps(x: Tensor, slides: Slides) -> tuple[Tensor, Tensor]:
    image = padded(x, slides, -math.inf)
    best, *others = (image[key] for key in taps_of(x.shape, slides))
    chosen = zeros(best.shape, f"i{x.dtype.itemsize}")
    for tap, values in enumerate(others, start=1):
        better = (best < values) | isnan(values)
        best, chosen = where(better, values, best), where(better, tap, chosen)
    return best, chosen


def _avg_pool_by_taps(x: Tensor, slides: Slides) -> Tensor:
    image = padded(x, slides)
    total: Tensor = add_n([image[key] for key in taps_of(x.shape, slides)])
    return total / (slides[0].size * slides[1].size)


def _unpool_by_taps(g: Tensor, chosen: Tensor | None, shape: Sizes, slides: Slides) -> Tensor:
    count = slides[0].size * slides[1].size
    parts = (g / count if chosen is None else where(chosen == tap, g, 0) for tap in range(count))
    return spread_taps(parts, shape, slides)


UNPOOL = Op(
    "pool2d_grad",
    _images.unpool,
    "g chosen",
    "shape slides",
    vjp=BY_DECOMPOSITION,
    decomposition=_unpool_by_taps,
    dtypes=with_activations("g", suits=_images.suits_bfloat16, dtype=[0]),
    batch=merging_batches(2),
)
# It gives the largest elements, and which tap of its window each one is.
MAX_POOL = Op(
    "max_pool2d",
    _images.pool,
    "x",
    "slides",
    backward=lambda g, out, x_shape, slides: [UNPOOL(g[0], out[1], x_shape, slides)],
    decomposition=_max_pool_by_taps,
    dtypes=with_activations("x", suits=_images.suits_bfloat16, dtype=[0]),
    batch=merging_batches(1),
)
AVG_POOL = Op(
    "avg_pool2d",
    _images.avg_pool,
    "x",
    "slides",
    vjp=[lambda g, x_shape, slides: UNPOOL(g, None, x_shape, slides)],
    jvp="linear",
    decomposition=_avg_pool_by_taps,
    dtypes=with_activations("x", suits=_images.suits_bfloat16, dtype=[0]),
    batch=merging_batches(1),
)


def overhanging(slide: Slide, length: int) -> Slide:
    """With room for a last, partial window past the padding. It must start before that."""
    count = slide.positions(length + slide.stride - 1)
    start = (count - 1) * slide.stride - slide.padding
    reach = max(start + slide.size - length - slide.padding, 0)
    return slide._replace(overhang=reach) if start < length else slide


def _largest(x: Tensor, slides: Slides) -> Tensor:
    return MAX_POOL(x, slides)[0]


def _means(x: Tensor, slides: Slides) -> Tensor:
    out: Tensor = AVG_POOL(x, slides)
    if not (slides[0].overhang or slides[1].overhang):
        return out
    # A partial window's mean leaves the overhang out.
    down, across = (
        np.append(np.ones(count - 1), slide.size / (slide.size - slide.overhang))
        for count, slide in zip(out.shape[2:], slides, strict=True)
    )
    return out * tensor(np.outer(down, across), out.dtype)


def _pooling(
    pool: Callable[[Tensor, Slides], Tensor],
    axes: int,
    x: TensorLike,
    size: Shape,
    stride: Shape | None,
    padding: Shape,
    ceil_mode: bool,
) -> Tensor:
    x, stride = as_float("pooling", x), size if stride is None else stride
    down, across = slides = slides_of(x.shape, axes, size, stride, padding, 1, bool(ceil_mode))
    if 2 * down.padding > down.size or 2 * across.padding > across.size:
        raise ValueError(f"padding {padding} is more than half a window of {size}")
    images = x if x.ndim == axes + 2 else x[None]
    images = images if axes == 2 else expand_dims(images, 2)
    if ceil_mode:
        down, across = map(overhanging, slides, images.shape[2:])
        slides = down, across
    out = pool(images, slides) if axes == 2 else squeeze(pool(images, slides), 2)
    return out if x.ndim == axes + 2 else out[0]


@named
def max_pool2d(
    x: TensorLike,
    size: Shape,
    *,
    stride: Shape | None = None,
    padding: Shape = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest of each window. The first of a tie gets all the gradient.

    With `ceil_mode`, here and in the other poolings, a last window may hang over the edge.
    """
    return _pooling(_largest, 2, x, size, stride, padding, ceil_mode)


@named
@rounded_once
def avg_pool2d(
    x: TensorLike,
    size: Shape,
    *,
    stride: Shape | None = None,
    padding: Shape = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    return _pooling(_means, 2, x, size, stride, padding, ceil_mode)


@named
def max_pool1d(
    x: TensorLike,
    size: Shape,
    *,
    stride: Shape | None = None,
    padding: Shape = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest of each window along the last axis of (batch, channels, length)."""
    return _pooling(_largest, 1, x, size, stride, padding, ceil_mode)


@named
@rounded_once
def avg_pool1d(
    x: TensorLike,
    size: Shape,
    *,
    stride: Shape | None = None,
    padding: Shape = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each window along the last axis of (batch, channels, length)."""
    return _pooling(_means, 1, x, size, stride, padding, ceil_mode)
