"""The rules for pooling over one, two or three axes."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .... import ops
from ....core.tensor import Tensor
from ....kernels.launchers.pooling import Slide
from ....ops.conversion import tensor
from ....ops.nn.pooling import AVG_POOL, MAX_POOL, overhanging
from ....ops.nn.resizing import adaptive_avg_pool2d
from ....ops.nn.windows import sizes_for
from ..aten_rules import require, rule

_STILL = Slide(1, 1, 0)


def by_planes(
    x: Tensor, axes: int, planar: Callable[[Tensor], Tensor], deep: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply an op on images to the last `axes` of `x`, which may lack a batch axis.

    A sequence is an image of one row. `planar` does the last two axes, and for a volume `deep`
    then does the first, as the rows of an image.
    """
    require(x.size and x.ndim in (axes + 1, axes + 2), "an empty input, or one of this shape")
    if x.ndim == axes + 1:
        return by_planes(x[None], axes, planar, deep)[0]
    if axes < 3:
        return planar(x) if axes == 2 else ops.squeeze(planar(ops.expand_dims(x, 2)), 2)
    batch, channels, depth, *sides = x.shape
    slices = planar(ops.moveaxis(x, 2, 1).reshape(batch * depth, channels, *sides))
    out = deep(ops.moveaxis(slices.reshape(batch, depth, channels, -1), 1, 2))
    return out.reshape(*out.shape[:3], *slices.shape[2:])


def _slides(
    x: Tensor, axes: int, size: list[int], stride: list[int], padding: list[int], ceil: bool
) -> list[Slide]:
    sizes, margins = sizes_for("the window", size, axes, 1), sizes_for("padding", padding, axes, 0)
    slides = list(map(Slide, sizes, sizes_for("stride", stride or size, axes, 1), margins))
    require(all(2 * each.padding <= each.size for each in slides), "so much padding")
    slides = list(map(overhanging, slides, x.shape[-axes:])) if ceil else slides
    require(min(map(Slide.positions, slides, x.shape[-axes:])) > 0, "so large a window")
    return slides


def _pooled(pool: Callable[..., Tensor], x: Tensor, slides: Sequence[Slide]) -> Tensor:
    plane, depth = (_STILL, *slides)[-2:], (slides[0], _STILL)
    return by_planes(x, len(slides), lambda x: pool(x, plane), lambda x: pool(x, depth))


def _along(values: np.ndarray, axis: int, axes: int) -> np.ndarray:
    return values.reshape(-1, *[1] * (axes - 1 - axis))


def _starts(slide: Slide, length: int) -> np.ndarray:
    return np.arange(slide.positions(length)) * slide.stride - slide.padding


def _max_slides(
    x: Tensor,
    axes: int,
    size: list[int],
    stride: list[int],
    padding: list[int],
    gaps: list[int],
    ceil: bool,
) -> list[Slide]:
    require(set(gaps) == {1}, "dilation")
    return _slides(x, axes, size, stride, padding, ceil)


def _largest(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    return _pooled(lambda *arguments: MAX_POOL(*arguments)[0], x, slides)


def _largest_and_places(x: Tensor, slides: Sequence[Slide]) -> list[Tensor]:
    """With each one's index in its flattened image. A plan drops those if nothing uses them."""
    require(x._is_float, "integers or booleans here")

    def places(images: Tensor, both: tuple[Slide, Slide]) -> Tensor:
        taps = MAX_POOL(ops.stop_gradient(images), both)[1].astype("int64")
        top, left = map(_starts, both, images.shape[2:])
        # A window of nothing but -inf may have chosen its padding.
        rows = ops.maximum(taps // both[1].size + top[:, None], 0)
        return rows * images.shape[3] + ops.maximum(taps % both[1].size + left, 0)

    return [_largest(x, slides), _pooled(places, x, slides)]


def _even_slides(x: Tensor, size: list[int]) -> list[Slide]:
    """Adaptive pooling's windows, where they are all of one size and evenly spaced."""
    slides = []
    for old, new in zip(x.shape[-len(size) :], size, strict=True):
        require(old and new, "an empty image")
        starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        widths, steps = set((ends - starts).tolist()), set(np.diff(starts).tolist()) or {old}
        require(len(widths) == len(steps) == 1 and 0 not in steps, "windows of several sizes")
        slides.append(Slide(widths.pop(), steps.pop(), 0))
    return slides


def _avg_pool(
    axes: int,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    """Our kernel divides by the size of a whole window, which is then corrected."""
    slides, counts = _slides(x, axes, size, stride, padding, ceil), np.ones(())
    for axis, (slide, length) in enumerate(zip(slides, x.shape[-axes:], strict=True)):
        starts, margin = _starts(slide, length), slide.padding if counts_padding else 0
        ends = np.minimum(starts + slide.size, length + margin)
        counts = counts * _along(ends - np.maximum(starts, -margin), axis, axes)
    require(divisor != 0, "a divisor of zero")
    require(axes < 3 or x.dtype.itemsize > 2, "bfloat16, as PyTorch does not")
    factors = np.asarray(math.prod(each.size for each in slides) / (divisor or counts))
    means = _pooled(AVG_POOL, x, slides)
    return means if (factors == 1).all() else means * tensor(factors, means.dtype)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Tensor, size: list[int]) -> Tensor:
    require(x.size and all(size), "an empty image")
    if set(size) == {1}:
        return ops.mean(x, tuple(range(-len(size), 0)), keepdims=True)
    return by_planes(
        x,
        len(size),
        lambda images: adaptive_avg_pool2d(images, (1, *size)[-2:]),
        lambda images: adaptive_avg_pool2d(images, (size[0], images.shape[3])),
    )


def _max_pool(op: Callable[..., object], axes: int, x: Tensor, *options: object) -> object:
    return op(x, _max_slides(x, axes, *options))  # type: ignore[arg-type]


for _axes in 1, 2, 3:
    rule(f"avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))
    rule(f"max_pool{_axes}d")(functools.partial(_max_pool, _largest, _axes))
for _axes in 1, 2:
    rule(f"max_pool{_axes}d_with_indices", takes="any")(
        functools.partial(_max_pool, _largest_and_places, _axes)
    )
rule("adaptive_max_pool1d adaptive_max_pool2d", takes="any")(
    lambda x, size: _largest_and_places(x, _even_slides(x, size))
)
