"""Shapes and dtypes on which a general method is easily several times slower than a peer."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..harness.timing import Case
from .data import integers, normal


class Recipe(NamedTuple):
    operands: Callable  # makes the NumPy arrays
    spellings: dict  # for each library, a function of its module and the operands


CLIFFS = {}


def cliff(name, operands, ours, **peers):
    """A peer has our spelling unless it is given another, or None if it has no such op."""
    CLIFFS[name] = Recipe(operands, {"hotgrad": ours, "numpy": ours, "torch": ours} | peers)


def _normals(*shapes):
    return lambda: [normal(shape, seed) for seed, shape in enumerate(shapes, start=1)]


def _positive_integers(shape):
    return lambda: [1 + integers(shape, 1, 10**6), 1 + integers(shape, 2, 1000)]


def _along(name, axis):
    return lambda m, x: getattr(m, name)(x, axis=axis)


def _einsum(subscripts):
    return lambda m, a, b: m.einsum(subscripts, a, b)


def _numpy_top_k(m, x):
    places = m.argpartition(x, -5)[:, -5:]
    order = m.argsort(-m.take_along_axis(x, places, 1))
    places = m.take_along_axis(places, order, 1)
    return m.take_along_axis(x, places, 1), places


MILLION = 1000, 1000
cliff("float_remainder", lambda: [100 * normal(MILLION, 1)], lambda m, x: x % 2.5)
cliff("integer_floor_divide", _positive_integers(MILLION), lambda m, a, b: a // b)
cliff("integer_floor_divide_scalar", _positive_integers(MILLION), lambda m, a, _: a // 7)
cliff(
    "integer_remainder_of_hashes",
    lambda: [integers(MILLION, 1, 2**62)],
    lambda m, x: x % 1_000_003,
)
cliff("einsum_middle_dots", _normals((64, 128, 100), (64, 128, 100)), _einsum("bij,bij->bj"))
cliff("einsum_row_dots", _normals((100_000, 16), (100_000, 16)), _einsum("bi,bi->b"))
cliff("einsum_column_dots", _normals(MILLION, MILLION), _einsum("ij,ij->j"))
cliff("int64_matmul", _positive_integers((256, 256)), lambda m, a, b: a @ b)
cliff(
    "permutation",
    list,
    lambda m: m.random.permutation(10**6),
    numpy=lambda m: m.random.default_rng().permutation(10**6),
    torch=lambda m: m.randperm(10**6),
)
cliff(
    "top_k",
    _normals((64, 50257)),
    lambda m, x: m.top_k(x, 5),
    numpy=_numpy_top_k,
    torch=lambda m, x: x.topk(5),
)
cliff(
    "top_k_short_rows",
    _normals((20_000, 16)),
    lambda m, x: m.top_k(x, 5),
    numpy=_numpy_top_k,
    torch=lambda m, x: x.topk(5),
)
cliff("sum_short_rows", _normals((500_000, 4)), _along("sum", 1))
cliff("sum_few_columns", _normals((500_000, 4)), _along("sum", 0))
cliff("argmax_short_axis", _normals((64, 3, 10_000)), _along("argmax", 1))
cliff("argmax_short_rows", _normals((500_000, 4)), _along("argmax", 1))
cliff(
    "cumulative_sum_few_columns",
    _normals((500_000, 4)),
    _along("cumulative_sum", 0),
    torch=_along("cumsum", 0),
)
cliff("max_short_axis", _normals((64, 3, 10_000)), _along("max", 1), torch=_along("amax", 1))
cliff("sum_short_axis", _normals((64, 3, 10_000)), _along("sum", 1))
cliff("prod_long", lambda: [1 + normal(MILLION, 1) / 1e4], lambda m, x: m.prod(x))
cliff("prod_long_columns", lambda: [1 + normal((4000, 250), 1) / 1e4], _along("prod", 0))
cliff("prod_that_underflows", _normals(MILLION), _along("prod", 1))
cliff("prod_short_axis", _normals((64, 3, 10_000)), _along("prod", 1))
cliff(
    "cumulative_sum_short_rows",
    _normals((500_000, 4)),
    _along("cumulative_sum", 1),
    torch=_along("cumsum", 1),
)
cliff("argmax_few_columns", _normals((500_000, 4)), _along("argmax", 0))
cliff("sin_large", lambda: [1e6 + 1000 * normal(MILLION, 1)], lambda m, x: m.sin(x))
cliff(
    "scatter_add_rows",
    lambda: [normal((1000, 64), 1), integers(50_000, 2, 1000), normal((50_000, 64), 3)],
    lambda m, x, rows, updates: m.scatter_add(x, rows, updates),
    numpy=None,
    torch=lambda m, x, rows, updates: x.index_add(0, rows, updates),
)
cliff(
    "avg_pool2d_one_channel",
    _normals((64, 1, 128, 128)),
    lambda m, x: m.avg_pool2d(x, 2),
    numpy=None,
    torch=lambda m, x: m.nn.functional.avg_pool2d(x, 2),
)
cliff(
    "mask_over_middle_axes",
    _normals((32, 8, 64, 64), (32, 1, 1, 64)),
    lambda m, x, mask: m.broadcast_mul(x, mask),
    numpy=lambda m, x, mask: x * mask,
    torch=lambda m, x, mask: x * mask,
)
cliff(
    "multiply_transposed_float64",
    lambda: [normal((3721, 18), 1, "float64"), normal((18, 3721), 2, "float64")],
    lambda m, a, b: a.T * b,
)


@dataclass(frozen=True)
class Cliff(Case):
    name: str
    tolerance = 1e-3

    @property
    def peers(self):
        return [peer for peer in ("numpy", "torch") if CLIFFS[self.name].spellings[peer]]

    def prepare(self, library):
        module, (operands, spellings) = importlib.import_module(library), CLIFFS[self.name]
        convert = getattr(module, "tensor", np.asarray)
        return partial(spellings[library], module, *map(convert, operands()))

    def evidence(self, work):
        if self.name == "permutation":  # the streams differ, but the numbers do not
            return [np.sort(np.asarray(work()))]
        return super().evidence(work)


@dataclass(frozen=True)
class FrozenConvolution(Case):
    """A layer whose weights are far larger than its input, and do not change between calls."""

    name = "frozen_convolution"
    peers = ("torch",)
    flops = 2 * 512 * 512 * 9 * 7 * 7

    def prepare(self, library):
        x, weight = normal((1, 512, 7, 7), 1), normal((512, 512, 3, 3), 2)
        if library == "torch":
            from ..frameworks.torch_side import as_tensor, torch

            return partial(torch.conv2d, as_tensor(x), as_tensor(weight), padding=1)

        import hotgrad as hg

        layer = hg.nn.Conv2d(512, 512, 3, padding=1, bias=False)
        layer.weight.assign(weight)
        return partial(layer, hg.tensor(x))
