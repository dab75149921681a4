"""Operands by name and size. A function that is timed asks for them by its parameters' names."""

import inspect
from typing import NamedTuple

import numpy as np

from .data import integers, normal


class Size(NamedTuple):
    rows: int
    columns: int
    order: int = 0  # of a square matrix
    images: tuple = ()  # batch, channels, height, width
    volumes: tuple = ()
    sequences: tuple = ()  # batch, length, features

    @property
    def shape(self):
        return self.rows, self.columns

    @property
    def channels(self):
        return self.images[1]

    @property
    def features(self):
        return self.sequences[2]


MILLION = Size(1000, 1000)
# Odd sizes, for which nothing has been tuned.
SIZES = {
    "small": Size(37, 53, 13, (3, 6, 11, 13), (2, 6, 5, 7, 5), (3, 11, 24)),
    "large": Size(911, 1103, 301, (13, 38, 45, 47), (3, 19, 23, 27, 29), (21, 197, 240)),
}


def _chances(shape, seed):
    return 1 / (1 + np.exp(normal(shape, seed)))


def _matrix(order, left_seed, right_seed):
    """With singular values from 1/2 to 2, far enough apart for their vectors to be compared."""
    left, right = (
        np.linalg.qr(normal((order, order), x, float)).Q for x in (left_seed, right_seed)
    )
    return ((left * np.geomspace(0.5, 2, order)) @ right.T).astype("float32")


def _heads(n, seed):
    batch, length, features = n.sequences
    return normal((batch, 3, length, features // 3), seed)


# Gradients are taken by these.
DIFFERENTIABLE = {
    "x": lambda n: normal(n.shape, 1),
    "y": lambda n: normal(n.shape, 2),
    "row": lambda n: normal(n.columns, 3),
    "column": lambda n: normal(n.rows, 11),
    "positive": lambda n: np.abs(normal(n.shape, 4)) + 0.1,
    "above_one": lambda n: np.abs(normal(n.shape, 4)) + 1.1,
    "near_one": lambda n: 1 + normal(n.shape, 5) / 1e3,
    "chances": lambda n: _chances(n.shape, 6),
    "distinct": lambda n: (_shuffled(n.rows * n.columns) / n.columns).reshape(n.shape),
    "triples": lambda n: normal((n.rows * n.columns // 3, 3), 12),
    "square": lambda n: _matrix(n.order, 13, 14),
    "symmetric": lambda n: _matrix(n.order, 13, 13),
    "sides": lambda n: normal((n.order, 7), 15),
    "experts": lambda n: normal((5, n.columns, 29), 16),
    "signals": lambda n: normal((*n.images[:2], n.images[2] * n.images[3]), 17),
    "images": lambda n: normal(n.images, 18),
    "volumes": lambda n: normal(n.volumes, 19),
    "sequences": lambda n: normal(n.sequences, 20),
    "memory": lambda n: normal(n.sequences, 21),
    "queries": lambda n: _heads(n, 22),
    "keys": lambda n: _heads(n, 23),
    "values": lambda n: _heads(n, 24),
}
OPERANDS = DIFFERENTIABLE | {
    "n": lambda n: n,
    "targets": lambda n: _chances(n.shape, 25),
    "p": lambda n: normal(n.shape, 7) > 0,
    "q": lambda n: normal(n.shape, 8) > 0,
    "true": lambda n: np.ones(n.shape, bool),  # so that `all` cannot stop early
    "false": lambda n: np.zeros(n.shape, bool),
    "rows": lambda n: integers(n.rows, 9, n.rows),
    "columns": lambda n: integers(n.shape, 10, n.columns),
    "labels": lambda n: integers(n.rows, 26, n.columns),
    "bags": lambda n: integers((n.rows, 7), 27, n.rows),
    "transcripts": lambda n: (
        integers((n.sequences[0], n.sequences[1] // 4), 28, n.features - 1) + 1
    ),
    "frames": lambda n: n.sequences[1] - np.arange(n.sequences[0]),
    "ends": lambda n: np.arange(1, 6) * n.rows // 5,
}


def _shuffled(count):
    return np.random.default_rng(0).permutation(count).astype("float32")


def wanted_by(function):
    """The names of the operands of a function whose first parameter is a library."""
    return getattr(function, "operands", None) or [*inspect.signature(function).parameters][1:]


def make_operand(name, size, module):
    value = OPERANDS[name](size)
    return getattr(module, "tensor", np.asarray)(value) if isinstance(value, np.ndarray) else value
