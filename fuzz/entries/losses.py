"""Losses."""

import math

import numpy as np
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, constant, grid, positive, real
from .layers import layer_case
from .reductions import rows_of_logits

REDUCTIONS = "none", "none", "sum", "mean"


@entry("softmax_cross_entropy", weight=12)
def softmax_cross_entropy(draw, name):
    def reference(logits, labels, weight, ignore_index, **options):
        soft = labels.is_floating_point()
        losses = functional.cross_entropy(
            logits.reshape(-1, classes),
            labels.reshape(-1, classes) if soft else labels.flatten().long(),
            weight,
            ignore_index=-100 if ignore_index is None else ignore_index,
            **options,
        )
        return losses.reshape(rows) if options["reduction"] == "none" else losses

    def probabilities(rng):
        chances = rng.random((*rows, classes)) + 0.01
        return chances / chances.sum(-1, keepdims=True)

    def class_numbers(rng):
        labels = rng.integers(0, min(classes, np.iinfo(dtype).max), rows, dtype)
        hidden = rng.random(rows) < (0.3 if ignored else 0)
        hidden = hidden & (
            np.arange(labels.size).reshape(rows) > 0
        )  # or a mean would be of nothing
        return np.where(hidden, np.array(ignored or 0, dtype), labels)

    def ours(x, labels, weight, **more):
        if as_images:  # the classes are the first axis in memory
            x = hg.moveaxis(hg.moveaxis(x, -1, 0).flatten().reshape((classes, *rows)), 0, -1)
        return hg.softmax_cross_entropy(x, labels, weight=weight, **more)

    *rows, classes = rows_of_logits(draw)
    as_images = draw.chance(0.3)
    soft, dtype = draw.chance(0.25), draw.pick("int64", "int64", "int32", "uint8")
    ignored = None if soft else draw.maybe(255 if dtype == "uint8" else -1)
    labels = Operand(probabilities) if soft else Operand(class_numbers, differentiable=False)
    weight = constant(positive((classes,))) if draw.chance(0.2) else None
    options = {
        "reduction": draw.pick(*REDUCTIONS),
        "ignore_index": ignored,
        "label_smoothing": draw.pick(0.0, 0.0, 0.2),
    }
    return Case(
        ours,
        reference,
        [real((*rows, classes), -4, 4), labels, weight],
        options,
        unit=4 / math.prod(rows) if options["reduction"] == "mean" else 4,  # the logits' size
    )


@entry("linear_cross_entropy", weight=4)
def linear_cross_entropy(draw, name):
    def reference(x, weight, labels, bias, ignore_index, **options):
        logits = functional.linear(x, weight, bias).reshape(-1, classes)
        ignored = -100 if ignore_index is None else ignore_index
        losses = functional.cross_entropy(logits, labels.flatten(), ignore_index=ignored, **options)
        return losses.reshape(rows) if options["reduction"] == "none" else losses

    def class_numbers(rng):
        labels = rng.integers(0, classes, math.prod(rows))
        labels[1:][rng.random(labels.size - 1) < (0.3 if ignored else 0)] = -1
        return np.full(rows, -1) if ignores_all else labels.reshape(rows)

    classes = draw.size(3000, least=512) if draw.chance(0.85) else draw.size(511)
    *rows, features = draw.sizes(draw.integer(2, 3), draw.budget // 40)
    ignored, reach = draw.maybe(-1), features**-0.5
    labels = Operand(class_numbers, differentiable=False)
    operands = [real((*rows, features)), real((classes, features), -reach, reach), labels]
    options = {
        "reduction": draw.pick(*REDUCTIONS),
        "ignore_index": ignored,
        "label_smoothing": draw.pick(0.0, 0.0, 0.2),
    }
    # PyTorch's mean over no rows is NaN.
    ignores_all = ignored and options["reduction"] != "mean" and draw.chance(0.2)
    unit = 4 / math.prod(rows) if options["reduction"] == "mean" else 4
    bias = draw.maybe(real((classes,)))
    return Case(hg.linear_cross_entropy, reference, [*operands, bias], options, unit=unit)


def binary_cross_entropy(p, target, reduction):
    """PyTorch's own has second derivatives that are 1e-12 off."""
    return functional.binary_cross_entropy_with_logits(p.logit(), target, reduction=reduction)


@entry("sigmoid_cross_entropy binary_cross_entropy mse_loss huber_loss")
def elementwise_loss(draw, name):
    shape, options = draw.shape(may_be_empty=False), {"reduction": draw.pick(*REDUCTIONS)}
    if name == "sigmoid_cross_entropy":
        theirs = functional.binary_cross_entropy_with_logits
        operands = [real(shape, -4, 4), real(shape, 0, 1)]
    elif name == "binary_cross_entropy":
        theirs = binary_cross_entropy
        operands = [real(shape, 0.05, 0.95), real(shape, 0.05, 0.95)]
    else:
        theirs, operands = getattr(functional, name), [grid(shape), grid(shape, offset=0.125)]
    if name == "huber_loss":
        options["delta"] = draw.pick(0.5, 1.0)
    unit = 1 / math.prod(shape) if options["reduction"] == "mean" else 1
    if name == "sigmoid_cross_entropy" and draw.chance():
        return Case(
            lambda x, y, weight: hg.sigmoid_cross_entropy(x, y, pos_weight=weight, **options),
            lambda x, y, weight: theirs(x, y, pos_weight=weight, **options),
            [*operands, constant(positive(shape[draw.integer(0, len(shape)) :]))],
            unit=4 * unit,
        )
    return Case(getattr(hg, name), theirs, operands, options, unit=unit)


@entry("nn.MSELoss nn.HuberLoss nn.SmoothL1Loss nn.BCELoss nn.BCEWithLogitsLoss")
def elementwise_loss_module(draw, name):
    shape, options = draw.shape(may_be_empty=False), {"reduction": draw.pick(*REDUCTIONS)}
    unit = 1 / math.prod(shape) if options["reduction"] == "mean" else 1
    if name == "nn.BCELoss":
        operands = [real(shape, 0.05, 0.95), real(shape, 0.05, 0.95)]
        return Case(
            hg.nn.BCELoss(**options),
            lambda p, target: binary_cross_entropy(p, target, **options),
            operands,
            unit=unit,
        )
    operands = [grid(shape), grid(shape, offset=0.125)]
    if name == "nn.BCEWithLogitsLoss":
        operands = [real(shape, -4, 4), real(shape, 0, 1)]
    elif name != "nn.MSELoss":
        options["delta" if name == "nn.HuberLoss" else "beta"] = draw.pick(0.5, 1.0)
    return layer_case(draw, name, operands, unit=unit, **options)


@entry("nn.CrossEntropyLoss")
def cross_entropy_module(draw, name):
    batch, classes, *rest = shape = draw.sizes(draw.integer(2, 4))
    labels = Operand(lambda rng: rng.integers(0, classes, (batch, *rest)), differentiable=False)
    if draw.chance(0.3):
        labels = real(shape, 0, 2 / classes)
    options = {"reduction": draw.pick(*REDUCTIONS), "label_smoothing": draw.pick(0.0, 0.2)}
    unit = 4 / math.prod((batch, *rest)) if options["reduction"] == "mean" else 4
    return layer_case(draw, name, [real(shape, -4, 4), labels], unit=unit, **options)
