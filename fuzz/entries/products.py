"""Matrix products."""

import math

import numpy as np
import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, constant, grid, real


def product_sizes(draw):
    """Rows, depth and columns. Each gradient is a product of the same three in another order."""
    if draw.chance(0.04):  # a few rows by a large matrix
        return draw.pick(1, 2, draw.integer(3, 13)), *(draw.size(1100, 130) for _ in range(2))
    if draw.chance(0.03):  # the same, deep, but too small for the depth to be shared out
        return 1, draw.integer(513, 900), draw.integer(128, 144)
    if draw.chance(0.04):  # a long depth for a small output
        return draw.size(70, 4), draw.size(9000, 2000), draw.size(70, 4)
    if draw.chance(0.01):  # more work than is one task for each thread
        return tuple(draw.size(600, 330) for _ in range(3))
    if draw.chance(0.01):  # the same, with enough partial sums to join them on threads
        return draw.integer(128, 140), draw.integer(4100, 4300), draw.integer(128, 140)
    if draw.chance(0.01):  # tall, so that several tasks need the same columns
        return draw.integer(600, 900), draw.integer(70, 120), draw.pick(200, 230, 270)
    while True:
        sizes = draw.sizes(3, 30 * draw.budget)
        if math.prod(sizes) // min(sizes) <= 2 * draw.budget:
            return sizes


@entry("matmul", weight=30)
def matmul(draw, name):
    rows, depth, columns = (size * draw.chance(0.99) for size in product_sizes(draw))
    a, b = (rows, depth), (depth, columns)
    if draw.chance(0.4) and max(rows * depth, depth * columns, rows * columns) < 30_000:
        batch = draw.sizes(draw.integer(1, 3), 12)
        a, b = draw.broadcastable(batch) + a, draw.broadcastable(batch) + b
    a, b = ((depth,) if draw.chance(0.05) else shape for shape in (a, b))
    return Case(hg.matmul, torch.matmul, [real(a, -1, 1), real(b, -1, 1)])


@entry("linear", weight=10)
def linear(draw, name):
    rows, depth, columns = product_sizes(draw)
    x = real((*draw.sizes(draw.pick(0, 1, 1, 1, 2), rows), depth), -1, 1)
    operands = [x, real((columns, depth), -1, 1), draw.maybe(real((columns,)))]
    return Case(hg.linear, functional.linear, operands)


@entry("fused_product", weight=12)
def fused_product(draw, name):
    """A trace does a sum, relu and relu's gradient inside the products beside them."""
    rows, depth, columns = product_sizes(draw)
    before, after, twice = draw.chance(), draw.chance(), draw.chance(0.3)

    def network(relu):
        def run(x, weight, addend):
            x = relu(x) if before else x
            y = x @ weight + addend
            y = y + x @ weight if twice else y  # then each gradient adds into place
            return relu(y) if after else y

        return run

    shapes = (rows, depth), (depth, columns), draw.broadcastable((rows, columns))
    return Case(network(hg.relu), network(torch.relu), list(map(grid, shapes)))


@entry("padded_linear", weight=3)
def padded_linear(draw, name):
    """Padded tokens are rows of zeros in the input, or in the gradient that comes back."""
    rows, depth, columns = draw.size(1200, 64), draw.size(600, 64), draw.size(200, 64)
    length, before = draw.size(100, 2), draw.chance()
    is_token = np.arange(rows)[:, None] % length < draw.integer(0, length)
    kept = constant(Operand(lambda rng: is_token.astype(float), may_repeat=False))

    def run(x, weight, kept):
        return (x * kept) @ weight if before else (x @ weight) * kept

    return Case(run, run, [real((rows, depth), -1, 1), real((depth, columns), -1, 1), kept])


@entry("gated_product", weight=2)
def gated_product(draw, name):
    """In a trace, the tasks of a large product also run the elementwise ops that follow it."""
    rows, depth, columns = draw.size(700, 200), draw.size(100, 16), draw.size(700, 330)

    def gated(silu):
        return lambda x, gate, up, bias: silu(x @ gate) * (x @ up + bias)

    shapes = (rows, depth), (depth, columns), (depth, columns), (columns,)
    operands = [real(shape, -1, 1) for shape in shapes]
    return Case(gated(hg.silu), gated(torch.nn.functional.silu), operands)


@entry("inner_products", weight=3)
def inner_products(draw, name):
    """A batch of them, along any one axis."""
    shape = draw.sizes(draw.integer(2, 3), draw.budget)
    letters = "ijk"[: len(shape)]
    subscripts = f"{letters},{letters}->{letters.replace(draw.pick(*letters), '')}"
    return Case(
        lambda a, b: hg.einsum(subscripts, a, b),
        lambda a, b: torch.einsum(subscripts, a, b),
        [real(shape, -1, 1), real(shape, -1, 1)],
    )


@entry("tensordot")
def tensordot(draw, name):
    rows, one, other, columns = draw.sizes(4, 3 * draw.budget)
    return Case(
        hg.tensordot,
        lambda a, b, axes: torch.tensordot(a, b, axes),
        [real((one, rows, other), -1, 1), real((other, one, columns), -1, 1)],
        {"axes": ([0, 2], [1, 0])},
    )


@entry("einsum", weight=3)
def einsum(draw, name):
    sizes = dict(zip("ijklm", draw.sizes(5, min(draw.budget, 20_000)), strict=True))
    terms = [
        "".join(draw.rng.choice(list(sizes), draw.integer(1, 3), replace=draw.chance(0.2)))
        for _ in range(draw.integer(1, 3))
    ]
    shapes = [tuple(sizes[letter] for letter in term) for term in terms]
    if max(map(math.prod, shapes)) > 200_000:  # a long axis was repeated
        return einsum(draw, name)
    used = sorted(set("".join(terms)))
    kept = "".join(draw.rng.permutation(used)[: draw.integer(0, len(used))])
    subscripts = f"{','.join(terms)}->{kept}"
    return Case(
        lambda *operands: hg.einsum(subscripts, *operands),
        lambda *operands: torch.einsum(subscripts, *operands),
        [real(shape, -1, 1) for shape in shapes],
        # The terms of a sum over several operands' axes can outnumber any one's elements.
        unit=math.sqrt(math.prod(sizes[letter] for letter in used) / max(map(math.prod, shapes))),
    )
