"""The cross-entropy of a linear layer, a block of rows at a time, by other launchers."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...arrays.array import Array, empty, matrix_transpose, scalar
from ...launchers.elementwise import Formula, cast, contiguous, copy
from ...launchers.reductions import total
from ...launchers.softmax import cross_entropy
from ...launchers.views import narrow, reshape
from ..runtime.gpu import launcher
from .products import linear, multiply_into
from .softmax import check_labels

BLOCK_BYTES = 1 << 27  # of logits
_NAME = "linear_cross_entropy"
_ADD, _MULTIPLY = Formula("add", 2), Formula("multiply", 2)
_WHERE, _NOT_EQUAL = Formula("where", 3), Formula("not_equal", 2)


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
    """The first block sets the parameters' gradients, and the rest add to them."""
    rows, classes, zero = x.shape[0], weight.shape[0], scalar(0, x.dtype)
    losses, shapes = empty((rows,), x.dtype), (x.shape, weight.shape, (classes,))
    gradients = [empty(s, x.dtype) if w else None for s, w in zip(shapes, wanted, strict=True)]
    (by_x, by_weight, by_bias), labels = gradients, contiguous(cast(labels, np.int64))
    check_labels(labels, classes, ignored, name)  # first, since a block numbers only its own rows
    block = max(BLOCK_BYTES // (classes * x.dtype.itemsize), 1)
    for start in range(0, rows, block):
        span = 0, start, min(start + block, rows)
        own_x, own_labels = narrow(x, *span), narrow(labels, *span)
        own_scales = scales and reshape(narrow(scales, *span), (-1, 1))
        if ignored is not None:  # such a row may hold NaN
            kept = _NOT_EQUAL(reshape(own_labels, (-1, 1)), scalar(ignored, labels.dtype))
            own_x = _WHERE(kept, own_x, zero)
            own_scales = own_scales and _WHERE(kept, own_scales, zero)
        logits = linear(own_x, weight, bias, precision)
        logits.donated = True
        found, slopes = cross_entropy(logits, own_labels, ignored, smoothing)
        copy(found, narrow(losses, *span))
        if own_scales is not None:
            _MULTIPLY(slopes, own_scales, out=slopes)
        if by_x is not None:
            multiply_into(narrow(by_x, *span), slopes, weight, precision)
        if by_weight is not None:
            so_far = by_weight if start else None
            multiply_into(by_weight, matrix_transpose(slopes), own_x, precision, so_far)
        if by_bias is not None:
            _ADD(total(slopes, (0,), False), by_bias if start else zero, out=by_bias)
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
