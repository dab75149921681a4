"""Resizing images: which inputs each output mixes along an axis, and launching the kernel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arrays.array import Array, empty, from_numpy
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .pooling import channels_first
from .views import permute, reshape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_RESAMPLE = Kernel("resampling", "resample")
_FEW_CHANNELS = 4  # they fill the narrowest vector of float32
_LONG_LINE = 32  # pixels, from which mixing whole lines is faster than moving the channels last


class Resize(NamedTuple):
    """How one axis changes, by PyTorch's rules."""

    mode: str  # "nearest", "linear", "corners" for linear with the ends aligned, or "average"
    before: int
    after: int
    step: float  # between outputs, in inputs
    transposed: bool = False  # for a gradient, which goes from `after` elements to `before`

    @property
    def outputs(self) -> int:
        return self.before if self.transposed else self.after


class Taps(NamedTuple):
    """Output i is the sum over k below spans[i, 1] of weights[i, k] * input[spans[i, 0] + k]."""

    spans: NDArray[np.int64]
    weights: NDArray[np.floating[Any]]


def _entries(resize: Resize) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each output a row of inputs, and one of their weights."""
    mode, before, after, step, _ = resize
    places = np.arange(after)[:, None]
    if before == after and (mode != "nearest" or step == 1):
        return places, np.ones((after, 1))
    if mode == "nearest":  # PyTorch rounds the place to float32, and then down
        inputs = (places * step).astype(np.float32).astype(np.int64)
        return np.minimum(inputs, before - 1), np.ones((after, 1))
    if mode == "average":
        starts, ends = places * before // after, -(-(places + 1) * before // after)
        inputs = starts + np.arange((ends - starts).max())
        return inputs, (inputs < ends) / (ends - starts)
    sources = places * step if mode == "corners" else np.maximum((places + 0.5) * step - 0.5, 0)
    shares = sources % 1
    inputs = np.minimum(sources.astype(np.int64) + np.arange(2), before - 1)
    return inputs, np.hstack([1 - shares, shares])


@functools.lru_cache(maxsize=256)
def taps_of(resize: Resize, dtype: DTypeLike) -> Taps:
    inputs, shares = _entries(resize)
    used = shares != 0
    rows, columns = used.nonzero()[0], inputs[used]
    rows, columns = (columns, rows) if resize.transposed else (rows, columns)
    first, end = np.full(resize.outputs, columns.max()), np.zeros(resize.outputs, np.int64)
    np.minimum.at(first, rows, columns)
    np.maximum.at(end, rows, columns + 1)
    counts = np.maximum(end - first, 0)
    weights = np.zeros((resize.outputs, counts.max()))
    np.add.at(weights, (rows, columns - first[rows]), shares[used])
    return Taps(np.stack([first, counts], 1), weights.astype(dtype))


@functools.lru_cache(maxsize=128)
def _tables(down: Resize, across: Resize, dtype: np.dtype[Any]) -> tuple[int, int, list[Array]]:
    """The result's height and width, and the kernel's tables if it has anything to do."""
    axes = (down, across) if down.outputs and across.outputs else ()
    tables = [from_numpy(table) for axis in axes for table in taps_of(axis, dtype)]
    return down.outputs, across.outputs, tables


def unchanged(length: int) -> Resize:
    return Resize("nearest", length, length, 1.0)


def _mixed(x: Array, down: Resize, across: Resize) -> Array:
    """With channels last, which the kernel takes a vector at a time."""
    shape, dtype = x.shape, x.dtype
    height, width, tables = _tables(down, across, dtype)
    out = empty((shape[0], height, width, shape[3]), dtype)
    if out.size:
        _RESAMPLE(out, contiguous(x), *tables, op_name="interpolate")
    return out


def _mixed_down(x: Array, down: Resize) -> Array:
    """A whole line serves as the channels."""
    lines = _mixed(reshape(x, (*x.shape[:2], 1, -1)), down, unchanged(1))
    return reshape(lines, (*lines.shape[:2], *x.shape[2:]))


def _mixed_across(x: Array, across: Resize) -> Array:
    if x.shape[3] > 1:
        return _mixed(x, unchanged(x.shape[1]), across)
    return permute(_mixed_down(permute(x, (0, 2, 1, 3)), across), (0, 2, 1, 3))


def resample(x: Array, down: Resize, across: Resize) -> Array:
    """A few channels would leave most lanes idle, so those take one axis at a time."""
    batch, channels, height, width = x.shape
    is_wide = channels > _FEW_CHANNELS and width >= _LONG_LINE
    if is_wide and x.size and x.contiguous and 0 < 2 * down.outputs <= height:
        # Going down first leaves at most half as much to move.
        planes = _mixed_down(reshape(x, (batch * channels, height, width, 1)), down)
        height = down.outputs
        x, down = reshape(planes, (batch, channels, height, width)), unchanged(height)
    images = permute(x, (0, 2, 3, 1))
    if height == 1 or channels > _FEW_CHANNELS or down.outputs == 1 or not x.size:
        return channels_first(_mixed(images, down, across))
    if is_planar := x.contiguous:
        images = reshape(x, (batch * channels, height, width, 1))
    if down.outputs < height:  # going across costs more, so it gets the smaller image
        out = contiguous(_mixed_across(_mixed_down(images, down), across))
    else:
        out = _mixed_down(_mixed_across(images, across), down)
    return reshape(out, (batch, channels, *out.shape[1:3])) if is_planar else channels_first(out)
