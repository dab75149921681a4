"""Dropout."""

from __future__ import annotations

from typing import Any

from ..core.dispatch import Op
from ..core.promotion import as_float
from ..core.tensor import Tensor
from ..kernels.launchers import random as _random
from .arguments import real
from .basic import IDENTITY
from .draws import next_draw

# The mask is not kept: the backward pass makes it again from the draw.
DROPOUT: Op = Op(
    "dropout",
    _random.dropout,
    2,
    vjp=[lambda g, _out, _x, draw, p: DROPOUT(g, draw, p), None],
    jvp="linear",
)


def probability(what: str, p: Any) -> float:
    if not 0 <= real(what, p) <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {p}")
    return float(p)


def dropout(x: Any, p: float = 0.5, *, training: bool = True) -> Tensor:
    """In `training`, zero each element with probability `p`, and scale the rest to make up."""
    x, p = as_float("dropout", x), probability("dropout: p", p)
    return DROPOUT(x, next_draw(), p) if training and p else IDENTITY(x)
