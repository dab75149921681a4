"""Activations, losses and layers that are made of other ops."""

import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, constant, distinct, grid, integers, nonzero, positive, real
from .layers import layer_case

REDUCTIONS = "mean", "sum", "none"


def off_the_kinks(shape):
    """From -8 to 8, and never a whole number."""
    return grid(shape, step=2.0, offset=0.375)


@entry("elu")
def elu(draw, name):
    return Case(hg.elu, functional.elu, [distinct(draw.shape())], {"alpha": 0.7})


@entry("nn.ELU nn.Hardswish nn.Mish nn.ReLU6 nn.PReLU nn.Dropout2d")
def activation_layer(draw, name):
    shape = draw.sizes(4, min(draw.budget, 1000))
    arguments = [draw.pick(1, shape[1])] if name == "nn.PReLU" else []
    return layer_case(draw, name, [off_the_kinks(shape)], *arguments, unit=4)


def either(draw, name, operands, **options):
    if name.startswith("nn."):
        return layer_case(draw, name, operands, **options)
    return Case(getattr(hg, name), getattr(functional, name), operands, options)


@entry("l1_loss nn.L1Loss")
def l1_loss(draw, name):
    shape = draw.shape(may_be_empty=False)
    return either(
        draw, name, [grid(shape), grid(shape, offset=0.125)], reduction=draw.pick(*REDUCTIONS)
    )


@entry("kl_div nn.KLDivLoss")
def kl_div(draw, name):
    shape, options = draw.shape(1, may_be_empty=False), {"log_target": draw.chance()}
    reduction = draw.pick("batchmean", "sum", "none")
    return either(
        draw, name, [real(shape, -3, -1), positive(shape)], reduction=reduction, **options
    )


@entry("nll_loss nn.NLLLoss")
def nll_loss(draw, name):
    rows, classes, *pixels = draw.sizes(draw.integer(2, 4) if name == "nn.NLLLoss" else 2)
    reduction = draw.pick(*REDUCTIONS)
    labels = Operand(lambda rng: rng.integers(0, classes, (rows, *pixels)), differentiable=False)
    operands = [real((rows, classes, *pixels), -3, 0), labels]
    if name == "nn.NLLLoss":
        return layer_case(draw, name, operands, reduction=reduction)
    options = {"reduction": reduction}
    if draw.chance(0.7):
        options["ignore_index"] = -1 if reduction == "mean" else 0
    return Case(
        lambda x, labels, weight: hg.nll_loss(x, labels, weight=weight, **options),
        lambda x, labels, weight: functional.nll_loss(x, labels, weight, **options),
        [*operands, draw.maybe(constant(positive((classes,))))],
    )


@entry("normalize cosine_similarity nn.CosineSimilarity")
def similarity(draw, name):
    shape = draw.shape(1, may_be_empty=False)
    axis, a, b = draw.axis(shape), nonzero(shape), nonzero(draw.broadcastable(shape))
    if name == "normalize":
        order = draw.pick(1, 2, 2)
        return Case(
            lambda x: hg.normalize(x, axis, ord=order),
            lambda x: functional.normalize(x, order, axis),
            [a],
            unit=8,
        )
    if name == "nn.CosineSimilarity":
        return layer_case(draw, name, [a, b], axis, unit=8)
    return Case(
        lambda a, b: hg.cosine_similarity(a, b, axis),
        lambda a, b: functional.cosine_similarity(a, b, axis),
        [a, b],
        unit=8,
    )


@entry("embedding_bag nn.EmbeddingBag", weight=2)
def embedding_bag(draw, name):
    """PyTorch's has no second derivative, so the reference pools its `embedding`."""
    (count, rows, width), mode = draw.sizes(3, min(draw.budget, 5000)), draw.pick("sum", "mean")
    count = min(count, 20 * rows)  # one row, added to itself many times, rounds all one way
    starts = sorted([0, *draw.rng.integers(0, count + 1, draw.integer(0, 6)).tolist()])
    layer = hg.nn.EmbeddingBag(rows, width, mode=mode)

    def ours(ids, weight):
        vars(layer)["weight"] = weight
        return layer(ids, starts)

    def theirs(ids, weight):
        bags = weight[ids].tensor_split(starts[1:])
        return torch.stack(
            [bag.sum(0) / (max(len(bag), 1) if mode == "mean" else 1) for bag in bags]
        )

    return Case(ours, theirs, [integers((count,), 0, rows), real((rows, width))])
