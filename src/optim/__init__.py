"""Optimisers, learning-rate schedules and gradient clipping."""

from .clipping import clip_by_global_norm
from .optimizer import Optimizer
from .rules import SGD, Adam, AdamW, RMSprop
from .schedules import cosine_decay, step_decay, warmup

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "cosine_decay",
    "step_decay",
    "warmup",
]
