"""Indexed updates, slices at a tensor's position, and rotary positions."""

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, distinct, integers, real


def reference_update(way, x, places, values):
    """`places` count through the flattened tensor."""
    x, places, values = x.flatten(), places.flatten(), values.flatten()
    if way == "set":
        numbers = torch.arange(len(places))
        owners = torch.full(x.shape, -1).scatter_reduce(0, places, numbers, "amax")
        return torch.where(owners < 0, x, values[owners])
    reduction = {"add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}[way]
    return x.scatter_reduce(0, places, values, reduction)


@entry("at", weight=8)
def at(draw, name):
    shape, way = (
        draw.shape(1, may_be_empty=False),
        draw.pick("set", "set", "add", "multiply", "min", "max"),
    )
    axis = draw.integer(0, len(shape) - 1)
    count, whole = draw.size(2 * shape[axis]), (slice(None),) * axis
    kinds = [
        lambda picks: (*whole, picks),
        lambda picks: (*whole, picks, *[0] * (len(shape) - axis - 1)),
        lambda picks: (*whole, slice(None, None, 2)),
    ]
    key, numbers = draw.pick(kinds[0], *kinds), np.arange(np.prod(shape)).reshape(shape)
    picked = numbers[key(np.zeros(count, int))].shape
    # A long product of values near one stays near one, and no value ties with another.
    values = real(picked, 0.95, 1.05) if way == "multiply" else distinct(picked)
    x = Operand(lambda rng: rng.integers(-2, 2, shape) * 1.0 + 1 / np.pi)

    def theirs(x, picks, values):
        places = torch.from_numpy(numbers[key(picks.numpy())].copy())
        return reference_update(way, x, places, values).reshape(shape)

    picks = integers((count,), -shape[axis], shape[axis])
    return Case(
        lambda x, picks, values: getattr(x.at[key(picks)], way)(values),
        theirs,
        [x, picks, values],
        unit=4,
    )


@entry("crowded_add")
def crowded_add(draw, name):
    """Many values go into a few elements, as in a histogram."""
    shape, count = (draw.size(5000), draw.pick(1, 1, 3)), draw.size(60_000, 4096)
    picks = integers((count,), 0, draw.size(min(shape[0], 100)))
    return Case(
        lambda x, picks, values: x.at[picks].add(values),
        lambda x, picks, values: x.index_add(0, picks, values),
        [real(shape), picks, real((count, shape[1]))],
    )


@entry("cache_update", weight=2)
def cache_update(draw, name):
    """A trace writes into the Variable, though its old value may still be read."""
    shape, reads_old = draw.shape(2, may_be_empty=False), draw.chance()

    def ours():
        cache = hg.Variable(hg.zeros(shape, draw.dtype))

        def step(place, row):
            old = +cache
            cache.assign(cache.at[:, place].set(row))
            return cache + old if reads_old else cache * 2

        return step

    def theirs():
        cache = torch.zeros(shape, dtype=torch.float64)

        def step(place, row):
            old = cache.clone()
            cache[:, place] = row
            return cache + old if reads_old else cache * 2

        return step

    return Case(
        ours, theirs, [integers((), 0, shape[1]), real(shape[:1] + shape[2:])], stateful=True
    )


@entry("dynamic_slice")
def dynamic_slice(draw, name):
    shape = draw.shape(1, may_be_empty=False)
    axis = draw.axis(shape)
    size = draw.size(shape[axis])
    return Case(
        lambda x, start: hg.dynamic_slice(x, start, size, axis),
        lambda x, start: x.narrow(axis, int(start), size),
        [real(shape), integers((), 0, shape[axis] - size + 1)],
    )


@entry("rope", weight=4)
def rope(draw, name):
    *leading, pairs = draw.sizes(draw.integer(1, 5), draw.budget // 2)

    def reference(x, positions, interleaved):
        angles = positions[..., None] * 1e4 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        axis = -1 if interleaved else -2
        a, b = x.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
        turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
        return torch.stack(turned, axis).flatten(-2)

    operands = [real((*leading, 2 * pairs)), integers(draw.broadcastable(tuple(leading)), 0, 8)]
    return Case(hg.rope, reference, operands, {"interleaved": draw.chance()})


@entry("rotation_in_ops", weight=2)
def rotation(draw, name):
    """A trace runs it, and its gradient, as the rope kernel."""
    *leading, pairs = draw.sizes(draw.integer(1, 5), draw.budget // 2)

    is_sliced, halves_of_tables = draw.chance(), draw.pick(1, 2)

    def rotate(concat, x, cos, sin, halves):
        a, b = (x[..., :pairs], x[..., pairs:]) if is_sliced else halves(x, 2, -1)
        if halves_of_tables == 2:
            return x * cos + concat([-b, a], -1) * sin
        return concat([a * cos - b * sin, b * cos + a * sin], -1)

    width = halves_of_tables * pairs
    tables = [real((*draw.broadcastable(tuple(leading)), width)) for _ in range(2)]
    return Case(
        lambda *operands: rotate(hg.concat, *operands, hg.split),
        lambda *operands: rotate(torch.cat, *operands, torch.tensor_split),
        [real((*leading, 2 * pairs)), *tables],
    )
