"""Convolution, pooling, the norms, embedding, dropout and attention."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import hotgrad as hg

from .record import Bad, Call, Row, fixed, index, mask, positive, real


def windows(x, size, stride, padding, dilation=1, value=0.0):
    size, stride, padding, dilation = (
        np.broadcast_to(a, 2) for a in (size, stride, padding, dilation)
    )
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(p, p) for p in padding], constant_values=value)
    views = sliding_window_view(x, tuple((size - 1) * dilation + 1), (-2, -1))
    return views[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    views = windows(x, weight.shape[2:], stride, padding, dilation)
    parts = zip(np.split(views, groups, -5), np.split(weight, groups), strict=True)
    out = np.concatenate([np.einsum("...chwij,ocij->...ohw", a, w) for a, w in parts], -3)
    return out if bias is None else out + bias[:, None, None]


def conv1d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    options = (1, stride), (0, padding), (1, dilation), groups
    return conv2d(x[..., None, :], weight[:, :, None], bias, *options)[..., 0, :]


def pooling(name, reduce, value):
    def reference(x, size, stride=None, padding=0):
        return reduce(windows(x, size, stride or size, padding, value=value), (-2, -1))

    samples = [
        Call(real(2, 3, 6, 5), 2),
        Call(real(2, 19, 5, 7), 3, stride=(1, 2), padding=1),
        Call(real(3, 7, 7), (2, 1), stride=3),
        Call(real(0, 3, 4, 4), 2),
    ]
    bad = [
        Bad(Call(real(4, 4), 2), ValueError, r"\(4, 4\)"),
        Bad(Call(real(1, 1, 2, 2), 3), ValueError, r"\(1, 1, 2, 2\)"),
        Bad(Call(real(1, 1, 4, 4), 2, padding=2), ValueError, "padding"),
        Bad(Call(real(1, 1, 4, 4), 2, stride=0), ValueError, "stride"),
    ]
    return Row(name, reference, samples, bad, large=[Call(real(5, 40, 28, 27), 2)])


def affine(unit, weight, bias):
    return unit * (1 if weight is None else weight) + (0 if bias is None else bias)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    x = x - x.mean(-1, keepdims=True)
    return affine(x / np.sqrt(x.var(-1, keepdims=True) + eps), weight, bias)


def rms_norm(x, weight=None, eps=1e-5):
    return affine(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps), weight, None)


def batch_norm(x, mean=None, variance=None, weight=None, bias=None, training=False, eps=1e-5):
    x = np.moveaxis(x, 1, -1)
    if mean is None:
        rows = x.reshape(-1, x.shape[-1])
        mean, variance = rows.mean(0), rows.var(0)
    return np.moveaxis(affine((x - mean) / np.sqrt(variance + eps), weight, bias), -1, 1)


def attention(q, k, v, causal=False, mask=None, scale=None, query_offset=0):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], query_offset, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def seeded_dropout(x, p, **options):
    hg.random.seed(3)
    return hg.dropout(x, p, **options)


def embedding_bag(
    ids, weight, offsets=None, mode="mean", per_sample_weights=None, padding_idx=None
):
    rows = weight[ids] * (1 if per_sample_weights is None else per_sample_weights[..., None])
    bags = [x if offsets is None else np.split(x, offsets[1:]) for x in (rows, ids != padding_idx)]
    pool, empty = getattr(np, mode), np.zeros_like(weight[0])
    return np.stack(
        [pool(x[kept], 0) if kept.any() else empty for x, kept in zip(*bags, strict=True)]
    )


def dropout(x, p, training=True):
    """An element stays if the same draw's uniform number for it is at least p."""
    hg.random.seed(3)
    draws = hg.random.uniform(x.shape, dtype="float32").numpy()
    return np.where(draws >= p, x / (1 - p), 0) if training else x


def heads(queries, keys, features=4, values=3, leading=(2, 3)):
    sizes = (queries, features), (keys, features), (keys, values)
    return [real(*leading, *size) for size in sizes]


ROWS = [
    Row(
        "conv2d",
        conv2d,
        [
            Call(real(2, 3, 6, 5), real(4, 3, 3, 3), real(4), padding=1),
            Call(real(2, 1, 7, 8), real(19, 1, 3, 2), stride=(2, 3), padding=(0, 3)),
            Call(real(1, 4, 9, 8), real(6, 2, 2, 3), real(6), dilation=2, stride=2, groups=2),
            Call(real(2, 5, 5, 6), real(5, 1, 3, 3), real(5), groups=5, padding=1, stride=(1, 2)),
            Call(real(1, 2, 9, 9), real(4, 1, 3, 3), groups=2, dilation=(2, 3), stride=(3, 2)),
            Call(real(3, 4, 5), real(2, 3, 1, 1), stride=2),
            Call(real(0, 3, 4, 4), real(2, 3, 3, 3), real(2)),
        ],
        [
            Bad(Call(real(1, 3, 4, 4), real(2, 2, 3, 3)), ValueError, r"\(2, 2, 3, 3\)"),
            Bad(Call(real(1, 3, 2, 2), real(2, 3, 3, 3)), ValueError, r"\(1, 3, 2, 2\)"),
            Bad(Call(real(1, 3, 4, 4), real(2, 3, 3)), ValueError, r"\(2, 3, 3\)"),
            Bad(Call(real(1, 3, 4, 4), real(2, 3, 3, 3), real(3)), ValueError, r"\(3,\)"),
            Bad(Call(real(1, 3, 4, 4), real(2, 3, 3, 3), padding=-1), ValueError, "-1"),
        ],
        large=[Call(real(3, 70, 13, 12), real(67, 70, 3, 3), real(67), padding=1)],
    ),
    Row(
        "conv1d",
        conv1d,
        [
            Call(real(2, 3, 9), real(4, 3, 3), real(4), stride=2, padding=2),
            Call(real(4, 9), real(2, 2, 2), dilation=3, groups=2),
        ],
        [Bad(Call(real(2, 3, 2), real(4, 3, 3)), ValueError, r"\(2, 3, 2\)")],
    ),
    pooling("max_pool2d", np.max, -np.inf),
    pooling("avg_pool2d", np.mean, 0),
    Row(
        "layer_norm",
        layer_norm,
        [
            Call(real(3, 5), real(5), real(5)),
            Call(real(2, 3, 37), None, real(37), eps=0.1),
            Call(real(4)),
            Call(real(0, 3), real(3), real(3)),
            Call(fixed([[1e4, 1e4 + 1, 1e4 + 2], [7, 7, 7]])),
        ],
        [
            Bad(Call(real(2, 3), real(2)), ValueError, r"\(2,\)"),
            Bad(Call(real())),
            Bad(Call(real(2), eps=-1)),
        ],
        large=[Call(real(301, 257), real(257), real(257)), Call(real(2, 5000))],
    ),
    Row(
        "rms_norm",
        rms_norm,
        [Call(real(3, 5), real(5)), Call(real(2, 3, 37), eps=0.1), Call(real(0, 3), real(3))],
        [Bad(Call(real(2, 3), real(2)), ValueError, r"\(2,\)")],
        large=[Call(real(301, 257), real(257))],
    ),
    Row(
        "batch_norm",
        batch_norm,
        [
            Call(real(6, 3), None, None, real(3), real(3), training=True),
            Call(real(2, 11, 3, 7), weight=real(11), eps=0.1),
            Call(real(3, 2, 5), fixed([0.5, -1]), fixed([2, 0.5]), real(2), real(2)),
            Call(real(3, 2), real(2), positive(2)),
        ],
        [
            Bad(Call(real(1, 3), training=True), ValueError, r"\(1, 3\)"),
            Bad(Call(real(4, 3), weight=real(4)), ValueError, r"\(4,\)"),
            Bad(Call(real(4, 3), real(3), real(3), training=True), TypeError, "Variables"),
        ],
        large=[Call(real(9, 21, 20, 19), weight=real(21), bias=real(21))],
    ),
    Row(
        "embedding",
        lambda ids, weight, sparse=False: weight[ids],
        [
            Call(index(4, 2, 5), real(4, 3)),
            Call(index(4, 7, dtype="int32"), real(4, 3), sparse=True),
            Call(index(4), real(4, 3)),
            Call(index(4, 0), real(4, 3)),
        ],
        [
            Bad(Call(fixed([0, 4], "int64"), real(4, 3)), IndexError, "4"),
            Bad(Call(fixed([-1], "int64"), real(4, 3)), IndexError, "-1"),
            Bad(Call(real(2), real(4, 3)), TypeError, "float32"),
            Bad(Call(index(4, 2), real(4)), ValueError, r"\(4,\)"),
        ],
        large=[Call(index(301, 900), real(301, 257))],
    ),
    Row(
        "embedding_bag",
        embedding_bag,
        [
            Call(index(4, 2, 5), real(4, 3)),
            Call(index(4, 2, 5), real(4, 3), mode="max"),
            Call(index(4, 2, 5), real(4, 9)),
            Call(index(4, 2, 0), real(4, 9)),
            Call(index(4, 7), real(4, 8), fixed([0, 2, 2], "int64"), mode="max"),
            Call(index(4, 7), real(4, 8), fixed([0, 1, 7], "int32"), padding_idx=1),
            Call(index(4, 2, 3), real(4, 8), mode="sum", per_sample_weights=real(2, 3)),
        ],
        [
            Bad(Call(fixed([[0, 4]], "int64"), real(4, 3)), IndexError, "4"),
            Bad(Call(fixed([[0, -1]], "int64"), real(4, 9)), IndexError, "-1"),
            Bad(Call(index(4, 3), real(4, 3)), ValueError, "offsets"),
            Bad(Call(index(4, 3), real(4, 3), fixed([0, 4], "int64")), ValueError, "offsets"),
            Bad(Call(index(4, 2, 3), real(4, 3), mode="min"), ValueError, "min"),
        ],
        large=[Call(index(301, 90, 10), real(301, 257), mode="sum")],
    ),
    Row(
        "dropout",
        dropout,
        [
            Call(real(3, 15), 0.3),
            Call(real(), 0.1),
            Call(real(0), 0.5),
            Call(real(4), 0.5, training=False),
        ],
        [Bad(Call(real(2), 1.5), ValueError, "1.5")],
        large=[Call(real(301, 257), 0.2)],
        op=seeded_dropout,
    ),
    Row(
        "attention",
        attention,
        [
            Call(*heads(5, 7)),
            Call(*heads(7, 5), causal=True, scale=0.3),
            Call(*heads(5, 3, leading=()), mask=mask(5, 3), causal=True),
            Call(*heads(3, 4, leading=(2, 1, 2)), mask=real(2, 1, 1, 1, 4)),
            Call(real(2, 3, 5, 4), real(2, 1, 6, 4), real(1, 6, 2)),
            Call(*heads(3, 7), causal=True, query_offset=index(5)),
            Call(*heads(4, 3), causal=True, query_offset=-2),
            Call(*heads(3, 0)),
            Call(*heads(0, 3)),
        ],
        [
            Bad(Call(real(3, 4), real(3, 5), real(3, 4)), ValueError, r"\(3, 5\)"),
            Bad(Call(*heads(3, 4), mask=index(2, 3, 4)), TypeError, "int64"),
            Bad(Call(*heads(3, 4), mask=mask(4, 3)), ValueError, r"\(4, 3\)"),
            Bad(Call(*heads(3, 4), query_offset=1), ValueError, "causal"),
            Bad(Call(*heads(3, 4), dropout=2), ValueError, "2"),
        ],
        large=[
            Call(*heads(301, 290, 19, 33), causal=True),
            Call(*heads(70, 300, 8, 8), mask=fixed(np.arange(300) > 140, "bool")),
        ],
    ),
]
