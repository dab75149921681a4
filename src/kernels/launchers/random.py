"""Random arrays. A draw is two int64: the seed, and the number of draws before it.

On the CPU there may be an array of draws, one for each index of the result's leading axes.
"""

import numpy as np
from numpy.typing import DTypeLike

from ..arrays.array import Array, empty, promote_types
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous

_UNIFORM, _NORMAL = Kernel("random", "uniform"), Kernel("random", "normal")
_INTEGERS = Kernel("random", "integers")
_DROPOUT = Kernel("random", "dropout", takes_bfloat16=True)


def uniform(
    draw: Array, shape: tuple[int, ...], dtype: np.dtype[np.floating], low: float, high: float
) -> Array:
    out = empty(shape, promote_types(dtype, np.float32))
    below_high = np.nextafter(dtype.type(high), dtype.type(low))
    _UNIFORM(out, contiguous(draw), low=low, width=high - low, largest=float(below_high))
    return cast(out, dtype)


def normal(
    draw: Array, shape: tuple[int, ...], dtype: np.dtype[np.floating], mean: float, std: float
) -> Array:
    out = empty(shape, promote_types(dtype, np.float32))
    _NORMAL(out, contiguous(draw), mean=mean, std=std)
    return cast(out, dtype)


def integers(draw: Array, shape: tuple[int, ...], lowest: int, highest: int) -> Array:
    out = empty(shape, np.int64)
    draw = contiguous(draw)
    _INTEGERS(out, draw, lowest=lowest, highest=highest, dtype=np.float32, op_name="randint")
    return out


def dropout(x: Array, draw: Array, p: float, dtype: DTypeLike | None = None) -> Array:
    out = empty(x.shape, x.dtype if dtype is None else dtype)
    _DROPOUT(out, contiguous(draw), contiguous(x), p=p)
    return out
