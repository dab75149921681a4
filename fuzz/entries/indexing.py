"""Gathers, scatters, embeddings and sorting."""

import math

import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import distinct, grid, integers, real


def picking(draw):
    """A shape, an axis of it, and how many picks along that axis fit the budget."""
    shape = draw.shape(1, 3, may_be_empty=False)
    axis = draw.axis(shape) % len(shape)
    most = draw.budget * shape[axis] // math.prod(shape)
    return shape, axis, draw.size(most, least=draw.pick(1, most // 4 + 1))


def resized(shape, axis, size):
    return *shape[:axis], size, *shape[axis + 1 :]


@entry("take", weight=4)
def take(draw, name):
    shape, axis, count = picking(draw)
    x = draw.pick(*[real(shape)] * 3, integers(shape, 0, 99, draw.pick("uint8", "int32")))
    indices = integers(draw.sizes(draw.integer(0, 2), count), -shape[axis], shape[axis])
    return Case(
        hg.take, lambda x, at, axis: x[(slice(None),) * axis + (at,)], [x, indices], {"axis": axis}
    )


@entry("take_along_axis", weight=3)
def take_along_axis(draw, name):
    shape, axis, count = picking(draw)
    return Case(
        hg.take_along_axis,
        lambda x, indices, axis: x.gather(axis, indices % x.shape[axis]),
        [real(shape), integers(resized(shape, axis, count), -shape[axis], shape[axis])],
        {"axis": axis},
    )


@entry("scatter_add", weight=4)
def scatter_add(draw, name):
    def reference(x, indices, updates, axis):
        add = x.scatter_add if indices.ndim == x.ndim else x.index_add
        return add(axis, indices % x.shape[axis], updates)

    shape, axis, count = picking(draw)
    if draw.chance(0.1):  # enough wide rows to share the table's among threads
        shape, axis, count = (draw.integer(2, 50), draw.integer(64, 99)), 0, draw.integer(400, 1200)
    updates = resized(shape, axis, count)
    indices = integers(draw.pick(updates, (count,)), -shape[axis], shape[axis])
    return Case(hg.scatter_add, reference, [real(shape), indices, real(updates)], {"axis": axis})


@entry("embedding", weight=4)
def embedding(draw, name):
    count, width = draw.sizes(2)
    rows = draw.size(draw.budget // width)
    ids = integers(draw.sizes(draw.integer(0, 2), count), 0, rows, draw.pick("int32", "int64"))
    return Case(
        hg.embedding,
        lambda ids, weight, padding_idx, sparse: functional.embedding(ids, weight, padding_idx),
        [ids, real((rows, width))],
        {"padding_idx": draw.maybe(draw.integer(-rows, rows - 1)), "sparse": draw.chance(0.3)},
    )


@entry("message_passing", weight=2)
def message_passing(draw, name):
    """Rows that are gathered, scaled and added up, which a trace makes one sparse product."""
    edges, heads, width = draw.size(draw.budget // 64), draw.integer(1, 3), draw.pick(4, 7, 16, 21)
    nodes = draw.integer(edges // 20 + 1, edges + 1)
    ends = [integers((edges,), 0, nodes) for _ in range(2)]
    return Case(
        lambda x, scales, sources, targets: x.at[targets].add(x[sources] * scales),
        lambda x, scales, sources, targets: x.index_add(0, targets, x[sources] * scales),
        [real((nodes, heads, width)), real((edges, heads, 1)), *ends],
    )


@entry("grouped_matmul", weight=2)
def grouped_matmul(draw, name):
    def reference(x, weights):
        *groups, rest = x.tensor_split(ends)
        return torch.cat([*map(torch.matmul, groups, weights), rest @ weights[0] * 0])

    rows, depth, columns = draw.sizes(3)
    ends = sorted(draw.rng.integers(0, rows + 1, draw.integer(1, 5)).tolist())
    operands = [real((rows, depth)), real((len(ends), depth, columns))]
    return Case(lambda x, weights: hg.grouped_matmul(x, weights, ends), reference, operands)


@entry("one_hot")
def one_hot(draw, name):
    count, classes = draw.sizes(2)
    return Case(
        lambda indices: hg.one_hot(indices, classes, draw.dtype),
        lambda indices: functional.one_hot(indices, classes).double(),
        [integers(draw.sizes(2, count), 0, classes)],
    )


@entry("sort argsort")
def sort(draw, name):
    def reference(x, axis, descending):
        return x.sort(dim=axis, descending=descending, stable=True)[name == "argsort"]

    draw.budget = min(draw.budget, 15_000)  # NumPy does the sorting
    shape = draw.shape(1)
    options = {"axis": draw.axis(shape), "descending": draw.chance()}
    return Case(getattr(hg, name), reference, [draw.pick(distinct, grid)(shape)], options)


@entry("top_k")
def top_k(draw, name):
    draw.budget = min(draw.budget, 15_000)
    shape = draw.shape(1, may_be_empty=False)
    axis = draw.axis(shape)
    longest = shape.index(max(shape))
    if shape[longest] > 320 and draw.chance():  # only so long a row takes a heap
        axis, k = longest, shape[longest] // 32
    else:
        k = draw.size(draw.pick(shape[axis], min(shape[axis], 8)))
    return Case(
        hg.top_k,
        lambda x, k, axis, largest: tuple(x.topk(k, axis, largest)),
        [distinct(shape)],
        {
            "k": k,
            "axis": axis,
            "largest": draw.chance(),
        },
    )
