"""Convolution and pooling."""

import math

import numpy as np
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, constant, distinct, grid, positive, real


def convolution_shapes(draw, axes):
    """The shapes of an input and a weight, and the options."""
    taps = tuple(draw.pick(1, 2, 3, 3, 3, 5) for _ in range(axes))
    stride, dilation = (tuple(draw.pick(1, 1, 1, 2, 3) for _ in taps) for _ in range(2))
    padding = tuple(draw.pick(0, 0, 1, 2, 4) for _ in taps)
    groups = draw.pick(1, 1, 1, 2, 3)
    kind = draw.pick("any", "any", "any", "any", "depthwise", "few outputs", "many places")
    kind = "huge window" if draw.chance(0.02) else kind
    kind = "wide" if draw.chance(0.005) else kind
    kind = "deep and many" if draw.chance(0.01) else kind
    if kind == "depthwise":
        groups, inputs, outputs = draw.size(70, 2), 1, 1
        places = draw.budget // (4 * groups)
        if draw.chance(0.7):  # the filters that have loops of their own
            taps, dilation = (*taps[:-1], draw.pick(3, 5, 7)), (*dilation[:-1], 1)
            stride, groups = (*stride[:-1], draw.pick(1, 2)), max(groups, draw.integer(16, 40))
    elif kind == "few outputs":  # the depth is then shared among tasks
        taps = tuple(min(size, 3) for size in taps)
        inputs = draw.size(700, 64)
        outputs, places = draw.size(min(250_000 // (inputs * math.prod(taps)), 700), 24), 6
    elif kind == "deep and many":  # the rows are then taken in blocks
        taps, stride = (3,) * axes, (1,) * axes
        inputs, outputs, places, draw.budget = 520 // 3**axes + 1, draw.size(8), 2000, 200_000
    elif kind == "huge window":  # its taps are then taken in blocks
        taps = (700,) if axes == 1 else (25, draw.integer(24, 28))
        inputs, outputs, places = draw.integer(1, 3), draw.size(20), 12
    elif kind == "wide":  # the packed filters then outgrow the scratch space
        taps, stride, dilation, padding = (5,) * axes, (1,) * axes, (1,) * axes, (2,) * axes
        groups, inputs, outputs, places, draw.budget = 1, 8400 // 5**axes, 2, 1700, 1_500_000
    elif kind == "many places":  # the weight's gradient is then deep
        inputs, outputs, places = draw.integer(1, 4), draw.size(24), draw.budget // 24
    else:
        inputs, outputs = draw.sizes(2, draw.size(draw.budget // (8 * math.prod(taps))))
        places = draw.budget // (2 * groups * max(inputs, outputs))
    batch, *positions = draw.sizes(1 + axes, max(places, 1))
    image = [
        max((count - 1) * step + (size - 1) * gap + 1 - 2 * margin + draw.integer(0, step - 1), 1)
        for count, size, step, gap, margin in zip(
            positions, taps, stride, dilation, padding, strict=True
        )
    ]
    while batch > 1 and batch * groups * inputs * math.prod(image) > 2 * draw.budget:
        batch //= 2
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    batch *= draw.chance(0.98)
    return (batch, groups * inputs, *image), (groups * outputs, inputs, *taps), options


@entry("conv1d", weight=5)
@entry("conv2d", weight=25)
def convolution(draw, name):
    x, weight, options = convolution_shapes(draw, 1 if name == "conv1d" else 2)
    operands = [real(x, -1, 1), real(weight, -1, 1), draw.maybe(real(weight[:1]))]
    return Case(getattr(hg, name), getattr(functional, name), operands, options)


@entry("fused_convolution", weight=6)
def fused_convolution(draw, name):
    """A trace does relu inside the convolution, and its gradient before unpooling."""
    x, weight, options = convolution_shapes(draw, 2)
    pools = draw.chance()

    def network(ops):
        def run(x, weight, bias, **options):
            y = ops.relu(ops.conv2d(x, weight, bias, **options))
            return ops.max_pool2d(y, 2, padding=1) if pools else y

        return run

    return Case(
        network(hg), network(functional), [grid(x), grid(weight), grid(weight[:1])], options
    )


def transform_shapes(draw, groups=1):
    """The shapes of an input and a weight that mostly suit the transform, and the options."""
    inputs, outputs = draw.size(150, 16), draw.size(150, 16)
    tiles = draw.size(600 if draw.chance(0.3) else 40) * 32 // max(inputs, outputs, 32)
    batch, *counts = draw.sizes(3, max(tiles, 1))
    padding = draw.pick(1, 1, 0, 2)
    image = [max(4 * count - draw.pick(0, 0, 1) + 2 - 2 * padding, 1) for count in counts]
    options = {"padding": padding, "groups": groups}
    return (batch, groups * inputs, *image), (groups * outputs, inputs, 3, 3), options


@entry("winograd", weight=6)
def winograd(draw, name):
    x, weight, options = transform_shapes(draw, draw.pick(1, 1, 2))
    operands = [real(x, -1, 1), real(weight, -1, 1), draw.maybe(real(weight[:1]))]
    return Case(hg.conv2d, functional.conv2d, operands, options)


@entry("winograd_with_holes", weight=4)
def winograd_with_holes(draw, name):
    """Most of the input's pixels are zero, or all but one of a channel's. Some taps may be too."""
    x, weight, options = transform_shapes(draw)
    kept = draw.rng.random((x[0], 1, *x[2:])) < draw.pick(0.02, 0.3, 0.8)
    if draw.chance():
        kept, channel = np.ones(x, bool), draw.integer(0, x[1] - 1)
        kept[:, channel] = False
        kept[0, channel, 0, 0] = True
    taps = draw.rng.random((3, 3)) < draw.pick(1, 1, 0.6)
    masks = [constant(Operand(lambda _, mask=mask: mask * 1.0)) for mask in (kept, taps)]

    def network(ops):
        return lambda x, weight, kept, taps, **options: ops.conv2d(
            x * kept, weight * taps, **options
        )

    operands = [real(x, -1, 1), real(weight, -1, 1), *masks]
    return Case(network(hg), network(functional), operands, options)


@entry("winograd_with_infinity", weight=1)
def winograd_with_infinity(draw, name):
    """It lies in one more image, whose results are dropped. Only the first channel has it."""
    x, weight, options = transform_shapes(draw)

    def ours(x, weight, **options):
        spoiled = np.zeros((1, *x.shape[1:]), x.dtype)
        spoiled[0, 0, 0, 0] = np.inf
        padded = hg.pad(weight, [(0, 0), (1, 0), (0, 0), (0, 0)])
        images = hg.concat([x, hg.zeros_like(spoiled)])
        images = hg.concat([hg.concat([x[:, :1] * 0, spoiled[:, :1]]), images], 1)
        return hg.conv2d(images, padded, **options)[:-1]

    return Case(ours, functional.conv2d, [constant(real(x, -1, 1)), real(weight, -1, 1)], options)


@entry("folded_batch_norm", weight=4)
def folded_batch_norm(draw, name):
    """A trace does an eval-mode norm, a residual and relu inside the convolution."""
    x, weight, options = transform_shapes(draw) if draw.chance() else convolution_shapes(draw, 2)
    residual, rectified, vector = draw.chance(), draw.chance(), weight[:1]

    def network(ops):
        def run(x, weight, offset, *statistics, **options):
            y = ops.batch_norm(ops.conv2d(x, weight, offset, **options), *statistics)
            y = y + ops.conv2d(x, weight, **options) if residual else y
            return ops.relu(y) if rectified else y

        return run

    optional = [draw.maybe(constant(real(vector))) for _ in range(3)]
    given = real(x, -1, 1), real(weight, -1, 1), real(vector), positive(vector)
    x, weight, center, variance = map(constant, given)
    operands = [x, weight, optional[0], center, variance, *optional[1:]]
    return Case(network(hg), network(functional), operands, options)


def pooling_shape(draw):
    """The shape of an input, a window's size, and the other options."""
    size = draw.integer(1, 4), draw.integer(1, 4)
    stride = draw.maybe((draw.integer(1, 4), draw.integer(1, 4)))
    padding = tuple(draw.integer(0, each // 2) for each in size)
    batch, channels, *image = draw.sizes(4, draw.budget // 3)
    image = [length + each - 1 for length, each in zip(image, size, strict=True)]
    return (batch, channels, *image), size, {"stride": stride, "padding": padding}


@entry("max_pool2d avg_pool2d", weight=4)
def pooling(draw, name):
    """In both libraries the first of a tie gets the gradient."""
    shape, size, options = pooling_shape(draw)
    return Case(
        lambda x, **options: getattr(hg, name)(x, size, **options),
        lambda x, **options: getattr(functional, name)(x, size, **options),
        [draw.pick(distinct, grid)(shape[draw.chance(0.1) :])],
        options,
    )
