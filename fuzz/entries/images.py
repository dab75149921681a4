"""Convolution and pooling."""

import math

from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import distinct, grid, real


def convolution_shapes(draw, axes):
    """The shapes of an input and a weight, and the options."""
    taps = tuple(draw.pick(1, 2, 3, 3, 3, 5) for _ in range(axes))
    stride, dilation = (tuple(draw.pick(1, 1, 1, 2, 3) for _ in taps) for _ in range(2))
    padding = tuple(draw.pick(0, 0, 1, 2, 4) for _ in taps)
    groups = 1
    kind = draw.pick("any", "any", "any", "grouped", "depthwise", "few outputs", "many places")
    kind = "deep and many" if draw.chance(0.01) else kind
    if kind == "depthwise":
        groups, inputs, outputs = draw.size(70, 2), 1, 1
        places = draw.budget // (4 * groups)
    elif kind == "few outputs":  # the depth is then shared among tasks
        taps = tuple(min(size, 3) for size in taps)
        inputs = draw.size(700, 64)
        outputs, places = draw.size(min(250_000 // (inputs * math.prod(taps)), 700), 24), 6
    elif kind == "deep and many":  # the rows are then taken in blocks
        taps, stride = (3,) * axes, (1,) * axes
        inputs, outputs, places, draw.budget = 520 // 3**axes + 1, draw.size(8), 2000, 200_000
    elif kind == "many places":  # the weight's gradient is then deep
        inputs, outputs, places = draw.integer(1, 4), draw.size(24), draw.budget // 24
    else:
        groups = draw.integer(2, 4) if kind == "grouped" else 1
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
