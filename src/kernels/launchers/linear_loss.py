"""The cross-entropy of a linear layer on arrays, and the sizes of its blocks."""

import numpy as np

from ..arrays.array import Array, empty
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import cast, contiguous
from .softmax import bad_label

# What a block's logits and partial sums may take. With the smaller spaces, that is under 100 MB.
_BLOCK_BYTES = 80_000_000
# A block's rows. With fewer, the products would wait for the weight; the kernel holds no more.
_FEWEST_ROWS, _MOST_ROWS = 128, 512
# The most classes in a chunk. Those of float64 logits then fit in a thread's scratch space.
_CHUNK = 480
# A segment is the classes of one task of the backward pass, which sums x's gradient by itself.
_SEGMENT, _MOST_SEGMENTS = 1024, 16

_LINEAR_LOSS = Kernel("linear_loss", "linear_loss", explain=bad_label)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _segments(classes: int) -> int:
    """A power of two, which shares out evenly among the usual numbers of threads."""
    return min(1 << max(classes // _SEGMENT, 2).bit_length() - 1, _MOST_SEGMENTS)


def linear_loss(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    scales: Array | None,
    ignored: int | None,
    smoothing: float,
    wanted: tuple[bool, bool, bool],
    name: str,
    autocast: bool,
) -> tuple[Array, ...]:
    """Each row's loss, and then the wanted gradients of `sum(scales * losses)`.

    `wanted` is for x, the weight and the bias. `x` is a matrix, and there are at least two classes.
    """
    (rows, features), classes, dtype = x.shape, weight.shape[0], x.dtype
    kernel = microkernels.choose(dtype, autocast, rows, classes, features)
    segments = _segments(classes)
    chunks = _round_up(-(-classes // _CHUNK), segments)
    fitting = _BLOCK_BYTES // ((classes + segments * features) * dtype.itemsize)
    block = min(max(fitting // kernel.nr * kernel.nr, _FEWEST_ROWS), _MOST_ROWS)
    block = min(block, _round_up(rows, kernel.lanes))
    room = block + kernel.lanes  # so that the classes' rows fall on different sets of the cache
    losses, shapes = empty((rows,), dtype), (x.shape, weight.shape, (classes,))
    gradients = [empty(s, dtype) if w else None for s, w in zip(shapes, wanted, strict=True)]
    _LINEAR_LOSS(
        *(losses, x, weight, bias and contiguous(bias), contiguous(cast(labels, np.int64))),
        *(scales, *gradients, empty((block, features), dtype), empty((features, room), dtype)),
        empty((chunks, 3, room), dtype),
        empty((classes, room), dtype) if any(wanted) else None,
        empty((segments, block if wanted[0] else 0, features), dtype),
        microkernel=kernel.address,
        has_ignore_index=ignored is not None,
        ignore_index=ignored or 0,
        label_smoothing=smoothing,
        op_name=name,
    )
    return losses, *filter(None, gradients)
