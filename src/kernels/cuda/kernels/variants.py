"""Importing this gives the CPU's kernels their variants."""

from . import (
    batch_norm,
    checks,
    indexing,
    mapping,
    norms,
    optimizers,
    products,
    random,
    reductions,
    softmax,
    spreads,
)

__all__ = [
    "batch_norm",
    "checks",
    "indexing",
    "mapping",
    "norms",
    "optimizers",
    "products",
    "random",
    "reductions",
    "softmax",
    "spreads",
]
