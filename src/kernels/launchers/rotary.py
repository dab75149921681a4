"""Rotary positions on arrays."""

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .views import permute, reshape

_ROTATE = Kernel("rotary", "rotate")


def _four_axes(x: Array, leading: tuple[int, ...]) -> Array:
    x = x if x.strides[-1] == 1 else contiguous(x)
    x = x.broadcast_to((*leading, x.shape[-1]))
    return x if x.ndim == 4 else reshape(x, (-1, *(1, 1, *x.shape)[-3:]))


def rotate(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """If `x` is (batch, positions, heads) in memory, so is the result, and the loop too."""
    is_swapped = x.ndim == 4 and 0 < x.strides[1] < x.strides[2]
    order = (0, 2, 1, 3) if is_swapped else tuple(range(x.ndim))
    out = permute(empty([x.shape[axis] for axis in order], x.dtype), order)
    if x.size:
        operands = [_four_axes(each, x.shape[:-1]) for each in (out, x, cos, sin)]
        operands = [permute(each, order) if is_swapped else each for each in operands]
        _ROTATE(*operands, interleaved=interleaved, op_name="rope")
    return out
