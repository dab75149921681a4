"""Rotary positions on arrays."""

from numpy.typing import DTypeLike

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .views import permute

_ROTATE = Kernel("rotary", "rotate", takes_bfloat16=True)


def rotate(
    x: Array, cos: Array, sin: Array, interleaved: bool, dtype: DTypeLike | None = None
) -> Array:
    """The result's rows lie in memory in the order of those of `x`, and the loop follows them.

    Beside float32 tables, `x` and the result may each be bfloat16.
    """
    x, cos, sin = [each if each.strides[-1] == 1 else contiguous(each) for each in (x, cos, sin)]
    out = empty(x.shape, x.dtype if dtype is None else dtype, x.strides)
    if x.size:
        *leading, _ = shape = x.shape
        strides = out.strides
        order = sorted(range(len(leading)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
        tables = [each.broadcast_to((*leading, cos.shape[-1])) for each in (cos, sin)]
        operands = [permute(each, (*order, len(leading))) for each in (out, x, *tables)]
        _ROTATE(*operands, interleaved=interleaved, op_name="rope")
    return out
