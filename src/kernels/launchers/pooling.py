"""Windows on images, and pooling. Images are NCHW to callers, and channels-last in memory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .views import permute, reshape

_POOL = Kernel("pooling", "pool", takes_bfloat16=True)
_UNPOOL = Kernel("pooling", "unpool", takes_bfloat16=True)
_FEW_CHANNELS = 4  # they fill the narrowest vector of float32
_MOST_CHANNELS = 65536  # of a bfloat16 gradient, whose sums must fit in a thread's scratch space


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    padding: int
    dilation: int = 1
    overhang: int = 0  # more padding at the far end, which only pooling has

    def positions(self, length: int) -> int:
        room = length + 2 * self.padding + self.overhang
        return (room - self.dilation * (self.size - 1) - 1) // self.stride + 1


Slides = tuple[Slide, Slide]


def channels_last(x: Array) -> Array:
    return contiguous(permute(x, (0, 2, 3, 1)))


def channels_first(x: Array) -> Array:
    return permute(x, (0, 3, 1, 2))


def _launch(kernel: Kernel, name: str, slides: Slides, *operands: Array | None) -> None:
    down, across = slides
    kernel(
        *operands,
        height=down.size,
        width=across.size,
        stride_down=down.stride,
        stride_across=across.stride,
        padding_down=down.padding,
        padding_across=across.padding,
        op_name=name,
    )


def _pools_by_planes(x: Array) -> bool:
    """A few channels would leave most lanes idle, so each is taken as an image of its own."""
    return 1 < x.shape[1] <= _FEW_CHANNELS and x.contiguous


def _is_in_planes(x: Array) -> bool:
    return x.shape[1] > 1 and x.strides[1] > 1 and x.contiguous


def suits_bfloat16(x: Array, *_: object) -> bool:
    """Whether a plan may give either direction bfloat16, or ask for a result of that `dtype`."""
    return _FEW_CHANNELS < x.shape[1] <= _MOST_CHANNELS


def _as_planes(x: Array) -> Array:
    return reshape(x, (x.shape[0] * x.shape[1], 1, *x.shape[2:]))


def pool(
    x: Array,
    slides: Slides,
    largest: bool = True,
    dtype: DTypeLike | None = None,
    any_planes: bool = False,
) -> tuple[Array, Array | None]:
    """The mean of each window, or its largest and which of its taps was the first to hold that.

    With `any_planes`, any image whose channels are first in memory is pooled as it lies.
    """
    batch, channels, height, width = x.shape
    if _pools_by_planes(x) or (any_planes and _is_in_planes(x)):
        planes, taps = pool(_as_planes(x), slides, largest, dtype)
        shape = batch, channels, *planes.shape[2:]
        return reshape(planes, shape), taps and reshape(taps, shape)
    shape = batch, slides[0].positions(height), slides[1].positions(width), channels
    out = empty(shape, x.dtype if dtype is None else dtype)
    chosen = empty(out.shape, np.int64 if x.dtype.itemsize == 8 else np.int32) if largest else None
    _launch(_POOL, "max_pool2d" if largest else "avg_pool2d", slides, channels_last(x), out, chosen)
    return channels_first(out), chosen and channels_first(chosen)


def avg_pool(
    x: Array, slides: Slides, dtype: DTypeLike | None = None, any_planes: bool = False
) -> Array:
    return pool(x, slides, False, dtype, any_planes)[0]


def unpool(
    g: Array,
    chosen: Array | None,
    shape: tuple[int, ...],
    slides: Slides,
    dtype: DTypeLike | None = None,
    any_planes: bool = False,
) -> Array:
    """The gradient of max pooling, or with no chosen taps that of average pooling."""
    if _pools_by_planes(g) or (any_planes and chosen and _is_in_planes(chosen)):
        planes = shape[0] * shape[1], 1, *shape[2:]
        return reshape(
            unpool(_as_planes(g), chosen and _as_planes(chosen), planes, slides, dtype), shape
        )
    out = empty((shape[0], *shape[2:], shape[1]), g.dtype if dtype is None else dtype)
    _launch(_UNPOOL, "pool2d_grad", slides, out, channels_last(g), chosen and channels_last(chosen))
    return channels_first(out)
