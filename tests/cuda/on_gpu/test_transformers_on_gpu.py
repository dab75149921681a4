"""Traced transformers on the GPU, with all their fusions, against plain ops on the CPU."""

import contextlib

import numpy as np
import pytest
from gpu_arrays import normal

import hotgrad as hg
from hotgrad import nn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]
BATCH, LENGTH, WIDTH, HEADS, TOKENS = 2, 8, 32, 2, 24
TABLES = normal((2, LENGTH, WIDTH // HEADS))


def rotated(x):
    """As `transformers` writes it, with a column of the tables for each feature."""
    cos, sin = map(hg.tensor, TABLES)
    a, b = hg.split(x, 2, axis=-1)
    return x * cos + hg.concat([-b, a], axis=-1) * sin


class Block(nn.Module):
    def __init__(self, is_llama):
        self.is_llama = is_llama
        self.norms = [(nn.RMSNorm if is_llama else nn.LayerNorm)(WIDTH) for _ in range(2)]
        self.projections = [nn.Linear(WIDTH, WIDTH, bias=not is_llama) for _ in range(3)]
        self.others = [nn.Linear(WIDTH, WIDTH, bias=not is_llama) for _ in range(4)]

    def forward(self, x):
        y, (mix, gate, up, down) = self.norms[0](x), self.others
        shape = BATCH, LENGTH, HEADS, -1
        q, k, v = (hg.moveaxis(hg.reshape(each(y), shape), 1, 2) for each in self.projections)
        q, k = (rotated(q), rotated(k)) if self.is_llama else (q, k)
        x = x + mix(hg.reshape(hg.moveaxis(hg.attention(q, k, v, causal=True), 2, 1), x.shape))
        y = self.norms[1](x)
        return x + down(hg.silu(gate(y)) * up(y) if self.is_llama else hg.gelu(up(y)))


def gradients(is_llama, device, precision, wrap):
    hg.random.seed(0)
    last = (nn.RMSNorm if is_llama else nn.LayerNorm)(WIDTH)
    layers = nn.Embedding(TOKENS, WIDTH), Block(is_llama), Block(is_llama), last
    model = nn.Sequential(*layers, nn.Linear(WIDTH, TOKENS)).to(device)
    ids = np.random.default_rng(0).integers(TOKENS, size=(2, BATCH, LENGTH))

    @wrap
    def step(inputs, labels):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(
                hg.reshape(model(inputs), (-1, TOKENS)), labels.flatten()
            )
        return tape.gradient(loss, list(model.parameters()))

    with hg.device(device), precision():
        for _ in range(3):
            found = step(*map(hg.tensor, ids))
    return [each.numpy() for each in found if each is not None]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [(contextlib.nullcontext, 1e-5), (hg.autocast, 2**-5)]
)
@pytest.mark.parametrize("is_llama", [True, False])
def test_the_gradients_are_those_of_the_cpu(is_llama, precision, tolerance):
    wanted = gradients(is_llama, "cpu", contextlib.nullcontext, lambda step: step)
    found = gradients(is_llama, "cuda", precision, hg.function)
    floor = 1e-2 * max(map(np.linalg.norm, wanted))  # the keys' bias has no true gradient
    for actual, expected in zip(found, wanted, strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) <= tolerance * max(np.linalg.norm(expected), floor)
