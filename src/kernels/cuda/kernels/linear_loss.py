"""The cross-entropy of a linear layer, a block of rows at a time, by other launchers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...arrays.array import Array, empty, matrix_transpose, scalar
from ...launchers.elementwise import Formula, cast, contiguous
from ...launchers.reductions import total
from ...launchers.views import narrow, reshape, subscript
from ..alignment import cut, with_aligned_rows
from ..language import stored
from ..runtime.cublas import ALIGNED
from ..runtime.gpu import launcher
from .products import as_factor, multiply_into
from .reductions import sum_into
from .softmax import Task, check_labels, run_rows

BLOCK_BYTES = 1 << 28  # of logits. Each block goes over the weight's gradient again.
_NAME = "linear_cross_entropy"
_WHERE, _NOT_EQUAL = Formula("where", 3), Formula("not_equal", 2)


def _block_rows(rows: int, row_bytes: int) -> int:
    """The blocks are about equal, and suit the tensor cores if they are large enough."""
    most = max(BLOCK_BYTES // row_bytes, 1)
    unit = next(n for n in (16 * ALIGNED, ALIGNED, 1) if n <= most)
    blocks = max(-(-rows // (most - most % unit)), 1)
    return max(-(-rows // (blocks * unit)), 1) * unit


def _sum_columns(out: Array, x: Array) -> None:
    """An odd rest goes by itself, so that the body is read 16 bytes at a time."""
    for sums, columns in zip(cut(out, -1), cut(x, -1), strict=True):
        if sums.size:
            sum_into(sums, columns, (0,))


@launcher("linear_cross_entropy_grad")
def _losses_and_gradients(
    x: Array,
    weight: Array,
    bias: Array | None,
    labels: Array,
    scales: Array | None,
    ignored: int | None,
    smoothing: float,
    precision: str,
    wanted: tuple[bool, bool, bool] = (False, False, False),
    name: str = _NAME,
) -> tuple[Array, ...]:
    """The logits have the factors' dtype. One kernel adds the bias, and leaves the scaled slopes.

    The first block sets the weight's gradient, and the rest add to it.
    """
    rows, classes, dtype = x.shape[0], weight.shape[0], np.dtype(stored(x.dtype))
    losses, shapes = empty((rows,), dtype), (x.shape, weight.shape, (classes,))
    gradients = [empty(s, dtype) if w else None for s, w in zip(shapes, wanted, strict=True)]
    (by_x, by_weight, by_bias), labels = gradients, contiguous(cast(labels, np.int64))
    if ignored is not None and by_weight:  # such a row may hold NaN
        kept = _NOT_EQUAL(reshape(labels, (-1, 1)), scalar(ignored, labels.dtype))
        x = _WHERE(kept, cast(x, dtype), scalar(0, dtype))
    x, weight = as_factor(x, precision), as_factor(weight, precision)
    bias, scales = bias and cast(bias, dtype), scales and contiguous(cast(scales, dtype))
    block = _block_rows(rows, classes * x.dtype.itemsize)
    starts, task = range(0, rows, block), Task("classes", name, ignored, smoothing)
    if len(starts) > 1:  # first, since a block numbers only its own rows
        check_labels(labels, classes, ignored, name)
    parts = with_aligned_rows((len(starts), classes), dtype) if len(starts) > 1 else None
    for number, start in enumerate(starts):
        span = 0, start, min(start + block, rows)
        own_x, own_scales = narrow(x, *span), scales and narrow(scales, *span)
        logits = with_aligned_rows((own_x.shape[0], classes), x.dtype)
        multiply_into(logits, own_x, matrix_transpose(weight), precision)
        slopes, own_losses = logits if any(wanted) else None, narrow(losses, *span)
        run_rows(slopes, own_losses, logits, narrow(labels, *span), bias, own_scales, task)
        if by_x:
            multiply_into(narrow(by_x, *span), logits, weight, precision)
        if by_weight:
            so_far = by_weight if start else None
            multiply_into(by_weight, matrix_transpose(logits), own_x, precision, so_far)
        if by_bias:
            _sum_columns(subscript(parts, (number,)) if parts else by_bias, logits)
    if by_bias and parts:
        sum_into(by_bias, parts, (0,))
    return losses, *filter(None, gradients)


@launcher("linear_cross_entropy_of_rows")
def _losses(x: Array, weight: Array, bias: Array | None, labels: Array, **attrs: Any) -> Array:
    return _losses_and_gradients(x, weight, bias, labels, None, **attrs)[0]


@launcher(_NAME)
def _sum_and_gradients(
    x: Array, weight: Array, bias: Array | None, labels: Array, **attrs: Any
) -> tuple[Array, ...]:
    losses, *gradients = _losses_and_gradients(x, weight, bias, labels, None, **attrs)
    return total(losses, (0,), False), *gradients
