"""Resizing, group normalisation, and the convolutions and poolings that are not two-dimensional."""

import numpy as np

from .layers import affine, conv2d, layer_norm
from .record import Bad, Call, Row, fixed, real


def conv_transpose2d(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1
):
    stride, padding, extra, gap = (
        np.broadcast_to(a, 2) for a in (stride, padding, output_padding, dilation)
    )
    spans = (np.array(x.shape[-2:]) - 1) * stride + 1
    lengths = spans + gap * (np.array(weight.shape[2:]) - 1) + extra
    out = np.zeros((*x.shape[:-3], weight.shape[1] * groups, *lengths))
    for i, j in np.ndindex(weight.shape[2:]):
        parts = zip(np.split(x, groups, -3), np.split(weight[..., i, j], groups), strict=True)
        reached = out[..., i * gap[0] :, j * gap[1] :][
            ..., : spans[0] : stride[0], : spans[1] : stride[1]
        ]
        reached += np.concatenate([np.einsum("...chw,co->...ohw", a, w) for a, w in parts], -3)
    out = out[..., padding[0] : lengths[0] - padding[0], padding[1] : lengths[1] - padding[1]]
    return out if bias is None else out + bias[:, None, None]


def conv_transpose1d(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1
):
    options = (1, stride), (0, padding), (0, output_padding), (1, dilation), groups
    return conv_transpose2d(x[..., None, :], weight[:, :, None], bias, *options)[..., 0, :]


def conv3d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    stride, padding, gap = (np.broadcast_to(a, 3) for a in (stride, padding, dilation))
    x = np.pad(x, [(0, 0)] * (x.ndim - 3) + [(padding[0],) * 2, (0, 0), (0, 0)])
    taps, options = range(weight.shape[2]), (None, stride[1:], padding[1:], gap[1:], groups)
    slices = [
        sum(conv2d(x[..., at + tap * gap[0], :, :], weight[:, :, tap], *options) for tap in taps)
        for at in range(0, x.shape[-3] - gap[0] * taps[-1], stride[0])
    ]
    return np.stack(slices, -3) + (0 if bias is None else bias[:, None, None, None])


def pooling1d(name, reduce, value):
    def reference(x, size, stride=None, padding=0, ceil_mode=False):
        (size,), (padding,) = np.ravel(size), np.ravel(padding)
        (stride,), length = np.ravel(stride or size), x.shape[-1]
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(padding, padding)], constant_values=value)
        end = x.shape[-1] - size + (stride if ceil_mode else 1)
        starts = range(0, min(end, length + padding), stride)
        return np.stack([reduce(x[..., start : start + size], -1) for start in starts], -1)

    samples = [
        Call(real(2, 3, 7), 2),
        Call(real(5, 9), 3, stride=2, padding=1),
        Call(real(2, 5, 8), 3, stride=2, ceil_mode=True),
        Call(real(1, 2, 5), 2, padding=1, ceil_mode=True),
        Call(real(1, 2, 2), 3, ceil_mode=True),
    ]
    return Row(name, reference, samples, [Bad(Call(real(1, 1, 2), 3), ValueError, r"\(1, 1, 2\)")])


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=False):
    before = np.array(x.shape[2:])
    factors = np.broadcast_to(scale_factor if size is None else size / before, len(before))
    after = np.broadcast_to(before * factors if size is None else size, len(before)).astype(int)
    for axis, (old, new, factor) in enumerate(zip(before, after, factors, strict=True), start=2):
        places = np.arange(new)
        if mode == "nearest":
            x = np.take(x, (places / factor + 1e-9).astype(int), axis)
        elif new != old:
            places = (
                np.linspace(0, old - 1, new) if align_corners else (places + 0.5) / factor - 0.5
            )
            matrix = np.stack([np.interp(places, np.arange(old), unit) for unit in np.eye(old)])
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    return x


def adaptive_avg_pool2d(x, size):
    for axis, count in zip((-2, -1), np.broadcast_to(size, 2), strict=True):
        edges = np.arange(count + 1) * x.shape[axis] / count
        windows = map(np.arange, np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int))
        x = np.stack([np.take(x, window, axis).mean(axis) for window in windows], axis)
    return x


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    units = layer_norm(x.reshape(len(x), groups, -1), eps=eps).reshape(x.shape) if x.size else x
    return np.moveaxis(affine(np.moveaxis(units, 1, -1), weight, bias), -1, 1)


ROWS = [
    Row(
        "conv_transpose2d",
        conv_transpose2d,
        [
            Call(real(2, 3, 4, 3), real(3, 5, 2, 2), real(5), stride=2),
            Call(
                real(1, 4, 3, 4),
                real(4, 3, 3, 2),
                stride=(2, 3),
                padding=1,
                output_padding=1,
                groups=2,
            ),
            Call(real(2, 3, 3), real(2, 1, 3, 3), real(2), dilation=3, output_padding=2, groups=2),
            Call(real(0, 3, 2, 2), real(3, 2, 3, 3), real(2)),
        ],
        [
            Bad(Call(real(1, 3, 4, 4), real(2, 3, 3, 3)), ValueError, r"\(2, 3, 3, 3\)"),
            Bad(
                Call(real(1, 3, 4, 4), real(3, 3, 3, 3), output_padding=1), ValueError, "output_pad"
            ),
            Bad(Call(real(1, 1, 1, 1), real(1, 1, 2, 2), padding=1), ValueError, "padding"),
        ],
        large=[Call(real(3, 70, 9, 8), real(70, 33, 4, 4), real(33), stride=2, padding=1)],
    ),
    Row(
        "conv_transpose1d",
        conv_transpose1d,
        [
            Call(real(2, 3, 5), real(3, 2, 4), real(2), stride=2, padding=1),
            Call(real(2, 3), real(2, 2, 1)),
        ],
        [Bad(Call(real(2, 3, 2), real(4, 3, 3)), ValueError, r"\(4, 3, 3\)")],
    ),
    Row(
        "conv3d",
        conv3d,
        [
            Call(real(2, 2, 4, 4, 3), real(3, 2, 3, 3, 3), real(3), padding=1),
            Call(
                real(4, 7, 3, 4),
                real(2, 2, 2, 1, 2),
                stride=(2, 1, 2),
                dilation=(3, 1, 1),
                groups=2,
            ),
        ],
        [
            Bad(Call(real(1, 2, 2, 4, 4), real(3, 2, 3, 3, 3)), ValueError, r"\(1, 2, 2, 4, 4\)"),
            Bad(Call(real(1, 2, 4, 4, 4), real(3, 2, 3, 3)), ValueError, r"\(3, 2, 3, 3\)"),
        ],
    ),
    pooling1d("max_pool1d", np.max, -np.inf),
    pooling1d("avg_pool1d", np.mean, 0),
    Row(
        "interpolate",
        interpolate,
        [
            Call(real(2, 3, 3, 4), scale_factor=2),
            Call(real(1, 2, 7, 5), (3, 8)),
            Call(real(2, 19, 3, 5), (7, 2), mode="bilinear"),
            Call(real(1, 2, 4, 3), scale_factor=1.5, mode="bilinear", align_corners=True),
            Call(real(2, 3, 5), scale_factor=2.5, mode="linear"),
            Call(real(0, 3, 2, 2), 3),
            Call(real(1, 5, 5, 32), (2, 7), mode="bilinear"),
        ],
        [
            Bad(Call(real(1, 1, 2, 2)), ValueError, "either"),
            Bad(Call(real(1, 1, 2, 2), 3, mode="linear"), ValueError, r"\(1, 1, 2, 2\)"),
            Bad(Call(real(1, 1, 2, 2), 3, mode="bicubic"), ValueError, "bicubic"),
            Bad(Call(real(1, 1, 2, 2), scale_factor=0.1), ValueError, r"\(1, 1, 2, 2\)"),
            Bad(Call(real(1, 1, 2, 2), 3, align_corners=True), ValueError, "align_corners"),
        ],
        large=[Call(real(3, 70, 20, 19), scale_factor=2, mode="bilinear")],
    ),
    Row(
        "adaptive_avg_pool2d",
        adaptive_avg_pool2d,
        [Call(real(2, 3, 7, 5), (3, 2)), Call(real(3, 2, 4), 3), Call(real(2, 3, 4, 4), 1)],
        [Bad(Call(real(4, 4), 2), ValueError, r"\(4, 4\)"), Bad(Call(real(1, 4, 4), 0))],
        large=[Call(real(3, 70, 30, 29), 7)],
    ),
    Row(
        "group_norm",
        group_norm,
        [
            Call(real(2, 6, 3, 4), 3, real(6), real(6)),
            Call(real(3, 20, 7), 1, None, real(20), eps=0.1),
            Call(real(2, 8), 2, real(8)),
            Call(real(0, 4, 3), 2, real(4), real(4)),
            Call(fixed([[[1e4, 1e4 + 1, 1e4 + 2], [7, 7, 7]]]), 2),
        ],
        [
            Bad(Call(real(2, 6, 3), 4), ValueError, r"\(2, 6, 3\)"),
            Bad(Call(real(2, 6, 3), 3, real(3)), ValueError, r"\(3,\)"),
            Bad(Call(real(6), 3), ValueError, r"\(6,\)"),
        ],
        large=[Call(real(3, 40, 50, 51), 8, real(40), real(40))],
    ),
]
