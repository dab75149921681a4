"""Importing this gives the CPU's kernels their variants."""

from . import indexing, mapping, norms, optimizers, products, random, reductions, softmax

__all__ = [
    "indexing",
    "mapping",
    "norms",
    "optimizers",
    "products",
    "random",
    "reductions",
    "softmax",
]
