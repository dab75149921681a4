"""Ops that move elements about."""

import math

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import real


def _some_size_one(draw, shape):
    return tuple(draw.pick(size, size, 1) for size in shape)


def _padding(draw, shape):
    widths = [(draw.integer(0, 3), draw.integer(0, 3)) for _ in shape]
    return {"pad_width": widths, "mode": draw.pick("constant", "edge", "reflect")}


def _cuts(draw, shape):
    axis = draw.axis(shape)
    cuts = sorted(draw.integer(0, shape[axis]) for _ in range(draw.integer(1, 3)))
    return {"indices_or_sections": cuts, "axis": axis}


def _repeats(draw, shape):
    axis = draw.axis(shape)
    counts = draw.rng.integers(0, 3, shape[axis]).tolist()
    return {"repeats": draw.pick(1, 2, 3, counts if shape[axis] < 100 else 2), "axis": axis}


# Each draws the keywords for a shape. NumPy's function of the same name takes them in that order.
OPTIONS = {
    "reshape": lambda draw, shape: {"shape": draw.pick((-1,), shape[::-1], (shape[0], 1, -1))},
    "permute_dims": lambda draw, shape: {"axes": draw.maybe(draw.permutation(len(shape)))},
    "swapaxes": lambda draw, shape: {"axis1": draw.axis(shape), "axis2": draw.axis(shape)},
    "moveaxis": lambda draw, shape: {"source": draw.axis(shape), "destination": draw.axis(shape)},
    "expand_dims": lambda draw, shape: {"axis": draw.axis((*shape, 1))},
    "squeeze": lambda draw, shape: {},
    "flip": lambda draw, shape: {"axis": draw.maybe(draw.axes(shape))},
    "roll": lambda draw, shape: {
        "shift": draw.integer(-9, 9),
        "axis": draw.maybe(draw.axis(shape)),
    },
    "tile": lambda draw, shape: {"repetitions": draw.sizes(draw.integer(1, 4), 4)},
    "broadcast_to": lambda draw, shape: {"shape": (2, *(3 if n == 1 else n for n in shape))},
    "repeat": _repeats,
    "pad": _padding,
    "split": _cuts,
}


def moved_as_numpy_does(function):
    """A reference for an op that NumPy defines: it moves the elements' numbers, to pick them by.

    Numbers start at 1, so that a zero stays a zero.
    """

    def reference(x, **options):
        numbers = function(np.arange(1, x.numel() + 1).reshape(x.shape), *options.values())
        elements = torch.cat([x.new_zeros(1), x.flatten()])
        parts = numbers if isinstance(numbers, list | tuple) else [numbers]
        return [elements[torch.from_numpy(np.array(part))] for part in parts]

    return reference


@entry(" ".join(OPTIONS))
def rearranging(draw, name):
    draw.budget = min(draw.budget, 30_000)  # some of these give several times what they take
    shape = _some_size_one(draw, draw.shape(1, 3, may_be_empty=False))
    theirs = moved_as_numpy_does(getattr(np, name))
    return Case(getattr(hg, name), theirs, [real(shape)], OPTIONS[name](draw, shape))


@entry("tril triu")
def triangle(draw, name):
    options, theirs = {"k": draw.integer(-5, 5)}, getattr(torch, name)
    return Case(getattr(hg, name), lambda x, k: theirs(x, k), [real(draw.shape(2))], options)


@entry("unstack")
def unstack(draw, name):
    shape = list(draw.shape(1))
    shape[axis := draw.axis(shape)] = draw.integer(1, 4)
    return Case(hg.unstack, lambda x, axis: x.unbind(axis), [real(shape)], {"axis": axis})


@entry("concat stack", weight=2)
def joining(draw, name):
    shape = list(draw.shape(1))
    axis, operands = draw.axis(shape), []
    for _ in range(draw.integer(1, 4)):
        operands.append(real(tuple(shape)))
        if name == "concat":
            shape[axis] = draw.integer(0, math.ceil(1.2 * shape[axis]))
    return Case(
        lambda *parts: getattr(hg, name)(parts, axis),
        lambda *parts: getattr(torch, name)(parts, axis),
        operands,
    )


@entry("identity_n")
def identity_n(draw, name):
    return Case(lambda *x: hg.identity_n(x), lambda *x: x, [real(draw.shape()), real(draw.shape())])


@entry("subscript", weight=4)
def subscript(draw, name):
    """`x[key]`, with slices, integers, new axes and arrays of indices."""
    shape, count = draw.shape(1, may_be_empty=False), draw.size(20)

    def part(size):
        start, stop = (draw.maybe(draw.integer(-size, size)) for _ in range(2))
        sliced = slice(start, stop, draw.pick(1, 1, 2, 3, -1, -2))
        picked = draw.rng.integers(-size, size, count).tolist()
        return draw.pick(slice(None), sliced, sliced, draw.integer(-size, size - 1), picked)

    key = [part(size) for size in shape]
    if draw.chance(0.2):
        key.insert(draw.integer(0, len(key)), None)
    theirs = moved_as_numpy_does(lambda numbers, key: numbers[key])
    return Case(lambda x, key: x[key], theirs, [real(shape)], {"key": tuple(key)})
