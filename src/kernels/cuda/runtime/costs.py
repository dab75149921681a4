"""A model of how long a command takes, with rates that were measured on an H100.

It holds for kernels that fill the GPU, with coalesced accesses of 16 bytes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...arrays.array import Array

LAUNCH_SECONDS = 1.5e-6
BYTES_PER_SECOND = 2.5e12
TERAFLOPS = {
    "product, bfloat16": 600,
    "product, bfloat16 to float32": 500,
    "product, bfloat16, unaligned": 97,  # a size or a leading dimension is no multiple of eight
    "product, tf32": 300,
    "product, float32": 45,
    "product, float64": 45,
    "convolution, bfloat16": 400,
    "convolution, tf32": 170,
    "convolution, float32": 25,
    "attention": 270,
    "attention's gradient": 185,
    "numba": 25,
}


class Work(NamedTuple):
    """What one command does. `unit` is the key of TERAFLOPS that its arithmetic runs at."""

    name: str
    nbytes: int
    flops: int = 0
    unit: str = "numba"

    @property
    def seconds(self) -> float:
        arithmetic = self.flops / (1e12 * TERAFLOPS[self.unit])
        return LAUNCH_SECONDS + max(self.nbytes / BYTES_PER_SECOND, arithmetic)


def bytes_of(*arrays: Array | None) -> int:
    """Each element counts once, however often it is broadcast."""
    return sum(
        x.dtype.itemsize * math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step)
        for x in filter(None, arrays)
    )
