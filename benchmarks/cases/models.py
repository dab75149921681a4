"""The models, each written once against hotgrad's names for the ops.

`loss(ops, weights, inputs, labels)` takes the module `hotgrad` as `ops`, or a peer's stand-in.
`weights` is a dict. A model's `flops` counts the products of a whole step and nothing else.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from .data import integers, normal


def _dense_shapes(name, inputs, outputs):
    return {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}


def _dense(ops, weights, name, x):
    weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    if hasattr(ops, "dense"):  # PyTorch is faster with one call for both
        return ops.dense(x, weight, bias)
    return ops.bias_add(x @ weight, bias)


@dataclass(frozen=True, kw_only=True)
class Model:
    batch: int
    optimizer: str = "Adam"

    @property
    def learning_rate(self):
        # Small for Adam, so that a run on one batch does not end with vanishing gradients.
        return 1e-4 if self.optimizer == "Adam" else 0.05

    def initial_weights(self):
        """Yields (name, array), one at a time so that no second copy of the model is held."""
        for seed, (name, shape) in enumerate(self.shapes().items(), start=10):
            if len(shape) == 1:
                yield name, np.full(shape, name.endswith("scale"), np.float32)
                continue
            values = normal(shape, seed)
            fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:])
            values *= 0.02 if name.endswith("table") else fan_in**-0.5
            yield name, values

    def loss(self, ops, weights, inputs, labels):
        return ops.softmax_cross_entropy(self.logits(ops, weights, inputs), labels)


@dataclass(frozen=True, kw_only=True)
class Perceptron(Model):
    widths: tuple
    activation: str = "relu"

    def shapes(self):
        layers = enumerate(itertools.pairwise(self.widths))
        return {k: v for i, sizes in layers for k, v in _dense_shapes(i, *sizes).items()}

    def data(self):
        return normal((self.batch, self.widths[0]), 1), integers(self.batch, 2, self.widths[-1])

    def logits(self, ops, weights, x):
        activation, last = getattr(ops, self.activation), len(self.widths) - 2
        for layer in range(last):
            x = activation(_dense(ops, weights, layer, x))
        return _dense(ops, weights, last, x)

    @property
    def flops(self):
        sizes = [math.prod(pair) for pair in itertools.pairwise(self.widths)]
        return 2 * self.batch * (3 * sum(sizes) - sizes[0])  # the input needs no gradient


@dataclass(frozen=True, kw_only=True)
class Recurrent(Model):
    """A GRU cell written by hand, whose last state is classified."""

    length: int
    features: int
    hidden: int
    classes: int = 10

    def shapes(self):
        return (
            _dense_shapes("input", self.features, 3 * self.hidden)
            | _dense_shapes("state", self.hidden, 3 * self.hidden)
            | _dense_shapes("head", self.hidden, self.classes)
        )

    def data(self):
        sequence = normal((self.length, self.batch, self.features), 1)
        return sequence, integers(self.batch, 2, self.classes)

    def logits(self, ops, weights, sequence):
        def cell(state, x):
            x_reset, x_keep, x_new = ops.split(_dense(ops, weights, "input", x), 3, axis=1)
            h_reset, h_keep, h_new = ops.split(_dense(ops, weights, "state", state), 3, axis=1)
            reset, keep = ops.sigmoid(x_reset + h_reset), ops.sigmoid(x_keep + h_keep)
            new = ops.tanh(x_new + reset * h_new)
            return (1 - keep) * new + keep * state

        state = ops.zeros((self.batch, self.hidden), device=getattr(sequence, "device", None))
        if hasattr(ops, "fold"):  # JAX's users write a scan
            state = ops.fold(cell, state, sequence)
        else:
            for time in range(self.length):
                state = cell(state, sequence[time])
        return _dense(ops, weights, "head", state)

    @property
    def flops(self):
        cells = self.length * 3 * self.hidden * (2 * self.features + 3 * self.hidden)
        return 2 * self.batch * (cells + 3 * self.hidden * self.classes)


@dataclass(frozen=True, kw_only=True)
class Convolutional(Model):
    """Padded convolutions, each with relu and 2x2 pooling, and then a dense layer."""

    channels: tuple
    side: int
    window: int = 3
    classes: int = 10

    @property
    def _features(self):
        return self.channels[-1] * (self.side >> len(self.channels) - 1) ** 2

    def shapes(self):
        shapes = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.channels)):
            shapes[f"{layer}.weight"] = outputs, inputs, self.window, self.window
            shapes[f"{layer}.bias"] = (outputs,)
        return shapes | _dense_shapes("head", self._features, self.classes)

    def data(self):
        images = normal((self.batch, self.channels[0], self.side, self.side), 1)
        return images, integers(self.batch, 2, self.classes)

    def logits(self, ops, weights, x):
        for layer in range(len(self.channels) - 1):
            weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
            x = ops.max_pool2d(ops.relu(ops.conv2d(x, weight, bias, padding=self.window // 2)), 2)
        return _dense(ops, weights, "head", ops.reshape(x, (self.batch, self._features)))

    @property
    def flops(self):
        sizes = [
            math.prod(pair) * (self.window * (self.side >> layer)) ** 2
            for layer, pair in enumerate(itertools.pairwise(self.channels))
        ]
        return 2 * self.batch * (3 * (sum(sizes) + self._features * self.classes) - sizes[0])


@dataclass(frozen=True, kw_only=True)
class Transformer(Model):
    """GPT-2's architecture, without dropout."""

    length: int
    width: int
    heads: int
    layers: int
    tokens: int
    positions: int = 0  # rows of the position table, if more than `length`
    tied: bool = False

    def shapes(self):
        width = self.width
        shapes = {
            "token.table": (self.tokens, width),
            "position.table": (self.positions or self.length, width),
        }
        norms = ["final"]
        for layer in range(self.layers):
            norms += [f"{layer}.before_attention", f"{layer}.before_mlp"]
            shapes |= _dense_shapes(f"{layer}.qkv", width, 3 * width)
            shapes |= _dense_shapes(f"{layer}.mix", width, width)
            shapes |= _dense_shapes(f"{layer}.up", width, 4 * width)
            shapes |= _dense_shapes(f"{layer}.down", 4 * width, width)
        shapes |= {f"{norm}.{part}": (width,) for norm in norms for part in ("scale", "shift")}
        return shapes if self.tied else shapes | _dense_shapes("head", width, self.tokens)

    def data(self):
        ids = integers((self.batch, self.length), 1, self.tokens)
        return ids, integers(ids.size, 2, self.tokens)

    def _attend(self, ops, qkv):
        split_heads = self.batch, self.length, self.heads, self.width // self.heads
        q, k, v = (
            ops.swapaxes(ops.reshape(part, split_heads), 1, 2)
            for part in ops.split(qkv, 3, axis=-1)
        )
        mixed = ops.swapaxes(ops.attention(q, k, v, causal=True), 1, 2)
        return ops.reshape(mixed, (self.batch, self.length, self.width))

    def logits(self, ops, weights, ids):
        def norm(name, x):
            return ops.layer_norm(x, weights[f"{name}.scale"], weights[f"{name}.shift"])

        x = ops.embedding(ids, weights["token.table"]) + weights["position.table"][: self.length]
        for layer in range(self.layers):
            qkv = _dense(ops, weights, f"{layer}.qkv", norm(f"{layer}.before_attention", x))
            x = x + _dense(ops, weights, f"{layer}.mix", self._attend(ops, qkv))
            up = _dense(ops, weights, f"{layer}.up", norm(f"{layer}.before_mlp", x))
            x = x + _dense(ops, weights, f"{layer}.down", ops.gelu(up, approximate="tanh"))
        x = ops.reshape(norm("final", x), (self.batch * self.length, self.width))
        return x @ weights["token.table"].T if self.tied else _dense(ops, weights, "head", x)

    @property
    def flops(self):
        # A causal mask leaves half of attention's two products.
        block = 12 * self.width**2 + self.length * self.width
        return 6 * self.batch * self.length * (self.layers * block + self.width * self.tokens)


STEPS = {
    "tiny": Perceptron(batch=32, widths=(16, 32, 32, 4), activation="tanh", optimizer="SGD"),
    "mlp": Perceptron(batch=128, widths=(784, 256, 128, 10)),
    "wide": Perceptron(batch=512, widths=(1024, 1024, 1024, 1000)),
    "gru": Recurrent(batch=16, length=32, features=32, hidden=64),
    "cnn": Convolutional(batch=64, channels=(1, 32, 64), side=28),
    "gpt": Transformer(batch=16, length=64, width=128, heads=4, layers=4, tokens=256),
}
OTHER_SIZES = {
    "mlp_odd": Perceptron(batch=100, widths=(301, 517, 93, 7)),
    "gru_odd": Recurrent(batch=7, length=20, features=19, hidden=50),
    "gru_long": Recurrent(batch=16, length=256, features=32, hidden=64),
    "cnn_5x5": Convolutional(batch=64, channels=(1, 20, 50), side=28, window=5),
    "cnn_rgb": Convolutional(batch=32, channels=(3, 32, 64), side=32),
    "gpt_odd": Transformer(batch=5, length=77, width=120, heads=3, layers=2, tokens=1001),
    "gpt_long": Transformer(batch=2, length=1024, width=128, heads=4, layers=2, tokens=256),
}
DISTILGPT2 = Transformer(
    batch=4, length=128, width=768, heads=12, layers=6, tokens=50257, positions=1024, tied=True
)
MODELS = STEPS | OTHER_SIZES | {"distilgpt2": DISTILGPT2}
