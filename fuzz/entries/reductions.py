"""Reductions, running sums and softmax."""

import math
from dataclasses import replace
from functools import partial

import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import booleans, distinct, grid, integers, nonzero, real, spread


def reduction(draw, theirs, may_be_empty=False):
    """A shape, how many of its elements go into each result, the options, and the reference."""
    shape = draw.shape(1, may_be_empty=may_be_empty)
    axes = draw.pick(None, draw.axes(shape), draw.axes(shape))
    if draw.chance(0.05):  # down a tall and narrow matrix
        shape, axes = (draw.integer(1000, 5000), draw.integer(2, 20)), (0,)
    dims = axes or tuple(range(len(shape)))

    def reference(x, axis, keepdims, **more):
        return theirs(x, dim=dims, keepdim=keepdims, **more)

    options = {"axis": axes, "keepdims": draw.chance()}
    return shape, math.prod(shape[dim] for dim in dims), options, reference


def any_integers(draw, shape):
    dtype = draw.pick("uint8", "int32", "int64")
    return integers(shape, 0 if dtype == "uint8" else -200, 200, dtype)


@entry("sum", weight=8)
def total(draw, name):
    shape, _, options, theirs = reduction(draw, torch.sum, may_be_empty=True)
    x = draw.pick(*[real(shape)] * 4, any_integers(draw, shape), booleans(shape))
    return Case(hg.sum, theirs, [x], options)


@entry("mean", weight=2)
def mean(draw, name):
    shape, count, options, theirs = reduction(draw, torch.mean)
    return Case(hg.mean, theirs, [real(shape)], options, unit=1 / count)


@entry("max min", weight=3)
def extreme(draw, name):
    """Both libraries share the gradient evenly among exact ties."""
    shape, _, options, theirs = reduction(draw, getattr(torch, f"a{name}"))
    x = draw.pick(distinct(shape), distinct(shape), grid(shape), any_integers(draw, shape))
    return Case(getattr(hg, name), theirs, [x], options)


@entry("prod", weight=2)
def product(draw, name):
    def over_dims(x, dim, keepdim):
        for each in sorted(dim, reverse=True):
            x = x.prod(each, keepdim)
        return x

    shape, count, options, theirs = reduction(draw, over_dims)
    reach = 1 + 0.5 / math.sqrt(count)  # keeps the product near 1
    factors = replace(nonzero(shape, 1 / reach, reach), may_repeat=False)
    x = draw.pick(factors, factors, factors, any_integers(draw, shape))
    # A second derivative sums over all the other factors.
    return Case(hg.prod, theirs, [x], options, unit=math.sqrt(count))


@entry("var std", weight=3)
def variance(draw, name):
    shape, count, options, theirs = reduction(draw, getattr(torch, name))
    if count == 1:  # the deviation has a kink at zero
        return variance(draw, name)
    options["correction"] = draw.pick(0, 1)
    return Case(getattr(hg, name), theirs, [spread(shape)], options, unit=1 / math.sqrt(count))


@entry("norm", weight=4)
def norm(draw, name):
    def reference(x, dim, keepdim, ord):
        """PyTorch's own adds other powers one by one, and drifts on equal elements."""
        if ord in (3, 1.5, 0.5):
            return (x.abs() ** ord).sum(dim, keepdim) ** (1 / ord)
        return torch.linalg.vector_norm(x, ord, dim, keepdim)

    shape, count, options, theirs = reduction(draw, reference)
    options["ord"] = order = draw.pick(2, 2, 2, 1, 3, 1.5, 0.5, math.inf, -math.inf)
    # A slope is (norm / |x|) ** (1 - order). Below order 1 that grows with the count.
    unit = count ** (1 / order - 1) if 0 < order < 1 else 1
    operand = (distinct if math.isinf(order) else nonzero)(shape)
    return Case(hg.norm, theirs, [operand], options, unit=unit)


@entry("logsumexp", weight=3)
def logsumexp(draw, name):
    shape, _, options, theirs = reduction(draw, torch.logsumexp)
    return Case(hg.logsumexp, theirs, [real(shape, -4, 4)], options)


@entry("all any")
def truth(draw, name):
    def reference(x, dim, keepdim):
        return getattr(torch, name)(x, dim, keepdim)

    shape, count, options, theirs = reduction(draw, reference, may_be_empty=True)
    rare = 0.7 / max(count, 1)  # so that both answers are common
    x = booleans(shape, rare if name == "any" else 1 - rare)
    return Case(getattr(hg, name), theirs, [x], options)


@entry("argmax argmin", weight=3)
def position(draw, name):
    shape = draw.shape(1, may_be_empty=False)
    return Case(
        getattr(hg, name),
        lambda x, axis, keepdims: getattr(torch, name)(x, axis, keepdims),
        [draw.pick(distinct(shape), grid(shape), any_integers(draw, shape))],
        {"axis": draw.pick(None, *[draw.axis(shape)] * 3), "keepdims": draw.chance()},
    )


@entry("median")
def median(draw, name):
    def reference(x, dim, keepdim):
        rows = x.movedim(dim, tuple(range(-len(dim), 0))).flatten(-len(dim)).sort().values
        middle = (rows[..., (count - 1) // 2] + rows[..., count // 2]) / 2
        return middle.reshape(x.sum(dim, keepdim).shape)

    shape, count, options, theirs = reduction(draw, reference)
    return Case(hg.median, theirs, [distinct(shape)], options)


@entry("nan_to_num")
def nan_to_num(draw, name):
    def spoiled(library, x, is_nan, is_high, is_low):
        x = library.where(is_high, math.inf, library.where(is_low, -math.inf, x))
        return library.nan_to_num(library.where(is_nan, math.nan, x), nan=1, posinf=2, neginf=-3)

    shape = draw.shape(1)
    operands = [real(shape), *(booleans(shape) for _ in range(3))]
    return Case(partial(spoiled, hg), partial(spoiled, torch), operands)


@entry("cumsum")
@entry("cumulative_sum", weight=3)
def cumulative_sum(draw, name):
    def reference(x, axis, include_initial=False):
        sums = x.cumsum(axis)
        if x.dtype == torch.float64:  # on equal terms, its roundings would all go one way
            leading = x.detach().float().double()
            sums = leading.cumsum(axis) + (x - leading).cumsum(axis)
        sums = sums.movedim(axis, -1)
        return torch.nn.functional.pad(sums, (int(include_initial), 0)).movedim(-1, axis)

    shape = draw.pick(draw.shape(1), draw.shape(1), (draw.size(500), draw.integer(2, 6)))
    x = draw.pick(real(shape), real(shape), any_integers(draw, shape))
    options = {"axis": draw.axis(shape)}
    if name == "cumulative_sum":
        options["include_initial"] = draw.chance()
    return Case(getattr(hg, name), reference, [x], options)


def rows_of_logits(draw):
    """Any shape, many short rows, or a few that are long enough to share among threads."""
    if draw.chance(0.06):
        return draw.integer(1, 3), draw.size(140_000, least=65_000)
    if draw.chance(0.3):
        return draw.size(draw.budget // 16), draw.integer(1, 34)
    return draw.shape(1, 3, may_be_empty=False)


@entry("softmax log_softmax", weight=4)
def softmax(draw, name):
    shape = rows_of_logits(draw)
    axis = draw.pick(-1, draw.axis(shape))
    return Case(
        getattr(hg, name),
        # The backward pass of PyTorch's log_softmax adds up a long row with a growing error.
        lambda x, axis: x.softmax(axis) if name == "softmax" else x - x.logsumexp(axis, True),
        [real(shape, -4, 4)],
        {"axis": axis},
        unit=min(8 / shape[axis], 1) if name == "softmax" else 1,  # about the largest probability
    )
