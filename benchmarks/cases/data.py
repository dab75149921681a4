"""Random operands that are the same in every process, in each library's own arrays."""

import functools
import math
from typing import NamedTuple

import numpy as np

POOL_SIZE = 1_000_003  # a prime, so that rows of the usual widths do not repeat
LAYOUT_MARKS = {"plain": "", "transposed": "T", "strided": "s", "reversed": "r"}


@functools.cache
def _pool():
    return np.random.default_rng(0).standard_normal(POOL_SIZE)


def normal(shape, seed, dtype="float32"):
    """Standard normal values, cycled from a pool: drawing millions would outlast the timing."""
    values = np.empty(shape, dtype)
    flat, source = values.reshape(-1), _pool()[seed * 7919 % POOL_SIZE :]
    while flat.size:
        count = min(flat.size, source.size)
        flat[:count] = source[:count]
        flat, source = flat[count:], _pool()
    return values


def integers(shape, seed, below):
    return np.random.default_rng(seed).integers(below, size=shape)


class Operand(NamedTuple):
    """An array of `shape`, as a view of memory that is laid out in one of four ways."""

    shape: tuple
    layout: str = "plain"

    @property
    def size(self):
        return math.prod(self.shape)

    def stored(self, seed, dtype):
        shape = self.shape
        if self.layout == "transposed":
            shape = (*shape[:-2], shape[-1], shape[-2])
        elif self.layout == "strided":
            shape = (*shape[:-1], 2 * shape[-1])
        return normal(shape, seed, dtype)

    def view(self, stored):
        if self.layout == "transposed":
            return stored.mT
        if self.layout == "strided":
            return stored[..., ::2]
        return stored[::-1] if self.layout == "reversed" else stored

    def __str__(self):
        return f"({','.join(map(str, self.shape))}){LAYOUT_MARKS[self.layout]}"
