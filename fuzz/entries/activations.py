"""Traced functions that keep their activations in bfloat16, under autocast."""

import torch
from torch.nn import functional

import hotgrad as hg
from hotgrad.graph.activations import FEWEST_ELEMENTS
from hotgrad.kernels.launchers.microkernels import available, force

from ..cases import Case, entry
from ..operands import constant, grid
from .creation import dropout_factors

MICROKERNELS = available()


def dropped(lib, y, other):
    if lib is torch:
        return y * dropout_factors(0, tuple(y.shape), 0.5)
    hg.random.seed(0)
    return hg.dropout(y, 0.5)


# Each takes the library, a product and a float32 operand that broadcasts to it.
STEPS = {
    "scale": lambda lib, y, other: y * other,
    "chain": lambda lib, y, other: lib.relu(-y) * other - y,
    "dropout": dropped,
    "join": lambda lib, y, other: lib.concat([y[1::2] * 2, (y * other)[::2]]),
    "transpose": lambda lib, y, other: (y.T * 2).T.reshape(-1).reshape(y.shape) + y,
}


def replayed(function, microkernel):
    traced = hg.function(function)

    def call(*operands):
        force(microkernel)
        try:
            with hg.autocast():
                traced(*operands)
                return traced(*operands)
        finally:
            force(None)

    return call


@entry("bfloat16_activations", weight=2)
def bfloat16_activations(draw, name):
    """Every value between the two products is a whole number below 256, so rounding keeps it."""
    columns = draw.size(300, 8)
    rows, depth = FEWEST_ELEMENTS // columns + draw.size(100), draw.size(3)
    step, microkernel = STEPS[draw.pick(*STEPS)], draw.pick(*MICROKERNELS)

    def between_products(lib, x, first, other, second):
        return step(lib, x @ first, other) @ second

    ours = replayed(lambda *operands: between_products(hg, *operands), microkernel)
    other = draw.broadcastable((rows, columns))
    shapes = (rows, depth), (depth, columns), other, (columns, draw.size(8))
    operands = [constant(grid(shape, 1.0)) for shape in shapes]
    return Case(ours, lambda *operands: between_products(torch, *operands), operands)


@entry("bfloat16_images", weight=2)
def bfloat16_images(draw, name):
    """The same for a depthwise filter and pooling, between two convolutions of signs."""
    channels, size, stride = draw.integer(5, 40), draw.integer(2, 7), draw.pick(1, 2)

    def block(ops, *operands):
        x, first, filters, last = ((each > 0) * 1.0 - (each < 0) * 1.0 for each in operands)
        y = ops.conv2d(
            ops.conv2d(x, first), filters, stride=stride, padding=size // 2, groups=channels
        )
        return ops.conv2d(ops.max_pool2d(y, 2, stride=1), last)

    def in_float32(*operands):
        return block(hg, *[each.astype("float32") for each in operands]).astype(operands[0].dtype)

    side = draw.integer(20, 40)
    image = FEWEST_ELEMENTS // (channels * side**2) + draw.size(3), 2, side, side + 3
    shapes = image, (channels, 2, 1, 1), (channels, 1, size, size), (3, channels, 1, 1)
    return Case(
        replayed(in_float32, draw.pick(*MICROKERNELS)),
        lambda *operands: block(functional, *operands).to(operands[0].dtype),
        [constant(grid(shape)) for shape in shapes],
    )
