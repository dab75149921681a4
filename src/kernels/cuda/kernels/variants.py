"""Importing this registers the variants of the CPU's kernels, and the GPU's own launchers."""

from . import (  # noqa: F401
    attention,
    batch_norm,
    checks,
    convolution,
    indexing,
    linear_loss,
    mapping,
    norms,
    optimizers,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    softmax,
    sorting,
    variance,
)
