"""The models of `cases/networks.py` in hotgrad."""

from itertools import pairwise

import hotgrad as hg
from hotgrad import nn


def normed_convolution(inputs, outputs, window, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3)
        same = inputs == outputs
        self.shortcut = nn.Identity() if same else normed_convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return hg.relu(self.second(hg.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, sizes):
        window, stride = (7, 2) if sizes.large_stem else (3, 1)
        self.stem = normed_convolution(3, sizes.widths[0], window, stride)
        self.pool = nn.MaxPool2d(3, 2, 1) if sizes.large_stem else nn.Identity()
        self.blocks = nn.Sequential(*(BasicBlock(*block) for block in sizes.blocks()))
        self.head = nn.Linear(sizes.widths[-1], sizes.classes)

    def forward(self, images):
        x = self.pool(hg.relu(self.stem(images)))
        return self.head(hg.mean(self.blocks(x), axis=(2, 3)))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, hidden, outputs, window, stride):
        self.expand = normed_convolution(inputs, hidden, 1)
        self.depthwise = normed_convolution(hidden, hidden, window, stride, groups=hidden)
        self.squeeze = nn.Linear(hidden, inputs)
        self.excite = nn.Linear(inputs, hidden)
        self.project = normed_convolution(hidden, outputs, 1)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x):
        y = hg.silu(self.depthwise(hg.silu(self.expand(x))))
        gate = hg.sigmoid(self.excite(hg.silu(self.squeeze(hg.mean(y, axis=(2, 3))))))
        y = self.project(y * gate[:, :, None, None])
        return x + y if self.residual else y


class Mobile(nn.Module):
    def __init__(self, sizes):
        self.stem = normed_convolution(3, sizes.channels[0], 3, stride=2)
        self.blocks = nn.Sequential(*(InvertedResidual(*block) for block in sizes.blocks()))
        self.head = nn.Linear(sizes.channels[-1], sizes.classes)

    def forward(self, images):
        return self.head(hg.mean(self.blocks(hg.silu(self.stem(images))), axis=(2, 3)))


def two_convolutions(inputs, outputs, groups):
    layers = []
    for channels in inputs, outputs:
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(groups, outputs), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, sizes):
        steps, narrower = pairwise((3, *sizes.widths)), sizes.widths[-2::-1]
        self.down = nn.ModuleList(two_convolutions(*step, sizes.groups) for step in steps)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * x, x, 2, 2) for x in narrower)
        self.up = nn.ModuleList(two_convolutions(2 * x, x, sizes.groups) for x in narrower)
        self.head = nn.Conv2d(sizes.widths[0], sizes.classes, 1)

    def forward(self, images):
        skips, x = [], self.down[0](images)
        for block in self.down[1:]:
            skips.append(x)
            x = block(hg.max_pool2d(x, 2))
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(hg.concat([enlarge(x), skips.pop()], 1))
        return hg.moveaxis(self.head(x), 1, -1)


class Lstm(nn.Module):
    def __init__(self, sizes):
        self.embedding = nn.Embedding(sizes.tokens, sizes.width) if sizes.embeds else nn.Identity()
        self.lstm = nn.LSTM(sizes.width, sizes.width, sizes.layers, batch_first=True)
        self.head = nn.Linear(sizes.width, sizes.tokens)

    def forward(self, inputs):
        return self.head(self.lstm(self.embedding(inputs))[0])


class Gru(Lstm):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.lstm = nn.GRU(sizes.width, sizes.width, sizes.layers, batch_first=True)


def rotate(x, cos, sin):
    first, second = hg.split(x, 2, axis=-1)
    return hg.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class DecoderLayer(nn.Module):
    def __init__(self, sizes):
        width, key_width = sizes.width, sizes.key_heads * sizes.head_width
        # A key head is broadcast over the query heads of its group.
        self.heads = sizes.key_heads, -1, sizes.head_width
        self.before_attention = nn.RMSNorm(width, eps=1e-5)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, key_width, bias=False)
        self.value = nn.Linear(width, key_width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.before_mlp = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, sizes.hidden, bias=False)
        self.up = nn.Linear(width, sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, width, bias=False)

    def forward(self, x, cos, sin):
        y = self.before_attention(x)
        q, k, v = (
            hg.moveaxis(hg.reshape(layer(y), x.shape[:2] + self.heads), 1, 3)
            for layer in (self.query, self.key, self.value)
        )
        y = hg.attention(rotate(q, cos, sin), rotate(k, cos, sin), v, causal=True)
        x = x + self.mix(hg.reshape(hg.moveaxis(y, 3, 1), x.shape))
        y = self.before_mlp(x)
        return x + self.down(hg.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, sizes):
        self.embedding = nn.Embedding(sizes.tokens, sizes.width)
        self.layers = [DecoderLayer(sizes) for _ in range(sizes.layers)]
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.head = nn.Linear(sizes.width, sizes.tokens, bias=False)
        self.cos, self.sin = map(hg.tensor, sizes.rotations())

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.head(self.norm(x))
