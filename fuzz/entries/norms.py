"""Layer, RMS and batch normalisation."""

import math

from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import constant, grid, positive, real, spread


def epsilon(draw, count):
    """One element has no variance, and a small epsilon would magnify its rounding errors."""
    return draw.pick(1e-5, 0.1) if count > 1 else 0.5


def or_ones(weight, x, axis):
    """PyTorch has no second derivative for a bias without a weight."""
    return x.new_ones(x.shape[axis]) if weight is None else weight


@entry("layer_norm rms_norm", weight=5)
def row_norm(draw, name):
    def reference(x, *parameters, eps):
        weight, *bias = parameters
        return getattr(functional, name)(x, x.shape[-1:], or_ones(weight, x, -1), *bias, eps=eps)

    shape = draw.shape(1, 3, may_be_empty=False)
    parameters = [draw.maybe(real(shape[-1:])) for _ in range(2 if name == "layer_norm" else 1)]
    operands, options = [spread(shape), *parameters], {"eps": epsilon(draw, shape[-1])}
    # An RMS can be small, and a variance too where a row is short.
    return Case(getattr(hg, name), reference, operands, options, unit=4 if shape[-1] < 4 else 1)


@entry("residual_row_norm", weight=2)
def residual_row_norm(draw, name):
    """A trace adds the two terms of the input's gradient in the norm's kernel."""
    shape = draw.size(40), draw.size(100, 4)
    return Case(
        lambda x, weight: x + hg.layer_norm(x, weight),
        lambda x, weight: x + functional.layer_norm(x, shape[1:], weight),
        [spread(shape), real(shape[1:])],
    )


@entry("bfloat16_norm", weight=4)
def bfloat16_norm(draw, name):
    """From bfloat16 in place, each gives the bits that it does from a float32 copy."""
    shape = batch_shape(draw, draw.integer(2, 4))
    axes = draw.axes(shape)
    function = draw.pick(
        hg.layer_norm,
        hg.rms_norm,
        lambda x: hg.batch_norm(x, training=True),
        lambda x: hg.sum(x, axes),
    )

    def differences(x):
        narrow = x.astype(hg.bfloat16)
        seed, found = function(narrow), []
        for given in (narrow, narrow.astype("float32")):
            y, pull_back = hg.vjp(function, given)
            found.append(
                [each.astype(hg.bfloat16) for each in (y, *pull_back(seed.astype(y.dtype)))]
            )
        return tuple((a - b).astype(x.dtype) for a, b in zip(*found, strict=True))

    shapes = function(hg.zeros(shape)).shape, shape
    return Case(differences, lambda x: tuple(map(x.new_zeros, shapes)), [constant(grid(shape))])


def batch_shape(draw, rank):
    """With more than one value for each channel."""
    shape = draw.sizes(rank)
    if draw.chance(0.04):  # few values, so that threads also share out the channels
        return draw.integer(150, 200), draw.integer(260, 400), *[1] * (rank - 2)
    return shape if math.prod(shape) > shape[1] else (2, *shape[1:])


@entry("batch_norm", weight=8)
def batch_norm(draw, name):
    def reference(x, mean, variance, weight, bias, **options):
        if options["training"]:  # the same result, without the error of PyTorch's long sum
            x = x - x.mean([0, *range(2, x.ndim)], keepdim=True).detach()
        return functional.batch_norm(x, mean, variance, or_ones(weight, x, 1), bias, **options)

    shape, training = batch_shape(draw, draw.integer(2, 4)), draw.chance(0.7)
    channels = shape[1:2]
    running = [None] * 2 if training else [constant(real(channels)), constant(positive(channels))]
    operands = [spread(shape), *running, draw.maybe(real(channels)), draw.maybe(real(channels))]
    options = {"training": training, "eps": draw.pick(1e-5, 0.1)}
    return Case(hg.batch_norm, reference, operands, options)


@entry("batch_norm_of_huge_values")
def batch_norm_of_huge_values(draw, name):
    """Their variance is not trusted, in either dtype. The scale is exact, and cancels."""

    def ours(x):
        scale = 2.0 ** (50 if x.dtype == "float32" else 450)
        return hg.batch_norm(x * scale, None, None, None, None, training=True)

    def reference(x):
        axes = [0, *range(2, x.ndim)]
        distances = x - x.mean(axes, keepdim=True)
        return distances / distances.square().mean(axes, keepdim=True).sqrt()

    return Case(ours, reference, [spread(batch_shape(draw, draw.integer(2, 4)))])


@entry("fused_batch_norm", weight=6)
def fused_batch_norm(draw, name):
    """A trace does a residual sum, an activation and a gate's gradient in the norm's passes."""
    shape, kind = batch_shape(draw, 4), draw.pick("plain", "plain", "residual", "gated", "gated")
    activation = draw.pick("relu", "relu6", "hardswish")
    if kind == "gated" and draw.chance(0.3):  # a large image is then summed in pieces
        shape = 1, draw.integer(2, 6), draw.integer(23, 30), draw.integer(23, 30)

    def network(ops):
        def run(x, other, weight, bias):
            if kind == "gated":
                y = ops.silu(ops.batch_norm(x, None, None, weight, bias, training=True))
                return y * ops.sigmoid(y.mean((2, 3)) + other[:, :, 0, 0])[:, :, None, None]
            # On a grid and with a variance of one, both libraries agree on where these bend.
            y = ops.batch_norm(x, *statistics(ops, x), weight, bias, eps=0.25)
            return (
                ops.relu(y + other) if kind == "residual" else getattr(ops, activation)(y) * other
            )

        return run

    def statistics(ops, x):
        if ops is hg:
            return hg.zeros(shape[1], x.dtype), hg.full(shape[1:2], 0.75, x.dtype)
        return x.new_zeros(shape[1]), x.new_full(shape[1:2], 0.75)

    x = spread(shape) if kind == "gated" else grid(shape)
    operands = [x, grid(shape), grid(shape[1:2]), grid(shape[1:2])]
    return Case(network(hg), network(functional), operands)
