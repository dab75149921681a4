"""A case's arrays: how their values are drawn, and how they lie in memory.

Both libraries get the very same values. So an op's kinks and ties are avoided by choosing the right
kind of operand, and never by a wider tolerance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Operand:
    """`values(rng)` gives an array. Floats take the dtype under test."""

    values: Callable[[np.random.Generator], np.ndarray]
    differentiable: bool = True
    may_repeat: bool = True  # whether a layout may broadcast one slice over an axis

    def make(self, rng, dtype, layout_seed):
        values = np.asarray(self.values(rng))
        values = values.astype(dtype) if values.dtype.kind == "f" else values
        return laid_out(values, np.random.default_rng(layout_seed), self.may_repeat)


def real(shape, low=-2.0, high=2.0):
    return Operand(lambda rng: rng.uniform(low, high, shape))


def positive(shape):
    return real(shape, 0.5, 2.0)


def nonzero(shape, low=0.5, high=2.0):
    return Operand(lambda rng: rng.uniform(low, high, shape) * rng.choice([-1, 1], shape))


def distinct(shape):
    """No two are equal, nor are their absolute values, and none is zero."""
    size = math.prod(shape)

    def values(rng):
        return (rng.permutation(size).reshape(shape) - size // 2 + 0.25) * (4 / max(size, 1))

    return Operand(values, may_repeat=False)


def grid(shape, step=0.25, offset=0.0):
    """`offset` plus a few steps either way. Sums of their products are exact in float32.

    So both libraries agree on which side of a kink a computed value lies.
    """
    return Operand(lambda rng: rng.integers(-4, 5, shape) * step + offset)


def spread(shape):
    """Neighbours along every axis differ by about 2, so that no variance is near zero."""

    def values(rng):
        signs = 1 - 2 * (sum(np.indices(shape, sparse=True)) % 2)
        return signs + rng.uniform(-0.5, 0.5, shape) + rng.uniform(-0.5, 0.5)

    return Operand(values, may_repeat=False)


def integers(shape, low, high, dtype="int64"):
    """From `low` to just short of `high`."""
    return Operand(lambda rng: rng.integers(low, high, shape, dtype), differentiable=False)


def booleans(shape, chance=0.5):
    return Operand(lambda rng: rng.random(shape) < chance, differentiable=False)


def constant(operand):
    """The same, with no derivative taken by it."""
    return replace(operand, differentiable=False)


def laid_out(values, rng, may_repeat):
    """Dense, or permuted, reversed, stepped, padded or broadcast, with NaN in any gaps."""
    if values.ndim == 0 or values.size == 0 or rng.random() < 0.4:
        return values
    shape, rank = values.shape, values.ndim
    # Last to first in memory: as given, with the last two swapped, channels last, or any.
    orders = range(rank), [*range(rank - 2), -1, -2], [0, *range(2, rank), 1], rng.permutation(rank)
    order = np.array(orders[rng.integers(len(orders))] if rank > 1 else [0]) % rank
    steps, margins = np.ones(rank, int), np.zeros(rank, int)
    if rng.random() < 0.4:
        steps[rng.choice([order[-1], rng.integers(rank)])] = rng.choice([-1, -1, 2, 2, 3, -2])
    if rng.random() < 0.25:
        margins[order[-1]] = rng.integers(1, 4)
    room = np.abs(steps) * shape + margins
    memory = np.full(room[order], np.nan if values.dtype.kind == "f" else 99, values.dtype)
    view = memory.transpose(np.argsort(order))
    view = view[tuple(map(slice, margins, room))][tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    if may_repeat and rng.random() < 0.1:
        axis = rng.integers(rank)
        if values.dtype == np.float64 and shape[axis] > 1000:
            # A long sum of equal terms rounds the same way each time, so the reference would drift
            # by more than the error bound allows for. With 18 bits, such sums are exact.
            fractions, exponents = np.frexp(view)
            view[...] = np.ldexp(np.round(fractions * 2**18), exponents - 18)
        return np.broadcast_to(view[(slice(None),) * axis + (slice(1),)], shape)
    return view
