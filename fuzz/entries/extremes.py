"""Huge, equal and hidden values, which take the kernels' careful paths. PyTorch gets tame ones."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import constant, integers, nonzero, real, spread


@entry("huge_norm", weight=3)
def huge_norm(draw, name):
    """A power of two scales exactly, and drops out of each of these."""
    shape = draw.size(4), draw.size(max(draw.budget // 4, 4), 4)
    huge = 2.0 ** (42 if draw.dtype == "float32" else 402)
    ours, theirs = draw.pick(
        (
            lambda x: hg.layer_norm(x * huge, eps=0),
            lambda x: functional.layer_norm(x, shape[1:], eps=0),
        ),
        (
            lambda x: hg.group_norm(x[:, None] * huge, 1, eps=0)[:, 0],
            lambda x: functional.layer_norm(x, shape[1:], eps=0),
        ),
        (lambda x: hg.normalize(x * huge), functional.normalize),
        (lambda x: hg.std(x * huge, 1) / huge, lambda x: x.std(1, correction=0)),
    )
    return Case(ours, theirs, [constant(spread(shape))])


@entry("product_out_of_range", weight=2)
def product_out_of_range(draw, name):
    """The partial products overflow, and the powers of two drop out of the whole."""
    half, width, axis = draw.size(40, 2), draw.size(40), draw.pick(0, 1)
    if draw.chance(0.2):  # so long that it is split
        half, width = draw.integer(33_000, 35_000), draw.size(2)
    huge = 2.0 ** (100 if draw.dtype == "float32" else 700)
    powers = np.expand_dims(np.repeat([huge, 1 / huge], half).astype(draw.dtype), 1 - axis)
    shape, reach = (width, 2 * half) if axis else (2 * half, width), 1 + min(0.05, half**-0.5)
    is_running = half <= 40 and draw.chance(0.4)

    def last_running(x):
        return hg.moveaxis(hg.cumprod(x * powers, axis), axis, 0)[-1]

    return Case(
        last_running if is_running else lambda x: hg.prod(x * powers, axis),
        lambda x: x.prod(axis),
        [constant(replace(nonzero(shape, 1 / reach, reach), may_repeat=False))],
        unit=1 if half <= 40 else half**0.5,
    )


@entry("singular_det")
def singular_det(draw, name):
    """With a column of zeros, the gradient is all in that column."""
    size = draw.size(20, 2)
    kept = (np.arange(size) != draw.integer(0, size - 1)).astype(draw.dtype)
    identity = np.eye(size, dtype=draw.dtype)

    def theirs(x):
        x, mask = x + torch.from_numpy(identity), torch.from_numpy(kept)
        return torch.linalg.det(x) * torch.linalg.inv(x).mT * (1 - mask)

    return Case(
        lambda x: hg.grad(hg.linalg.det)((x + identity) * kept),
        theirs,
        [constant(real((size, size), -0.5 / size, 0.5 / size))],
    )


@entry("spread_far_from_zero")
def spread_far_from_zero(draw, name):
    """On a grid of sixty-fourths the shift is exact, and so changes nothing."""
    shape, axis = (draw.size(40, 2), draw.size(max(draw.budget // 40, 4), 2)), draw.pick(0, 1, None)
    kind, rough = draw.pick("var", "std"), spread(shape)
    return Case(
        lambda x: getattr(hg, kind)(x + 4096, axis),
        lambda x: getattr(torch, kind)(x, axis, correction=0),
        [replace(rough, values=lambda rng: np.round(rough.values(rng) * 64) / 64)],
    )


@entry("constant_rows")
def constant_rows(draw, name):
    shape, level = (draw.size(4), draw.size(300)), draw.pick(0, 2.0**30)
    return Case(
        lambda bias: (
            hg.layer_norm(hg.full(shape, level, bias.dtype), None, bias)
            + hg.norm(hg.zeros(3, bias.dtype))
        ),
        lambda bias: bias.expand(shape),
        [real(shape[1:])],
    )


@entry("huge_global_norm")
def huge_global_norm(draw, name):
    huge = 2.0 ** (60 if draw.dtype == "float32" else 600)
    return Case(
        lambda g: hg.optim.clip_by_global_norm([g * huge], 1.0)[0][0],
        lambda g: g / g.norm(),
        [constant(nonzero(draw.shape(may_be_empty=False)))],
    )


@entry("attention_hiding_nan", weight=2)
def attention_hiding_nan(draw, name):
    queries, keys, features = draw.size(40), draw.size(90), draw.size(24)
    spoiled = np.full((1, 2, 1, features), np.nan, draw.dtype)

    def ours(q, k, v):
        k, v = (hg.concat([x, spoiled], 2) for x in (k, v))
        return hg.attention(q, k, v, mask=np.arange(keys + 1) < keys)

    shapes = [(1, 2, length, features) for length in (queries, keys, keys)]
    return Case(
        ours,
        lambda q, k, v: torch.softmax(q @ k.mT / features**0.5, -1) @ v,
        [real(shape, -1, 1) for shape in shapes],
    )


@entry("zeros_times_infinity")
def zeros_times_infinity(draw, name):
    rows, depth, columns = (draw.integer(64, 200) for _ in range(3))
    spoiled = np.zeros((depth, columns), draw.dtype)
    spoiled[draw.integer(0, depth - 1), draw.integer(0, columns - 1)] = np.inf
    expected = torch.from_numpy(np.isinf(spoiled).any(0)).expand(rows, columns)
    return Case(
        lambda b: hg.isnan(hg.zeros((rows, depth), b.dtype) @ (b + spoiled)),
        lambda b: expected,
        [constant(real((depth, columns)))],
    )


@entry("integer_matmul", weight=3)
def integer_matmul(draw, name):
    batch, (rows, depth, columns) = draw.pick((), (2,)), (draw.size(600) for _ in range(3))
    shapes = (*batch, rows, depth), (depth, min(columns, 200))
    return Case(hg.matmul, torch.matmul, [integers(shape, -99, 99) for shape in shapes])
