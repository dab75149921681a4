"""Layers, forward and backward, beside PyTorch's. Images have their channels last in both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from ..harness.timing import Case
from .data import integers, normal

IMAGES, ROWS = (16, 64, 32, 32), (1000, 1000)


class Recipe(NamedTuple):
    shapes: list  # of the operands that gradients are taken by
    ours: Callable  # of the library's namespace of functions, and the operands
    theirs: Callable


LAYERS = {}


def layer(name, shapes, ours, theirs=None):
    LAYERS[name] = Recipe(shapes, ours, theirs or ours)


def _rope_in_torch(f, x):
    import torch

    angles = torch.arange(256.0)[:, None] * 1e4 ** -(torch.arange(32) / 32)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _reflected_in_torch(f, x, weight):
    return f.conv2d(f.pad(x, (1, 1, 1, 1), "reflect"), weight)


def _spectrogram_in_torch(f, x):
    import torch

    return torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2


def _as_torch(array):
    import torch

    return torch.from_numpy(array)


@cache
def _module(f, name):
    """A module of the library whose functions are `f`."""
    return getattr(import_module(f.__name__.partition(".")[0]).nn, name)()


CLASS_WEIGHT = np.linspace(0.5, 2, 21, dtype=np.float32)
PIXEL_LABELS = np.random.default_rng(0).integers(0, 21, (4, 96, 96))
POS_WEIGHT = np.linspace(1, 3, 1000, dtype=np.float32)
LABELS, DISTINCT = integers(1000, 1, 1000), np.arange(0, 1000, 2)
layer(
    "conv_transpose1d",
    [(16, 64, 512), (64, 64, 4)],
    lambda f, x, w: f.conv_transpose1d(x, w, stride=2, padding=1),
)
layer(
    "conv_transpose2d",
    [IMAGES, (64, 32, 4, 4)],
    lambda f, x, w: f.conv_transpose2d(x, w, stride=2, padding=1),
)
layer("conv3d", [(2, 32, 16, 24, 24), (32, 32, 3, 3, 3)], lambda f, x, w: f.conv3d(x, w, padding=1))
layer(
    "padding_mode",
    [IMAGES, (64, 64, 3, 3)],
    lambda f, x, w: f.conv2d(x, w, padding=1, padding_mode="reflect"),
    _reflected_in_torch,
)
layer("interpolate_nearest", [IMAGES], lambda f, x: f.interpolate(x, scale_factor=2))
layer(
    "interpolate_bilinear", [IMAGES], lambda f, x: f.interpolate(x, scale_factor=2, mode="bilinear")
)
layer(
    "interpolate_linear",
    [(16, 64, 512)],
    lambda f, x: f.interpolate(x, scale_factor=2, mode="linear"),
)
layer("group_norm", [IMAGES, (64,), (64,)], lambda f, x, w, b: f.group_norm(x, 8, w, b))
layer(
    "group_norm_of_sequences",
    [(16, 64, 1024), (64,), (64,)],
    lambda f, x, w, b: f.group_norm(x, 8, w, b),
)
layer("adaptive_avg_pool2d", [IMAGES], lambda f, x: f.adaptive_avg_pool2d(x, 7))
layer("max_pool1d", [(16, 64, 1024)], lambda f, x: f.max_pool1d(x, 2))
layer("avg_pool1d", [(16, 64, 1024)], lambda f, x: f.avg_pool1d(x, 2))
layer("ceil_mode", [IMAGES], lambda f, x: f.max_pool2d(x, 3, stride=2, ceil_mode=True))
layer("elu", [ROWS], lambda f, x: f.elu(x))
layer("hardswish", [ROWS], lambda f, x: f.hardswish(x))
layer("mish", [ROWS], lambda f, x: f.mish(x))
layer("l1_loss", [ROWS, ROWS], lambda f, a, b: f.l1_loss(a, b))
layer(
    "kl_div", [ROWS, ROWS], lambda f, a, b: f.kl_div(a, b, reduction="batchmean", log_target=True)
)
layer(
    "nll_loss",
    [ROWS],
    lambda f, x: f.nll_loss(x, LABELS),
    lambda f, x: f.nll_loss(x, _as_torch(LABELS)),
)
ALIGNED = integers((32, 80), 1, 31) + 1, np.full(32, 400), np.full(32, 80)
layer(
    "ctc_loss",
    [(32, 400, 32)],
    lambda f, x: f.ctc_loss(f.log_softmax(x), *ALIGNED),
    lambda f, x: f.ctc_loss(f.log_softmax(x, -1).transpose(0, 1), *map(_as_torch, ALIGNED)),
)
layer("spectrogram", [(16, 48000)], lambda f, x: f.spectrogram(x, 400, 160), _spectrogram_in_torch)
for loss in "MSELoss", "HuberLoss", "SmoothL1Loss", "BCEWithLogitsLoss":
    layer(loss, [ROWS, ROWS], lambda f, a, b, loss=loss: _module(f, loss)(a, b))
layer("BCELoss", [ROWS, ROWS], lambda f, a, b: _module(f, "BCELoss")(f.sigmoid(a), f.sigmoid(b)))
layer(
    "pos_weight",
    [ROWS, ROWS],
    lambda f, a, b: f.sigmoid_cross_entropy(a, b, pos_weight=POS_WEIGHT),
    lambda f, a, b: f.binary_cross_entropy_with_logits(a, b, pos_weight=_as_torch(POS_WEIGHT)),
)
layer(
    "CrossEntropyLoss",
    [(4, 21, 96, 96)],
    lambda f, x: _module(f, "CrossEntropyLoss")(x, PIXEL_LABELS),
    lambda f, x: _module(f, "CrossEntropyLoss")(x, _as_torch(PIXEL_LABELS)),
)
layer(
    "weighted_cross_entropy",
    [(4, 21, 96, 96)],
    lambda f, x: f.softmax_cross_entropy(
        f.moveaxis(x, 1, -1), PIXEL_LABELS, weight=CLASS_WEIGHT, label_smoothing=0.1
    ),
    lambda f, x: f.cross_entropy(
        x, _as_torch(PIXEL_LABELS), _as_torch(CLASS_WEIGHT), label_smoothing=0.1
    ),
)
layer("cosine_similarity", [ROWS, ROWS], lambda f, a, b: f.cosine_similarity(a, b))
layer("normalize", [ROWS], lambda f, x: f.normalize(x))
layer("rope", [(8, 8, 256, 64)], lambda f, x: f.rope(x, f.arange(256)), _rope_in_torch)
layer(
    "at_set",
    [ROWS, (500, 1000)],
    lambda f, x, rows: x.at[DISTINCT].set(rows),
    lambda f, x, rows: x.index_copy(0, _as_torch(DISTINCT), rows),
)
layer(
    "at_add",
    [ROWS, ROWS],
    lambda f, x, rows: x.at[LABELS].add(rows),
    lambda f, x, rows: x.index_add(0, _as_torch(LABELS), rows),
)


def _operand(shape, seed):
    if len(shape) < 4 or shape == (8, 8, 256, 64):
        return normal(shape, seed)
    return np.moveaxis(normal((shape[0], *shape[2:], shape[1]), seed), -1, 1)


@dataclass(frozen=True)
class Layer(Case):
    name: str
    tolerance = 1e-3

    def prepare(self, library):
        shapes, ours, theirs = LAYERS[self.name]
        first, *others = shapes
        arrays = [_operand(first, 1), *(normal(x, seed) for seed, x in enumerate(others, start=2))]
        return (
            self._in_torch(theirs, arrays) if library == "torch" else self._in_hotgrad(ours, arrays)
        )

    def _in_hotgrad(self, function, arrays):
        import hotgrad as hg

        operands = list(map(hg.asarray, arrays))
        upstream = hg.asarray(_operand(function(hg, *operands).shape, 9))

        def work():
            result, pull_back = hg.vjp(lambda *given: function(hg, *given), *operands)
            return result, *pull_back(upstream)

        return work

    def _in_torch(self, function, arrays):
        import torch
        from torch.nn import functional

        operands = [torch.from_numpy(array).requires_grad_() for array in arrays]
        upstream = torch.tensor(_operand(tuple(function(functional, *operands).shape), 9))

        def work():
            result = function(functional, *operands)
            return result.detach(), *torch.autograd.grad(result, operands, upstream)

        return work
