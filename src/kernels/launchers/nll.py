"""The negative log-likelihood on arrays, whose last axis is the classes."""

import numpy as np

from ..arrays.array import Array, empty, scalar
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .indexing import out_of_range
from .views import reshape

_PICK = Kernel("nll", "pick_labels", explain=out_of_range)


def nll(log_probs: Array, labels: Array, ignored: int | None) -> tuple[Array, Array, Array]:
    """Each row's loss, its class in a column, and a one. An ignored row has 0, -1 and 0 instead.

    The labels are int64. The kernel takes the rows on two axes, so that a batch of images whose
    classes were moved last needs no copy.
    """
    shape, dtype, rows = labels.shape, log_probs.dtype, labels.size
    results = empty(shape, dtype), empty((*shape, 1), np.int64), empty(shape, dtype)
    if rows:
        outer = shape[0] if len(shape) > 1 else 1
        table = reshape(log_probs, (outer, rows // outer, log_probs.shape[-1]))
        skipped = None if ignored is None else scalar(ignored, np.int64)
        _PICK(*results, table, contiguous(labels), skipped, op_name="nll_loss")
    return results
