"""Attention."""

import math

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, booleans, constant, real
from .creation import dropout_factors


def any_mask(draw, shape):
    """None, a float to add, scattered booleans, or a run of keys that hides whole tiles."""
    *_, keys = shape

    def run_of_keys(rng):
        first, last = np.sort(rng.integers(0, keys, 2))
        return (first <= np.arange(keys)) & (np.arange(keys) <= last)

    shape = draw.broadcastable(shape)
    run = Operand(run_of_keys, differentiable=False)
    return draw.pick(None, None, real(shape), constant(real(shape)), booleans(shape, 0.7), run)


@entry("attention", weight=12)
def attention(draw, name):
    queries, keys = (draw.size(min(draw.budget // 4, 400)) for _ in range(2))
    if draw.chance(0.05):  # long enough to share a head's backward pass among threads
        queries, keys = draw.integer(70, 200), draw.integer(130, 300)
    widest = 1100 if queries * keys < 300 else 80
    features, values = draw.size(widest), draw.size(widest)
    room = draw.budget // max(queries * keys, (queries + keys) * max(features, values))
    leading = draw.sizes(draw.pick(2, 2, 3), min(max(room, 1), 12))
    causal, scale = draw.chance(0.4), draw.maybe(draw.pick(0.5, 2.0) / math.sqrt(features))
    seed, dropout = draw.integer(0, 2**40), draw.pick(0, 0, 0, 0.25)
    offset = draw.pick(0, draw.integer(-queries, keys)) if causal else 0

    def ours(q, k, v, mask):
        hg.random.seed(seed)
        return hg.attention(
            q, k, v, causal=causal, mask=mask, scale=scale, dropout=dropout, query_offset=offset
        )

    def theirs(q, k, v, mask):
        k, v = (x.repeat_interleave(leading[-1] // key_heads, -3) for x in (k, v))
        scores = q @ k.mT * (scale or features**-0.5)
        seen = torch.ones(scores.shape, dtype=torch.bool)
        seen = seen.tril(offset) if causal else seen
        if mask is not None:
            scores, seen = (
                (scores + mask, seen) if mask.is_floating_point() else (scores, seen & mask)
            )
        weights = scores.masked_fill(~seen, -1e30).softmax(-1) * seen
        if dropout:
            weights = weights * dropout_factors(seed, (*leading, keys, queries), dropout).mT
        return weights @ v

    key_heads = draw.pick(leading[-1], *(n for n in range(1, 7) if leading[-1] % n == 0))
    shared = *leading[:-1], key_heads
    shapes = (*leading, queries, features), (*shared, keys, features), (*shared, keys, values)
    mask = any_mask(draw, (*leading, queries, keys))
    # The gradient of a weight is a sum over the values' features.
    return Case(ours, theirs, [*(real(s, -1, 1) for s in shapes), mask], unit=math.sqrt(values))
