"""Importing this gives the CPU's kernels their variants."""

from . import (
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
