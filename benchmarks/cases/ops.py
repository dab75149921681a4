"""Every op that touches each element, on a million of them.

An op is a function of a library's module and of operands, whose parameter names say which
operands it wants. It is written for hotgrad, and again for a peer only where that differs.
"""

import importlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..harness.timing import Case
from .operands import MILLION, make_operand, wanted_by

OPS = {}


def op(name, ours, random=False, **peers):
    """A peer given as None has no such op."""
    OPS[name] = {"hotgrad": ours, "numpy": ours, "torch": ours, "random": random} | peers


def _unary(name):
    return lambda m, x: getattr(m, name)(x)


def _of_positive(name):
    return lambda m, positive: getattr(m, name)(positive)


def _binary(name):
    return lambda m, x, y: getattr(m, name)(x, y)


def _logical(name):
    return lambda m, p, q: getattr(m, name)(p, q)


def _activation(name, **options):
    return lambda m, x: getattr(m.nn.functional, name)(x, **options)


def _loss(name):
    return lambda m, x, y: getattr(m.nn.functional, name)(x, y)


def _reduction(name, axis, **options):
    # Sums of values around zero would cancel, and could not be compared.
    return lambda m, near_one: getattr(m, name)(near_one, axis=axis, **options)


def _search(name, axis):
    return lambda m, x: getattr(m, name)(x, axis=axis)


def _numpy_softmax(m, x):
    exponentials = m.exp(x - x.max(axis=1, keepdims=True))
    exponentials /= exponentials.sum(axis=1, keepdims=True)
    return exponentials


for name in ("negative", "square", "exp", "expm1", "sin", "cos", "tanh", "abs", "sign"):
    op(name, _unary(name))
for name in ("floor", "ceil", "round", "isnan", "isfinite", "ones_like", "tril", "triu"):
    op(name, _unary(name))
for name in ("sqrt", "reciprocal", "log", "log1p", "log2", "log10"):
    op(name, _of_positive(name))
for name in ("add", "subtract", "multiply", "divide", "logaddexp", "maximum", "minimum"):
    op(name, _binary(name))
for name in ("not_equal", "less", "less_equal", "greater", "greater_equal"):
    op(name, _binary(name))
for name in ("logical_and", "logical_or", "logical_xor"):
    op(name, _logical(name))
op("asin", lambda m, chances: m.asin(chances))
op("atan", _unary("atan"))
op("logical_not", lambda m, p: m.logical_not(p))
op("equal", lambda m, x, y: x == y)
op("add_scalar", lambda m, x: x + 2.5)
op("add_row", lambda m, x, row: x + row)
op("add_transposed", lambda m, x, y: x + y.reshape(y.shape[::-1]).T)
op("rsqrt", _of_positive("rsqrt"), numpy=lambda m, positive: 1 / m.sqrt(positive))
op("erf", _unary("erf"), numpy=None)
op("pow", lambda m, positive, y: m.pow(positive, y))
op("pow_cube", lambda m, x: x**3)
op("div_no_nan", _binary("div_no_nan"), numpy=None, torch=lambda m, x, y: m.where(y == 0, 0, x / y))
op("clip", lambda m, x: m.clip(x, -1, 1))
op("where", lambda m, p, x, y: m.where(p, x, y))
op("astype_float64", lambda m, x: x.astype("float64"), torch=lambda m, x: x.double())
op("astype_int32", lambda m, x: x.astype("int32"), torch=lambda m, x: x.int())

op("full_like", lambda m, x: m.full_like(x, 2.5))
op("arange", lambda m, n: m.arange(n.rows * n.columns))
op(
    "linspace",
    lambda m, n: m.linspace(0, 1, n.rows * n.columns),
    numpy=lambda m, n: m.linspace(0, 1, n.rows * n.columns, dtype="float32"),
)
op("eye", lambda m, n: m.eye(n.rows), numpy=lambda m, n: m.eye(n.rows, dtype="float32"))
op(
    "one_hot",
    lambda m, rows: m.one_hot(rows, len(rows)),
    numpy=None,
    torch=lambda m, rows: m.zeros(len(rows), len(rows)).scatter_(1, rows[:, None], 1),
)

for suffix, axis in [("", None), ("_axis0", 0), ("_axis1", 1)]:
    for name in ("sum", "mean"):
        op(name + suffix, _reduction(name, axis))
    for name in ("max", "min"):
        op(name + suffix, _search(name, axis), torch=_search(f"a{name}", axis))
    for name in ("var", "std"):
        op(name + suffix, _reduction(name, axis), torch=_reduction(name, axis, correction=0))
    for name in ("argmax", "argmin"):
        op(name + suffix, _search(name, axis))
op("prod_axis1", _reduction("prod", 1))
op("logsumexp_axis1", _search("logsumexp", 1), numpy=None)
op("norm", _unary("norm"), numpy=lambda m, x: m.linalg.norm(x))
for axis in (0, 1):
    op(f"cumulative_sum_axis{axis}", _search("cumulative_sum", axis), torch=_search("cumsum", axis))
op("all", lambda m, true: m.all(true))
op("any", lambda m, false: m.any(false))

op("reshape_transposed", lambda m, x: m.reshape(x.T, (-1,)))
op("concat", lambda m, x, y, n: m.concat([x[:, : n.columns // 2], y[:, n.columns // 2 :]], axis=1))
op("stack", lambda m, x, y, n: m.stack([x[: n.rows // 2], y[-(n.rows // 2) :]]))
op("pad", lambda m, x: m.pad(x, 2), torch=_activation("pad", pad=(2, 2, 2, 2)))
op("roll", lambda m, x: m.roll(x, 3, axis=1), torch=lambda m, x: x.roll(3, 1))
op("tile", lambda m, row, n: m.tile(row, (n.rows, 1)))
op(
    "repeat",
    lambda m, x: m.repeat(x[: len(x) // 4], 4, axis=1),
    torch=lambda m, x: x[: len(x) // 4].repeat_interleave(4, 1),
)
op(
    "take",
    lambda m, x, rows: m.take(x, rows, axis=0),
    torch=lambda m, x, rows: x.index_select(0, rows),
)
op(
    "take_along_axis",
    lambda m, x, columns: m.take_along_axis(x, columns, axis=1),
    torch=lambda m, x, columns: x.gather(1, columns),
)
op("index_by_mask", lambda m, x, p: x[p])
op(
    "scatter_add",
    lambda m, x, rows, y: m.scatter_add(x, rows, y),
    numpy=None,
    torch=lambda m, x, rows, y: x.index_add(0, rows, y),
)

op("relu", _unary("relu"), numpy=lambda m, x: m.maximum(x, 0))
op("sigmoid", _unary("sigmoid"), numpy=lambda m, x: 1 / (1 + m.exp(-x)))
for name in ("leaky_relu", "silu", "softplus", "gelu"):
    op(name, _unary(name), numpy=None, torch=_activation(name))
op(
    "gelu_tanh",
    lambda m, x: m.gelu(x, approximate="tanh"),
    numpy=None,
    torch=_activation("gelu", approximate="tanh"),
)
op("softmax", _search("softmax", 1), numpy=_numpy_softmax)
op("log_softmax", _search("log_softmax", 1), numpy=None)
op(
    "mse_loss",
    _binary("mse_loss"),
    numpy=lambda m, x, y: m.square(x - y).mean(),
    torch=_loss("mse_loss"),
)
op("huber_loss", _binary("huber_loss"), numpy=None, torch=_loss("huber_loss"))
op(
    "sigmoid_cross_entropy",
    lambda m, x, chances: m.sigmoid_cross_entropy(x, chances),
    numpy=None,
    torch=lambda m, x, chances: m.nn.functional.binary_cross_entropy_with_logits(x, chances),
)

op(
    "random.normal",
    lambda m, n: m.random.normal(n.shape),
    random=True,
    numpy=lambda m, n: m.random.default_rng().standard_normal(n.shape, "float32"),
    torch=lambda m, n: m.randn(n.shape),
)
op(
    "random.uniform",
    lambda m, n: m.random.uniform(n.shape),
    random=True,
    numpy=lambda m, n: m.random.default_rng().random(n.shape, "float32"),
    torch=lambda m, n: m.rand(n.shape),
)
op(
    "dropout",
    lambda m, x: m.dropout(x, 0.1),
    random=True,
    numpy=None,
    torch=_activation("dropout", p=0.1),
)


@dataclass(frozen=True)
class Op(Case):
    name: str

    @property
    def tolerance(self):
        return 1e-2 if OPS[self.name]["random"] else 1e-3

    @property
    def peers(self):
        return [peer for peer in ("numpy", "torch") if OPS[self.name][peer]]

    def prepare(self, library):
        module, function = importlib.import_module(library), OPS[self.name][library]
        operands = (make_operand(name, MILLION, module) for name in wanted_by(function))
        return partial(function, module, *operands)

    def evidence(self, work):
        if OPS[self.name]["random"]:  # the streams differ, but their spread does not
            return [np.asarray(work()).std()]
        return [work()]
