"""The rules for interpolation, and for shuffling pixels and channels."""

import functools
import math

import numpy as np

from .... import ops
from ....core.tensor import Tensor
from ....kernels.launchers.resampling import Resize, unchanged
from ....ops.nn.resizing import RESAMPLE, linear_resize
from ..aten_rules import require, rule
from .pooling import by_planes


def _nearest(old: int, new: int, step: float) -> Resize:
    """PyTorch's kernels choose pixels in three ways, and its gradient may not match its values."""
    places, single = np.arange(new), np.float32(step)
    ways = [places * step, (places * step).astype(np.float32), places.astype(np.float32) * single]
    ways += [places * (old / new)] if new in (old, 2 * old) else []
    chosen = np.minimum(np.array(ways).astype(np.int64), old - 1)
    require((chosen == chosen[0]).all(), "a factor at which PyTorch's kernels differ")
    return Resize("nearest", old, new, step)


def _interpolate(
    x: Tensor, size: list[int] | None, corners: bool | None, factors: list[float] | None
) -> Tensor:
    """`corners` is None for the nearest pixel."""
    before = x.shape[2:]
    after = size or [
        math.floor(old * each) for old, each in zip(before, factors or (), strict=True)
    ]
    require(x.size and min(after) > 0, "an empty image")
    steps = [1 / each for each in factors] if factors else np.divide(before, after).tolist()
    resize = _nearest if corners is None else functools.partial(linear_resize, corners=corners)
    resizes = list(map(resize, before, after, steps))
    return by_planes(
        x,
        len(before),
        lambda images: RESAMPLE(images, *(unchanged(1), *resizes)[-2:]),
        lambda images: RESAMPLE(images, resizes[0], unchanged(images.shape[3])),
    )


rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(_interpolate)
rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")(
    lambda x, size, factors: _interpolate(x, size, None, factors)
)


def _shuffled(x: Tensor, parts: tuple[int, ...], order: tuple[int, ...], *shape: int) -> Tensor:
    """Split (channels, height, width) into parts, and join them in this order as `shape`.

    That shape has the channels last, as the kernels that read the result want them.
    """
    require(x.size, "an empty image")
    pieces = ops.permute_dims(x.reshape(-1, *parts), (0, *(1 + axis for axis in order)))
    return ops.moveaxis(pieces.reshape(*x.shape[:-3], *shape), -1, -3)


@rule("pixel_shuffle", takes="any")
def _pixel_shuffle(x: Tensor, n: int) -> Tensor:
    channels, (height, width) = x.shape[-3] // n**2, x.shape[-2:]
    parts = channels, n, n, height, width
    return _shuffled(x, parts, (3, 1, 4, 2, 0), height * n, width * n, channels)


@rule("pixel_unshuffle", takes="any")
def _pixel_unshuffle(x: Tensor, n: int) -> Tensor:
    channels, height, width = x.shape[-3], x.shape[-2] // n, x.shape[-1] // n
    parts = channels, height, n, width, n
    return _shuffled(x, parts, (1, 3, 0, 2, 4), height, width, channels * n * n)


@rule("channel_shuffle", takes="any")
def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    require(x.size, "an empty image")
    last = ops.moveaxis(x, 1, -1)
    shuffled = last.reshape(*last.shape[:-1], groups, -1).swapaxes(-1, -2)
    return ops.moveaxis(shuffled.reshape(last.shape), -1, 1)
