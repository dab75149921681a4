"""Losses."""

import numpy as np
from scipy import special

from .record import Bad, Call, Operand, Row, between, fixed, index, positive, real

REDUCE = {"none": lambda x: x, "sum": np.sum, "mean": lambda x: x.sum() / max(x.size, 1)}


def softmax_cross_entropy(
    logits, labels, reduction="mean", ignore_index=None, label_smoothing=0.0, weight=None
):
    classes = logits.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    if labels.dtype.kind == "f":
        targets, kept, total = labels, 1, np.prod(logits.shape[:-1])
    else:
        targets = labels[..., None] == np.arange(classes)
        kept = labels != ignore_index
        total = np.sum(kept * (targets @ weight))
    targets = (1 - label_smoothing) * targets + label_smoothing / classes
    log_probabilities = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    rows = kept * -np.sum(weight * targets * log_probabilities, axis=-1)
    return rows.sum() / (total or 1) if reduction == "mean" else REDUCE[reduction](rows)


def linear_cross_entropy(x, weight, labels, bias=0, **options):
    return softmax_cross_entropy(x @ weight.T + bias, labels, **options)


def head(classes, features):
    """A weight that keeps the logits near 1."""
    return between(-(features**-0.5), features**-0.5)(classes, features)


def probabilities(*shape):
    return Operand(shape, lambda rng, shape: rng.dirichlet(np.ones(shape[-1]), shape[:-1]))


def elementwise_loss(name, formula, target=real, more=(), given=real, bad=()):
    def reference(prediction, target, reduction="mean", **options):
        return REDUCE[reduction](formula(prediction, target, **options))

    samples = [Call(given(3, 5), target(3, 5), reduction=reduction) for reduction in REDUCE]
    samples += [Call(given(), target()), Call(given(0, 2), target(0, 2)), *more]
    bad = [
        *bad,
        Bad(Call(given(3, 1), target(3)), ValueError, r"\(3, 1\).*\(3,\)"),
        Bad(Call(given(3), target(3), reduction="average"), ValueError, "average"),
    ]
    return Row(name, reference, samples, bad, large=[Call(given(301, 257), target(301, 257))])


def nll_loss(log_probs, labels, reduction="mean", ignore_index=None, weight=None):
    hits = (labels[..., None] == np.arange(log_probs.shape[-1])) & (labels != ignore_index)[
        ..., None
    ]
    factors = hits * (1 if weight is None else weight)
    rows = -np.sum(factors * log_probs, -1)
    return rows.sum() / (factors.sum() or 1) if reduction == "mean" else REDUCE[reduction](rows)


def divergence(log_probs, target, log_target=False):
    target = np.exp(target) if log_target else target
    return special.xlogy(target, target) - target * log_probs


def normalize(x, axis=-1, ord=2, eps=1e-12):
    return x / np.maximum(np.linalg.norm(x, ord, axis, keepdims=True), eps)


def cosine_similarity(a, b, axis=-1, eps=1e-8):
    a, b = (normalize(x, axis, eps=eps) for x in np.broadcast_arrays(a, b))
    return np.sum(a * b, axis)


ROWS = [
    elementwise_loss("l1_loss", lambda a, b: np.abs(a - b)),
    elementwise_loss(
        "kl_div",
        divergence,
        positive,
        [Call(real(2, 3), real(2, 3), log_target=True), Call(real(3), fixed([0, 0.25, 0.75]))],
    ),
    Row(
        "nll_loss",
        nll_loss,
        [
            Call(real(5, 4), index(4, 5)),
            Call(real(2, 3, 4), index(4, 2, 3), reduction="none", ignore_index=1),
            Call(
                real(6, 4),
                fixed([0, -100, 3, 3, 1, -100], "int64"),
                ignore_index=-100,
                weight=positive(4),
            ),
            Call(real(0, 4), index(4, 0)),
            Call(real(4), fixed(2, "int64"), weight=positive(4)),
            Call(real(3, 2, 2, 4), index(4, 3, 2, 2), ignore_index=0),
        ],
        [
            Bad(Call(real(1, 4), fixed([-1], "int64")), IndexError, "-1"),
            Bad(Call(real(2, 4), fixed([9, 4], "int64"), ignore_index=9), IndexError, "index 4"),
            Bad(Call(real(2, 4), index(4, 3)), ValueError, r"\(3,\)"),
        ],
        large=[Call(real(7, 9001, 3), index(3, 7, 9001), reduction="none", ignore_index=1)],
    ),
    Row(
        "normalize",
        normalize,
        [Call(real(3, 5)), Call(real(3, 5), 0, ord=1), Call(fixed([[0, 0], [3, 4]]))],
        [Bad(Call(real(3), 1), (ValueError, IndexError), "1")],
    ),
    Row(
        "cosine_similarity",
        cosine_similarity,
        [
            Call(real(3, 5), real(3, 5)),
            Call(real(4, 2, 1), real(4, 1, 3), 0),
            Call(fixed([0, 0]), fixed([1, 2])),
        ],
        [Bad(Call(real(3), real(4)), ValueError, r"\(4,\)")],
    ),
    Row(
        "softmax_cross_entropy",
        softmax_cross_entropy,
        [
            *(Call(real(4, 5), index(5, 4), reduction=reduction) for reduction in REDUCE),
            Call(real(2, 3, 37), index(37, 2, 3, dtype="int32"), reduction="none"),
            Call(real(5), index(5)),
            Call(real(0, 3), index(3, 0)),
            Call(real(9, 3), index(3, 9, low=-1), ignore_index=-1, label_smoothing=0.2),
            Call(real(2, 3), fixed([1, 1], "int64"), ignore_index=1),
            Call(real(6, 4), index(4, 6), weight=positive(4)),
            Call(real(9, 4), index(4, 9), weight=positive(4), ignore_index=2, label_smoothing=0.1),
            Call(real(3, 37), index(37, 3), weight=positive(37), label_smoothing=0.3),
            Call(real(4, 5), probabilities(4, 5)),
            Call(real(4, 5), probabilities(4, 5), label_smoothing=0.3, reduction="none"),
            Call(real(2, 19, 3), probabilities(2, 19, 3), label_smoothing=0.3),
            Call(real(4, 5), probabilities(4, 5), weight=positive(5)),
        ],
        [
            Bad(Call(real(2, 3), fixed([0, 3], "int64")), ValueError, "3"),
            Bad(Call(real(2, 3), fixed([-1, 0], "int64")), ValueError, "-1"),
            Bad(Call(real(2, 3), fixed([0, 3], "int64"), weight=real(3)), ValueError, "3"),
            Bad(Call(real(2, 3), index(3, 3)), ValueError, r"\(3,\)"),
            Bad(Call(real(2, 0), index(1, 2))),
            Bad(Call(real(2, 3), index(3, 2), reduction="average"), ValueError, "average"),
            Bad(Call(real(2, 3), index(3, 2), label_smoothing=1.5), ValueError, "1.5"),
            Bad(Call(real(2, 3), index(3, 2), weight=real(2)), ValueError, r"\(2,\)"),
        ],
        large=[Call(real(301, 257), index(257, 301))],
    ),
    Row(
        "linear_cross_entropy",
        linear_cross_entropy,
        [  # the kernel takes over from 512 classes
            *(
                Call(real(4, 3), head(515, 3), index(515, 4), real(515), reduction=reduction)
                for reduction in REDUCE
            ),
            Call(real(2, 3, 2), head(512, 2), index(512, 2, 3, dtype="int32"), reduction="none"),
            Call(real(3), head(513, 3), index(200, dtype="uint8")),
            Call(
                real(9, 2), head(520, 2), index(2, 9, low=-1), ignore_index=-1, label_smoothing=0.2
            ),
            Call(real(2, 3), head(512, 3), fixed([1, 1], "int64"), real(512), ignore_index=1),
            Call(real(0, 3), head(512, 3), index(3, 0)),
            Call(real(6, 3), head(5, 3), index(5, 6), real(5), ignore_index=2),
        ],
        [
            Bad(Call(real(2, 3), real(512, 3), fixed([0, 512], "int64")), ValueError, "512"),
            Bad(Call(real(2, 3), real(512, 3), fixed([-1, 0], "int64")), ValueError, "-1"),
            Bad(Call(real(2, 3), real(512, 4), index(3, 2)), ValueError, r"\(512, 4\)"),
            Bad(Call(real(2, 3), real(0, 3), index(3, 2)), ValueError, "no classes"),
            Bad(Call(real(2, 3), real(5, 3), index(3, 3)), ValueError, r"\(3,\)"),
            Bad(Call(real(2, 3), real(5, 3), real(2)), TypeError, "integers"),
            Bad(Call(real(2, 3), real(5, 3), index(3, 2), real(4)), ValueError, r"\(4,\)"),
            Bad(Call(real(2, 3), real(5, 3), index(3, 2), reduction="all"), ValueError, "all"),
            Bad(Call(real(2, 3), real(5, 3), index(3, 2), label_smoothing=2), ValueError, "2"),
        ],
        large=[Call(real(530, 37), head(2100, 37), index(2100, 530), real(2100))],
    ),
    elementwise_loss(
        "sigmoid_cross_entropy",
        lambda x, t, pos_weight=1: (
            -pos_weight * t * special.log_expit(x) - (1 - t) * special.log_expit(-x)
        ),
        target=between(0, 1),
        more=[
            Call(fixed([-1e4, 1e4, -1e4, 0]), fixed([0, 1, 1, 1]), reduction="none"),
            Call(real(3, 5), between(0, 1)(3, 5), pos_weight=positive(5)),
            Call(fixed([0, -2]), fixed([0.25, 1]), pos_weight=positive(), reduction="none"),
        ],
        bad=[Bad(Call(real(3, 1), real(3, 1), pos_weight=real(3)), ValueError, "pos_weight")],
    ),
    elementwise_loss(
        "binary_cross_entropy",
        lambda p, t: -t * np.log(p) - (1 - t) * np.log1p(-p),
        given=between(0.05, 0.95),
        target=between(0.05, 0.95),
        bad=[
            Bad(Call(fixed([0.5, 3.0]), fixed([0.0, 1.0])), ValueError, "probability.*3"),
            Bad(Call(fixed([0.5, 0.5]), fixed([0.0, 255.0])), ValueError, "target.*255"),
        ],
    ),
    elementwise_loss("mse_loss", lambda x, t: (x - t) ** 2),
    elementwise_loss(
        "huber_loss",
        lambda x, t, delta=1.0: special.huber(delta, x - t),
        more=[Call(real(3, 5), real(3, 5), delta=0.4)],
    ),
]
