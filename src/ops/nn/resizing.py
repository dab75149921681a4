"""Interpolation and adaptive pooling, which both mix a patch of the input for each output."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...core.batching import merging_batches
from ...core.dispatch import Op
from ...core.promotion import as_float
from ...core.tensor import Tensor
from ...core.typing import Shape, TensorLike
from ...kernels.launchers import resampling as _resampling
from ...kernels.launchers.resampling import Resize, taps_of, unchanged
from ..arguments import integers, named, real
from ..basic import RESHAPE
from ..conversion import tensor
from ..host import is_exporting
from ..math.arithmetic import STRONG_MULTIPLY
from ..math.reductions import mean
from ..remembering import remembered
from ..shape.creation import add_n
from ..shape.indexing import take
from ..shape.manipulation import expand_dims, squeeze, stack

__all__ = ["adaptive_avg_pool2d", "interpolate"]

_AXES_OF_MODE = {"nearest": (1, 2), "linear": (1,), "bilinear": (2,)}
_LONGEST = 2**28  # an axis, so that its table of taps stays within memory
_SMALL_IMAGE = 128  # a result's height plus its width
# A window of this length, and of this many elements in all, repays an op of its own.
_LONG_WINDOW, _LARGE_WINDOW = 128, 2**15


def _resample_in_ops(x: Tensor, down: Resize, across: Resize) -> Tensor:
    for axis, resize in (2, down), (3, across):
        spans, weights = taps_of(resize, x.dtype)
        first, counts = spans.T
        x = add_n(
            [
                STRONG_MULTIPLY(
                    take(x, first + tap * (tap < counts), axis),
                    tensor(column[:, None] if axis == 2 else column),
                )
                for tap, column in enumerate(weights.T)
            ]
        )
    return x


def _transposed(resize: Resize) -> Resize:
    return resize._replace(transposed=not resize.transposed)


RESAMPLE: Op = Op(
    "resample",
    _resampling.resample,
    "x",
    "down across",
    label="interpolate",
    vjp=[lambda g, down, across: RESAMPLE(g, _transposed(down), _transposed(across))],
    jvp="linear",
    decomposition=_resample_in_ops,
    batch=merging_batches(1),
)


def _for_each_axis(what: str, values: Sequence[float], axes: int) -> list[float]:
    if len(values) not in (1, axes):
        raise ValueError(f"{what} {tuple(values)} does not suit {axes} axes")
    return list(values) * (axes // len(values))


def _check_lengths(x: Tensor, before: Sequence[int], after: Sequence[float]) -> None:
    if not all(1 <= length <= _LONGEST for length in (*before, *after)):
        raise ValueError(f"cannot resize shape {x.shape} to {tuple(after)}")


def _nearest_step(x: Tensor, old: int, new: int, step: float, after: Sequence[int]) -> float:
    """PyTorch's choice of pixels on the CPU, where small images have a kernel of their own."""
    is_small = len(after) == 2 and sum(after) <= _SMALL_IMAGE
    if is_small and new in (old, 2 * old):
        return old / new
    return step if x.dtype == np.float64 and not is_small else float(np.float32(step))


def linear_resize(old: int, new: int, step: float, corners: bool) -> Resize:
    if corners:
        return Resize("corners", old, new, (old - 1) / max(new - 1, 1))
    return Resize("linear", old, new, step)


@named
def interpolate(
    x: TensorLike,
    size: Shape | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Resize (batch, channels) and one or two more axes, to a `size` or by a `scale_factor`.

    The modes are "nearest", "linear" for one axis, and "bilinear" for two. Pixels are squares, and
    the images' edges match, unless `align_corners` matches the centres of the corner pixels.
    """
    x = as_float("interpolate", x)
    before, axes = x.shape[2:], x.ndim - 2
    if not isinstance(mode, str) or mode not in _AXES_OF_MODE:
        raise ValueError(f"the mode must be 'nearest', 'linear' or 'bilinear', not {mode!r}")
    if axes not in _AXES_OF_MODE[mode]:
        raise ValueError(f"mode {mode!r} does not suit shape {x.shape}")
    if align_corners and mode == "nearest":
        raise ValueError("align_corners needs the mode 'linear' or 'bilinear'")
    if (size is None) == (scale_factor is None):
        raise ValueError("give either size or scale_factor")
    if size is not None:
        after = _for_each_axis("size", integers("size", size), axes)
        _check_lengths(x, before, after)
        steps = [old / new for old, new in zip(before, after, strict=True)]
    else:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]
        factors = _for_each_axis("scale_factor", [real("scale_factor", f) for f in given], axes)
        after = np.multiply(before, factors).tolist()
        _check_lengths(x, before, after)
        steps = [1 / factor for factor in factors]
    lengths, resizes = [math.floor(length) for length in after], []
    for old, new, step in zip(before, lengths, steps, strict=True):
        if mode == "nearest":
            resizes.append(Resize(mode, old, new, _nearest_step(x, old, new, step, lengths)))
        else:
            resizes.append(linear_resize(old, new, step, align_corners))
    return (
        RESAMPLE(x, *resizes)
        if axes == 2
        else squeeze(RESAMPLE(expand_dims(x, 2), unchanged(1), *resizes), 2)
    )


@named
def adaptive_avg_pool2d(x: TensorLike, size: Shape) -> Tensor:
    """The means of windows that cover each image evenly, and give `size` rows and columns."""
    x = as_float("adaptive_avg_pool2d", x)
    if x.ndim not in (3, 4):
        raise ValueError(f"expected (batch, channels) and 2 more axes, not shape {x.shape}")
    after = _for_each_axis("size", integers("size", size), 2)
    _check_lengths(x, x.shape[-2:], after)
    if after == [1, 1]:
        return mean(x, (-2, -1), keepdims=True)
    pairs = zip(x.shape[-2:], map(int, after), strict=True)
    resizes = [Resize("average", old, new, old / new) for old, new in pairs]
    return RESAMPLE(x, *resizes) if x.ndim == 4 else RESAMPLE(x[None], *resizes)[0]


@remembered
def _as_lines(shape: tuple[int, ...], size: int) -> tuple[Shape, Resize, Resize, Shape]:
    """The shape of signals as images of one line, how those change, and the result's shape."""
    *leading, length = shape
    images = (*(1, *leading)[-2:], 1, length)
    return images, unchanged(1), Resize("average", length, size, length / size), (*leading, size)


def adaptive_avg_pool1d(name: str, x: TensorLike, size: int) -> Tensor:
    """The means of `size` windows that cover the last axis evenly."""
    x = as_float(name, x)
    shape = x.shape
    if len(shape) not in (2, 3) or not 1 <= (length := shape[-1]) <= _LONGEST or size > _LONGEST:
        raise ValueError(f"{name}: cannot pool shape {shape} as (batch, channels, {size})")
    if size == 1:
        return mean(x, -1, keepdims=True)
    # These two ways avoid the kernel's copy with the channels last.
    if length % size == 0:
        return mean(RESHAPE(x, (*shape[:-1], size, length // size)), -1)
    # An export must have the same ops for every size of batch.
    if length >= _LONG_WINDOW * size and not is_exporting() and x.size >= _LARGE_WINDOW * size:
        windows = [slice(at * length // size, -(-(at + 1) * length // size)) for at in range(size)]
        return stack([mean(x[..., window], -1) for window in windows], -1)
    images, down, across, pooled = _as_lines(shape, size)
    return RESHAPE(RESAMPLE(RESHAPE(x, images), down, across), pooled)
