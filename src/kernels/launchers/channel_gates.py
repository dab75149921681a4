"""The gradient of a gate that scales each channel of each image, as in squeeze-and-excite."""

import math

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from .elementwise import Formula, cast
from .norms import sums_dtype
from .reductions import total
from .views import move_axis, reshape

_GATE_GRAD = Kernel("channel_gates", "gate_grad", takes_bfloat16=True)
_MULTIPLY = Formula("multiply", 2)
_MOST_CHANNELS = 65536  # their sums must fit in a thread's scratch space
# A few large images are cut, by shape alone, into about this many pieces for threads to share.
_PIECES, _PIECE_PIXELS = 64, 256


def gate_grad(g: Array, x: Array) -> Array:
    """The sum of `g * x` over all axes after the first two, which are kept with size 1."""
    (images, channels, *rest), wide = x.shape, sums_dtype(x)
    operands = [move_axis(each, 1, x.ndim - 1) for each in (g, x)]
    if not (x.size and channels <= _MOST_CHANNELS and all(each.contiguous for each in operands)):
        return total(_MULTIPLY(cast(g, wide), cast(x, wide)), tuple(range(2, x.ndim)), True)
    pixels = math.prod(rest)
    pieces = max(min(_PIECES // images, pixels // _PIECE_PIXELS), 1)
    sums = empty((images, pieces, channels), wide)
    _GATE_GRAD(*[reshape(each, (images * pixels, channels, 1)) for each in operands], sums)
    joined = sums if pieces == 1 else total(sums, (1,), False)
    return reshape(joined, (images, channels, *[1] * len(rest)))
