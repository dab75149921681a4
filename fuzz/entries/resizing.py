"""Resizing, group normalisation, and the convolutions and poolings that are not two-dimensional."""

import math

import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, distinct, real, spread
from .images import convolution_shapes
from .layers import layer_case

MODES = "reflect", "replicate", "circular"


def transposed_shapes(draw, axes):
    x, (outputs, inputs, *taps), options = convolution_shapes(draw, axes)
    meta = (torch.empty(shape, device="meta") for shape in (x, (outputs, inputs, *taps)))
    small = getattr(functional, f"conv{axes}d")(*meta, **options).shape
    extras = [
        draw.integer(0, max(pair) - 1)
        for pair in zip(options["stride"], options["dilation"], strict=True)
    ]
    margins = [
        min(each, (size - 1) // 2) for each, size in zip(options["padding"], taps, strict=True)
    ]
    return (
        (max(x[0], 1), *small[1:]),
        (outputs, inputs, *taps),
        options | {"output_padding": extras, "padding": margins},
    )


@entry("conv_transpose1d nn.ConvTranspose1d nn.ConvTranspose2d")
@entry("conv_transpose2d", weight=4)
def transposed_convolution(draw, name):
    x, weight, options = transposed_shapes(draw, int(name[-2]))
    outputs = weight[1] * options["groups"]
    if name.startswith("nn."):
        return layer_case(draw, name, [real(x, -1, 1)], x[1], outputs, weight[2:], **options)
    operands = [real(x, -1, 1), real(weight, -1, 1), draw.maybe(real((outputs,)))]
    return Case(getattr(hg, name), getattr(functional, name), operands, options)


@entry("generator_layer", weight=2)
def generator_layer(draw, name):
    """A GAN's first layer starts from one pixel, and its last makes a few channels."""
    batch, inputs, *sides = draw.sizes(4, max(draw.budget // 100, 1))
    strides = draw.integer(1, 3), draw.integer(2, 3)
    window, is_first = [stride * draw.integer(1, 3) for stride in strides], draw.chance(0.4)
    x = real((batch, inputs, *((1, 1) if is_first else sides)), -1, 1)
    padding = [0 if is_first else draw.integer(0, (size - 1) // 2) for size in window]
    operands = [x, real((inputs, draw.integer(1, 8), *window), -1, 1)]
    options = {"stride": strides, "padding": padding}
    return Case(hg.conv_transpose2d, functional.conv_transpose2d, operands, options)


@entry("conv3d nn.Conv3d", weight=2)
def volume_convolution(draw, name):
    taps, stride, dilation, padding = (
        tuple(draw.integer(1, most) for _ in range(3)) for most in (3, 2, 2, 2)
    )
    batch, inputs, outputs, *room = draw.sizes(6, max(draw.budget // 100, 1))
    groups, sides = draw.pick(1, 1, 2), [side + 4 for side in room]
    x, options = (
        real((batch, groups * inputs, *sides), -1, 1),
        {"stride": stride, "dilation": dilation},
    )
    options |= {"padding": [each - 1 for each in padding], "groups": groups}
    if name == "conv3d":
        return Case(
            hg.conv3d,
            functional.conv3d,
            [x, real((groups * outputs, inputs, *taps), -1, 1)],
            options,
        )
    return layer_case(
        draw,
        name,
        [x],
        groups * inputs,
        groups * outputs,
        taps,
        padding_mode=draw.pick(*MODES),
        **options,
    )


@entry("padding_mode", weight=2)
def padding_mode(draw, name):
    axes, (batch, inputs, outputs, side) = draw.integer(1, 2), draw.sizes(4, draw.budget // 20)
    x, padding = real((batch, inputs, *[min(side, 30) + 3] * axes)), draw.pick(1, 2, "same")
    options = {"padding": padding, "padding_mode": draw.pick(*MODES)}
    return layer_case(draw, f"Conv{axes}d", [x], inputs, outputs, draw.integer(1, 4), **options)


@entry("max_pool1d avg_pool1d nn.MaxPool1d nn.AvgPool1d")
@entry("partial_windows", weight=3)
def pooling(draw, name):
    name = draw.pick("max_pool2d", "avg_pool2d") if name == "partial_windows" else name
    size, (batch, channels, *sides) = (
        draw.integer(1, 4),
        draw.sizes(2 + int(name[-2]), draw.budget // 4),
    )
    x = distinct((batch, channels, *(side + size - 1 for side in sides)))
    options = {
        "stride": draw.integer(1, 4),
        "padding": draw.integer(0, size // 2),
        "ceil_mode": draw.chance(0.7),
    }
    if name.startswith("nn."):
        return layer_case(draw, name, [x], size, **options)

    def reference(x, **options):
        return getattr(functional, name)(x, size, **options)

    return Case(lambda x, **options: getattr(hg, name)(x, size, **options), reference, [x], options)


@entry("interpolate", weight=5)
@entry("nn.Upsample")
def interpolate(draw, name):
    axes = draw.pick(1, 2, 2)
    shape = draw.sizes(2 + axes, draw.budget // 8)
    shape = *shape[:2], *(min(side, 60) for side in shape[2:])
    options = {"mode": draw.pick("nearest", "linear" if axes == 1 else "bilinear")}
    if options["mode"] != "nearest":
        options["align_corners"] = draw.chance()
    if draw.chance():
        options["size"] = tuple(draw.size(3 * side) for side in shape[2:])
    else:
        options["scale_factor"] = draw.pick(2.0, 3.0, 1.5, 2.25 if min(shape[2:]) < 2 else 0.5)
    if options["mode"] == "nearest" and "size" in options:
        # PyTorch's float64 gradient and its values disagree where a quotient is nearly whole.
        options["size"] = tuple(2 ** round(math.log2(size)) for size in options["size"])
    if options["mode"] == "nearest" and options.get("scale_factor") in (1.5, 2.25):
        options["scale_factor"] = 4.0
    if name == "nn.Upsample":
        return layer_case(draw, name, [real(shape)], unit=4, **options)
    return Case(hg.interpolate, functional.interpolate, [real(shape)], options, unit=4)


@entry("adaptive_avg_pool2d nn.AdaptiveAvgPool2d", weight=2)
def adaptive_pooling(draw, name):
    shape = draw.sizes(draw.integer(3, 4))
    size = tuple(draw.size(side + 2) for side in shape[-2:])
    if name.startswith("nn."):
        return layer_case(draw, name, [real(shape)], size)
    return Case(
        lambda x: hg.adaptive_avg_pool2d(x, size),
        lambda x: functional.adaptive_avg_pool2d(x, size),
        [real(shape)],
    )


@entry("nn.AdaptiveAvgPool1d")
def adaptive_pooling_of_sequences(draw, name):
    shape = draw.sizes(draw.integer(2, 3))
    return layer_case(draw, name, [real(shape)], draw.size(shape[-1] + 2))


@entry("group_norm", weight=6)
@entry("nn.GroupNorm")
def group_norm(draw, name):
    batch, groups, size, *sides = draw.sizes(draw.integer(4, 5), draw.budget // 2)
    shape = batch, groups * size, *sides[:-1], sides[-1] + 1
    if name == "nn.GroupNorm":
        return layer_case(draw, name, [spread(shape)], groups, shape[1], eps=0.1, unit=4)

    def ours(x, weight, bias):
        if channels_last:
            x = hg.moveaxis(hg.moveaxis(x, 1, -1).flatten().reshape(batch, *shape[2:], -1), -1, 1)
        return hg.group_norm(x, groups, weight, bias, 0.1)

    def theirs(x, weight, bias):
        unit = functional.layer_norm(
            x.reshape(batch, groups, -1), [x[0].numel() // groups], eps=0.1
        )
        unit = unit.reshape(shape).movedim(1, -1)
        return (unit * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(
            -1, 1
        )

    def with_a_bright_start(rng):  # which misleads the first guess at the mean
        values = spread(shape).values(rng) / 64
        values.reshape(*shape[:2], -1)[..., :: max(math.prod(shape[2:]) // 16, 1)] += 2
        return values

    channels_last, x = draw.chance(), draw.pick(spread(shape), Operand(with_a_bright_start))
    return Case(
        ours, theirs, [x, draw.maybe(real(shape[1:2])), draw.maybe(real(shape[1:2]))], unit=4
    )


@entry("nn.InstanceNorm2d")
def instance_norm(draw, name):
    batch, channels, height, width = draw.sizes(4, draw.budget // 2)
    options = {"affine": draw.chance(), "track_running_stats": draw.chance(), "eps": 0.1}
    return layer_case(
        draw, name, [spread((batch, channels, height, width + 1))], channels, unit=4, **options
    )
