"""Importing this registers the variants of the CPU's kernels, and the GPU's own launchers."""

from ..cudnn import attention, convolution  # noqa: F401
from . import (  # noqa: F401
    checks,
    ctc,
    fused_norms,
    indexing,
    linear_loss,
    mapping,
    nll,
    norms,
    optimizers,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    rotary,
    softmax,
    sorting,
    variance,
)
from .channels import gates, gradients, moments, normalizing  # noqa: F401
