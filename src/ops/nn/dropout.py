"""Dropout."""

from __future__ import annotations

import math
from typing import Any

from ...core.batching import Attrs, Batch, one_by_one
from ...core.device import CPU
from ...core.dispatch import IDENTITY, Op, read
from ...core.op import with_activations
from ...core.promotion import as_float
from ...core.tensor import Tensor, wrap
from ...core.transform import described
from ...core.typing import TensorLike
from ...kernels.launchers import random as _random
from ...kernels.launchers.elementwise import full
from ..arguments import probability
from ..basic import filled_like
from ..draws import next_draw
from ..math.logic import where

__all__ = ["dropout"]


def _dropout_in_ops(x: Tensor, draw: Tensor, p: float) -> Tensor:
    ones = full(x.shape, 1, x.dtype)
    scales = wrap(_random.dropout(ones, read(draw, "dropout"), p))
    return where(scales == 0, 0, x * scales)


def _dropout_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    x, draw = inputs
    if not math.prod((batch.size, *x.shape)):
        return batch.whole(x)
    if batch.owns(draw) and draw.device is not CPU:
        return one_by_one(batch, op, inputs, attrs)
    if batch.owns(draw):
        return op(batch.whole(x), draw.value, **attrs)
    scales = op(filled_like(described(x.shape, x.dtype, x.device), 1), draw, **attrs)
    return where(scales == 0, 0, x.value * scales)


# The mask is not kept: the backward pass makes it again from the draw.
DROPOUT: Op = Op(
    "dropout",
    _random.dropout,
    "x draw",
    "p",
    vjp=[lambda g, draw, p: DROPOUT(g, draw, p), None],
    jvp="linear",
    decomposition=_dropout_in_ops,
    dtypes=with_activations("x", dtype=[0]),
    batch=_dropout_in_batch,
)


def dropout(x: TensorLike, p: float = 0.5, *, training: bool = True) -> Tensor:
    """In `training`, zero each element with probability `p`, and scale the rest to make up."""
    x, p = as_float("dropout", x), probability("dropout: p", p)
    return DROPOUT(x, next_draw(), p) if training and p else IDENTITY(x)
