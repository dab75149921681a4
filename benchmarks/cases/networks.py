"""The sizes of the models that are written with layers, as people write them.

`frameworks/hotgrad_networks.py` and `frameworks/torch_networks.py` each have a module for every
class here, under the same name and with the same parameters. `flops` counts the products of a
training step as the definitions give them, so a convolution by transform can pass the limit.
"""

import math
from dataclasses import dataclass

import numpy as np

from .data import integers, normal


@dataclass(frozen=True, kw_only=True)
class Network:
    batch: int
    learning_rate = 1e-4  # small, so that a run on one batch does not end with vanishing gradients


def initial_value(name, shape):
    """A parameter's first value. It depends on nothing else, so every library starts alike."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("weight"), np.float32)
    values = normal(shape, seed=int.from_bytes(name.encode()))
    values *= 1 if name.startswith("embedding") else math.prod(shape[1:]) ** -0.5
    return values


@dataclass(frozen=True, kw_only=True)
class ImageNetwork(Network):
    side: int
    classes: int

    def data(self):
        images = normal((self.batch, 3, self.side, self.side), 1)
        return images, integers(self.batch, 2, self.classes)

    def products(self):
        """Yields the multiplications of each layer for one image, the stem's first."""
        raise NotImplementedError

    @property
    def flops(self):
        stem, *others = self.products()
        return 2 * self.batch * (2 * stem + 3 * sum(others))  # the input needs no gradient


@dataclass(frozen=True, kw_only=True)
class ResNet(ImageNetwork):
    """Basic blocks. The large stem is ImageNet's: 7x7 with stride 2, and then pooling."""

    widths: tuple = (64, 128, 256, 512)
    blocks_per_width: int = 2
    large_stem: bool = False

    def blocks(self):
        """Yields each block's input channels, output channels and stride."""
        inputs = self.widths[0]
        for outputs in self.widths:
            for _ in range(self.blocks_per_width):
                yield inputs, outputs, 1 if inputs == outputs else 2
                inputs = outputs

    def products(self):
        window, side = (7, math.ceil(self.side / 2)) if self.large_stem else (3, self.side)
        yield 3 * self.widths[0] * (window * side) ** 2
        side = math.ceil(side / 2) if self.large_stem else side
        for inputs, outputs, stride in self.blocks():
            side = math.ceil(side / stride)
            shortcut = 0 if inputs == outputs else inputs
            yield side**2 * outputs * (9 * inputs + 9 * outputs + shortcut)
        yield self.widths[-1] * self.classes


@dataclass(frozen=True, kw_only=True)
class Mobile(ImageNetwork):
    """Inverted residual blocks, with SiLU and squeeze-and-excite."""

    channels: tuple = (16, 24, 24, 40, 40, 80, 80)
    windows: tuple = (3, 3, 3, 5, 5, 3, 3)
    strides: tuple = (1, 2, 1, 2, 1, 2, 1)
    expansion = 4

    def blocks(self):
        """Each block's input, hidden and output channels, its window and its stride."""
        inputs = self.channels[:1] + self.channels[:-1]
        hidden = [self.expansion * count for count in inputs]
        return zip(inputs, hidden, self.channels, self.windows, self.strides, strict=True)

    def products(self):
        side = math.ceil(self.side / 2)
        yield 27 * self.channels[0] * side**2
        for inputs, hidden, outputs, window, stride in self.blocks():
            yield hidden * inputs * (side**2 + 2)  # the expansion, and squeeze-and-excite
            side = math.ceil(side / stride)
            yield hidden * side**2 * (window**2 + outputs)
        yield self.channels[-1] * self.classes


@dataclass(frozen=True, kw_only=True)
class UNet(ImageNetwork):
    """Two convolutions with group norms at each width, down and up again. It labels each pixel."""

    widths: tuple = (32, 64, 128)
    groups = 8

    def data(self):
        images, _ = super().data()
        return images, integers(self.batch * self.side**2, 2, self.classes)

    def products(self):
        inputs, pixels = 3, self.side**2
        for width in self.widths:
            yield 9 * pixels * inputs * width
            yield 9 * pixels * width**2
            if width != self.widths[-1]:  # the way up: a transposed convolution, and two more
                yield (2 + 18 + 9) * pixels * width**2
            inputs, pixels = width, pixels // 4
        yield self.side**2 * self.widths[0] * self.classes


@dataclass(frozen=True, kw_only=True)
class LanguageNetwork(Network):
    length: int
    tokens: int
    width: int
    layers: int

    def data(self):
        ids = integers((self.batch, self.length), 1, self.tokens)
        return ids, integers(ids.size, 2, self.tokens)

    @property
    def flops(self):
        per_token = self.layers * self.products_per_layer + self.width * self.tokens
        return 6 * self.batch * self.length * per_token


@dataclass(frozen=True, kw_only=True)
class Lstm(LanguageNetwork):
    """An LSTM and a linear head at each step. It reads real values, unless it `embeds` tokens."""

    embeds: bool = False

    def data(self):
        ids, labels = super().data()
        return ids if self.embeds else normal((*ids.shape, self.width), 1), labels

    @property
    def flops(self):
        """Real values need no gradient, which saves one of the first layer's products."""
        saved = 0 if self.embeds else self.batch * self.length * self.products_per_layer
        return super().flops - saved

    @property
    def products_per_layer(self):
        return 8 * self.width**2


@dataclass(frozen=True, kw_only=True)
class Gru(Lstm):
    @property
    def products_per_layer(self):
        return 6 * self.width**2


@dataclass(frozen=True, kw_only=True)
class Llama(LanguageNetwork):
    """A decoder with grouped queries, RMSNorm, rotary positions and SwiGLU."""

    heads: int
    key_heads: int
    hidden: int

    @property
    def head_width(self):
        return self.width // self.heads

    def rotations(self):
        """The cosine and sine of each position's angles, as (length, head_width / 2)."""
        speeds = 1e4 ** -np.linspace(0, 1, self.head_width // 2, endpoint=False)
        angles = np.outer(np.arange(self.length), speeds)
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    @property
    def products_per_layer(self):
        projections = 2 * (self.width + self.key_heads * self.head_width)
        # A causal mask leaves half of attention's two products.
        return self.width * (projections + self.length + 3 * self.hidden)


HEADLINE = {
    "resnet18": ResNet(batch=32, side=32, classes=10),
    "mobile": Mobile(batch=16, side=96, classes=100),
    "lstm": Lstm(batch=32, length=64, tokens=100, width=256, layers=2),
    "llama": Llama(
        batch=4, length=256, tokens=8192, width=256, layers=4, heads=8, key_heads=2, hidden=768
    ),
}
RESIZED = {
    "resnet_odd": ResNet(batch=12, side=44, classes=37, widths=(48, 96, 192), blocks_per_width=3),
    "mobile_odd": Mobile(batch=10, side=120, classes=37, channels=(20, 28, 28, 52, 52, 96, 96)),
    "lstm_odd": Lstm(batch=20, length=35, tokens=1001, width=200, layers=3, embeds=True),
    # With so few tokens, a trace multiplies the embedding's table in place of the rows it looks up.
    "lstm_tokens": Lstm(batch=32, length=64, tokens=100, width=256, layers=2, embeds=True),
    "llama_odd": Llama(
        batch=3, length=200, tokens=5003, width=384, layers=2, heads=6, key_heads=3, hidden=1000
    ),
}
UNET = UNet(batch=8, side=64, classes=10)
NETWORKS = HEADLINE | RESIZED | {"unet": UNET}
# Sizes that fill a GPU.
LARGE = {
    "resnet18_large": ResNet(batch=512, side=32, classes=10),
    "mobile_large": Mobile(batch=128, side=192, classes=100),
    "lstm_large": Lstm(batch=128, length=128, tokens=10_000, width=1024, layers=2, embeds=True),
    "llama_large": Llama(
        batch=8,
        length=1024,
        tokens=32_000,
        width=768,
        layers=12,
        heads=12,
        key_heads=4,
        hidden=2304,
    ),
}
NETWORKS["lstm_batch1"] = Lstm(batch=1, length=64, tokens=100, width=256, layers=2, embeds=True)
RESNET18_224 = ResNet(batch=1, side=224, classes=1000, large_stem=True)
