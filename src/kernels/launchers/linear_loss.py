"""The cross-entropy of a linear layer on arrays, and the sizes of its blocks."""

import numpy as np

from ..arrays.array import BFLOAT16_BITS, Array, empty, is_bfloat16
from ..arrays.launch import Kernel
from . import microkernels
from .elementwise import cast, contiguous
from .softmax import bad_label
from .views import permute

# What a block's logits and partial sums may take. With the smaller spaces, that is under 100 MB.
_BLOCK_BYTES = 80_000_000
# A block's rows. With fewer, the products would wait for the weight; the kernel holds no more.
_FEWEST_ROWS, _MOST_ROWS = 128, 512
_GROUP, _CHUNK = 32, 128  # the kernel's units of rows and of classes
# A segment is a run of classes that sums x's gradient by itself. With this many of them, and four
# for each feature, its sums are small beside its logits.
_SEGMENT = 1024

_LINEAR_LOSS = Kernel("linear_loss", "linear_loss", explain=bad_label, takes_bfloat16=True)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _segments(classes: int, features: int) -> int:
    """A power of two, which shares out evenly among the usual numbers of threads."""
    wanted = max(classes // max(_SEGMENT, 4 * features), 2)
    return min(1 << wanted.bit_length() - 1, -(-classes // _CHUNK))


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
    It, the weight and the bias may be bfloat16, and the results are then float32.
    """
    (rows, features), classes = x.shape, weight.shape[0]
    dtype = np.dtype(np.float32) if is_bfloat16(x.dtype) else x.dtype
    may_round = autocast or (is_bfloat16(x.dtype) and is_bfloat16(weight.dtype))
    kernel = microkernels.choose(dtype, may_round, rows, classes, features)
    kept = BFLOAT16_BITS if kernel.rounds else dtype
    segments = _segments(classes, features)
    chunks = -(-classes // _CHUNK)
    row_bytes = classes * kept.itemsize + (segments * features + 3 * chunks) * dtype.itemsize
    block = min(max(_BLOCK_BYTES // row_bytes // 64 * 64, _FEWEST_ROWS), _MOST_ROWS)
    block = min(block, _round_up(max(rows, 1), _GROUP))
    # So that the classes' rows fall on different sets of the cache.
    room = block + 64 // kept.itemsize
    losses, shapes = empty((rows,), dtype), (x.shape, weight.shape, (classes,))
    gradients = [empty(s, dtype) if w else None for s, w in zip(shapes, wanted, strict=True)]
    summed = features if wanted[0] else 0
    if kernel.rounds:  # it would transpose the slopes slowly, beside its arithmetic
        sums = permute(empty((segments, summed, block), dtype), (0, 2, 1))
    else:
        sums = empty((segments, block, summed), dtype)
    _LINEAR_LOSS(
        *(
            losses,
            x,
            weight,
            bias and contiguous(cast(bias, dtype)),
            contiguous(cast(labels, np.int64)),
        ),
        *(scales and cast(scales, dtype), *gradients),
        empty((kernel.packed_bytes(block, features),), np.uint8) if wanted[1] else None,
        empty((kernel.packed_bytes(features, block),), np.uint8),
        empty((chunks, 3, room), dtype),
        empty((classes, room), kept) if any(wanted) else None,
        sums,
        microkernel=kernel.address,
        has_ignore_index=ignored is not None,
        ignore_index=ignored or 0,
        label_smoothing=smoothing,
        op_name=name,
    )
    return losses, *filter(None, gradients)
