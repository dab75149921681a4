"""Optimisers, learning-rate schedules and gradient clipping."""

from .._public import publish
from ._averaging import EMA
from ._clipping import clip_by_global_norm
from ._lbfgs import LBFGS
from ._optimizer import Optimizer
from ._rules import SGD, Adam, AdamW, RMSprop
from ._schedules import cosine_decay, one_cycle, step_decay, warmup

__all__ = [
    "EMA",
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "cosine_decay",
    "one_cycle",
    "step_decay",
    "warmup",
]
publish(globals())
