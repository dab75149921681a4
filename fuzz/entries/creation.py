"""Ops that make a tensor from nothing, at random or not."""

import math

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import constant, real


def _arange(draw):
    start, step = draw.integer(-9, 9) / 4, draw.pick(1.0, 0.25, -0.5)
    return start, start + step * draw.sizes(1)[0], step


# Each draws the arguments, which NumPy's function of the same name takes too.
ARGUMENTS = {
    "zeros": lambda draw: (draw.shape(),),
    "ones": lambda draw: (draw.shape(),),
    "full": lambda draw: (draw.shape(), draw.integer(-9, 9) / 4),
    "eye": lambda draw: (*draw.sizes(2), draw.integer(-3, 3)),
    "arange": _arange,
    "linspace": lambda draw: (draw.integer(-9, 0) / 4, 2.1, *draw.sizes(1)),
}


@entry(" ".join(ARGUMENTS))
def from_nothing(draw, name):
    arguments = ARGUMENTS[name](draw)
    return Case(
        lambda: getattr(hg, name)(*arguments, dtype=draw.dtype),
        lambda: torch.from_numpy(getattr(np, name)(*arguments, dtype="float64")),
        [],
    )


@entry("zeros_like ones_like full_like")
def like(draw, name):
    options = {"fill_value": -1.5} if name == "full_like" else {}
    return Case(getattr(hg, name), getattr(torch, name), [constant(real(draw.shape()))], options)


@entry("random.uniform random.normal random.randint random.bernoulli")
def random_values(draw, name):
    """PyTorch has another generator. But a draw must be the start of a longer one."""
    shape, seed, extra = draw.shape(), draw.integer(0, 2**40), draw.size(1000)
    options = {
        "random.uniform": {"low": -1.0, "high": 2.0, "dtype": draw.dtype},
        "random.normal": {"mean": 1.0, "std": 0.5, "dtype": draw.dtype},
        "random.randint": {"low": -3, "high": draw.size(2**40)},
        "random.bernoulli": {"p": 0.3},
    }[name]

    def ours(shape=shape):
        hg.random.seed(seed)
        return getattr(hg.random, name.removeprefix("random."))(shape, **options)

    def start_of_a_longer_draw():
        values = ours(math.prod(shape) + extra).numpy()[:-extra]
        return torch.tensor(values.reshape(shape))

    return Case(ours, start_of_a_longer_draw, [])


@entry("random.permutation")
def permutation(draw, name):
    count, seed = draw.size(draw.budget), draw.integer(0, 2**40)

    def ours():
        hg.random.seed(seed)
        return hg.random.permutation(count)

    def order_of_the_same_draw():
        hg.random.seed(seed)
        keys = hg.random.randint(count, low=-(2**63), high=2**63)
        return torch.tensor(keys.numpy()).argsort(stable=True)

    return Case(ours, order_of_the_same_draw, [])


def dropout_factors(seed, shape, p):
    """An element stays if the same draw's uniform number for it is at least `p`."""
    hg.random.seed(seed)
    return torch.tensor(np.asarray((hg.random.uniform(shape).numpy() >= p) / (1 - p)))


@entry("dropout", weight=2)
def dropout(draw, name):
    shape, seed, p = draw.shape(), draw.integer(0, 2**40), draw.pick(0.125, 0.5, 0.75)

    def ours(x):
        hg.random.seed(seed)
        return hg.dropout(x, p)

    return Case(ours, lambda x: x * dropout_factors(seed, shape, p), [real(shape)])
