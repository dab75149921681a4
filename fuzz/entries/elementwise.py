"""Elementwise arithmetic, activations and logic."""

import numpy as np
import torch
from torch.nn import functional

import hotgrad as hg
from tests.op_table.elementwise import ROWS

from ..cases import Case, entry
from ..operands import Operand, booleans, grid, integers, nonzero, positive, real


def off_grid(shape):
    """Never equal to an element of `grid`, nor a whole multiple of one."""
    return grid(shape, offset=0.125)


def divisor(shape):
    return Operand(lambda rng: rng.choice([-1.5, -0.5, 0.25, 0.75, 2.0], shape))


def wide(shape):
    return nonzero(shape, 1e-3, 4.0)


def not_all_finite(shape):
    return Operand(lambda rng: rng.choice([np.nan, np.inf, -np.inf, 0.0, 1.5], shape))


# The kinds of operand that keep each op inside its domain, and off its kinks.
OPERANDS = {
    **dict.fromkeys("negative square exp expm1 stop_gradient".split(), (real,)),
    **dict.fromkeys("sin cos tanh erf sigmoid silu softplus relu abs sign".split(), (wide,)),
    **dict.fromkeys("log log1p sqrt rsqrt".split(), (positive,)),
    **dict.fromkeys("floor ceil round".split(), (off_grid,)),
    **dict.fromkeys("isnan isinf isfinite".split(), (not_all_finite,)),
    **dict.fromkeys("add subtract multiply broadcast_mul logaddexp".split(), (real, real)),
    **dict.fromkeys("maximum minimum".split(), (grid, off_grid)),
    **dict.fromkeys("floor_divide remainder".split(), (off_grid, divisor)),
    **dict.fromkeys("equal not_equal less less_equal greater greater_equal".split(), (grid, grid)),
    **dict.fromkeys("logical_and logical_or logical_xor".split(), (booleans, booleans)),
    "logical_not": (booleans,),
    "reciprocal": (nonzero,),
    "divide": (real, nonzero),
    "div_no_nan": (real, lambda shape: grid(shape, step=1.0)),
    "pow": (positive, real),
    "where": (booleans, real, real),
    "clip": (
        off_grid,
        lambda shape: grid(shape, 1 / 64, -0.5),
        lambda shape: grid(shape, 1 / 64, 0.5),
    ),
}


def as_in_row(row):
    return lambda shape: Operand(lambda rng: row.samples[0].operands[0].draw(rng, shape))


# Any other `float_function` gets operands like those of its row in the op table.
for row in ROWS:
    if hasattr(row.function, "op"):
        OPERANDS.setdefault(row.name, (as_in_row(row),))

# Where PyTorch has no function of the same name and meaning.
REFERENCES = {
    "stop_gradient": torch.detach,
    "silu": functional.silu,
    "mish": lambda x: x * functional.softplus(x, threshold=100).tanh(),
    "hardswish": functional.hardswish,
    "relu6": functional.relu6,
    "softplus": functional.softplus,
    "broadcast_mul": torch.multiply,
    "floor_divide": lambda a, b: torch.floor(a / b),
    "equal": torch.eq,
    "clip": lambda x, low, high: x.maximum(low).minimum(high),
    "div_no_nan": lambda a, b: torch.where(b == 0, 0, a / torch.where(b == 0, 1, b)),
}


@entry(" ".join(OPERANDS))
def elementwise(draw, name):
    shape = draw.shape()
    operands = [kind(draw.broadcastable(shape)) for kind in OPERANDS[name]]
    return Case(getattr(hg, name), REFERENCES.get(name) or getattr(torch, name), operands)


@entry("leaky_relu")
def leaky_relu(draw, name):
    options = {"negative_slope": draw.pick(0.01, 0.3, -1.5)}
    return Case(hg.leaky_relu, functional.leaky_relu, [wide(draw.shape())], options)


@entry("gelu", weight=2)
def gelu(draw, name):
    options = {"approximate": draw.pick("none", "tanh")}
    return Case(hg.gelu, functional.gelu, [wide(draw.shape())], options)


@entry("bias_add", weight=3)
def bias_add(draw, name):
    shape = draw.shape(1)
    axis = draw.axis(shape)
    return Case(
        hg.bias_add,
        lambda x, bias, axis: (x.movedim(axis, -1) + bias).movedim(-1, axis),
        [real(shape), real((shape[axis],))],
        {"axis": axis},
    )


@entry("add_n")
def add_n(draw, name):
    operands = [real(draw.shape())] * draw.integer(1, 5)
    return Case(lambda *terms: hg.add_n(terms), lambda *terms: sum(terms), operands)


@entry("astype", weight=2)
def astype(draw, name):
    between = draw.pick("bool", "uint8", "int32", "int64", "float64")
    return Case(
        lambda x: hg.astype(hg.astype(x, between), x.dtype),
        lambda x: x.to(getattr(torch, between)).to(x.dtype),
        [grid(draw.shape(), 0.75, 3.0)],
    )


@entry("integer_arithmetic", weight=2)
def integer_arithmetic(draw, name):
    def formula(a, b):
        return a * b - a // b + a % b, a < b

    shape, dtype = draw.shape(), draw.pick("uint8", "int32", "int64", "int64")
    a = integers(shape, 0 if dtype == "uint8" else -99, 99, dtype)
    most = 9
    if dtype == "int64" and draw.chance(0.7):  # beyond what a double holds exactly
        a, most = integers(shape, -(2**62), 2**62), draw.pick(9, 2**60, 2**60)
    return Case(formula, formula, [a, integers(draw.broadcastable(shape), 1, most, dtype)])


@entry("elementwise_chain", weight=4)
def elementwise_chain(draw, name):
    """A trace joins these into one pass, and writes results over the values that die."""
    steps = [draw.pick("tanh", "sin", "sigmoid", "negative") for _ in range(draw.integer(1, 4))]

    def chain(library):
        def run(x, scale, shift):
            y = x
            for step in steps:
                y = getattr(library, step)(y * scale + shift)
            return y * x

        return run

    shape = draw.shape()
    others = [real(draw.broadcastable(shape), -1, 1) for _ in range(2)]
    return Case(chain(hg), chain(torch), [real(shape), *others])
