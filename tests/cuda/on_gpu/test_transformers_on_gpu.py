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
        self.projections = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)]
        self.all_three = nn.Linear(WIDTH, 3 * WIDTH)
        self.others = [nn.Linear(WIDTH, WIDTH, bias=not is_llama) for _ in range(4)]

    def forward(self, x):
        y, (mix, gate, up, down) = self.norms[0](x), self.others
        if self.is_llama:
            parts = [each(y) for each in self.projections]
        else:
            y = self.all_three(y)
            parts = [y[..., at * WIDTH : (at + 1) * WIDTH] for at in range(3)]
        q, k, v = (hg.moveaxis(hg.reshape(y, (BATCH, LENGTH, HEADS, -1)), 1, 2) for y in parts)
        q, k = (rotated(q), rotated(k)) if self.is_llama else (q, k)
        x = x + mix(hg.reshape(hg.moveaxis(hg.attention(q, k, v, causal=True), 2, 1), x.shape))
        y = self.norms[1](x)
        if self.is_llama:
            return x + down(hg.silu(gate(y)) * up(y))
        return x + hg.dropout(down(hg.gelu(up(y))), 0.25)


@pytest.fixture
def graphs(monkeypatch):
    """Those that the GPU plans, after their passes."""
    from hotgrad.devices import _cuda_replay

    found, simplify = [], _cuda_replay.simplify
    monkeypatch.setattr(_cuda_replay, "simplify", lambda x: found.append(simplify(x)) or found[-1])
    return found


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
def test_the_gradients_are_those_of_the_cpu(is_llama, precision, tolerance, graphs):
    wanted = gradients(is_llama, "cpu", contextlib.nullcontext, lambda step: step)
    found = gradients(is_llama, "cuda", precision, hg.function)
    for actual, expected in zip(found, wanted, strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
    (graph,) = graphs
    assert not {"add", "index_add"} & {node.op.name for node in graph.nodes}
    norms = [node for node in graph.nodes if node.op.name == "norm_of_sum"]
    assert len(norms) == 4
    assert graph.in_bfloat16.isdisjoint(
        [x for node in norms for x in (node.inputs[0], node.outputs[1])]
    )
    assert (norms[0].operands.branch in graph.in_bfloat16) == (precision is hg.autocast)


@pytest.mark.parametrize(
    ("keys", "is_joined"),
    [
        ([1, 0, 2], True),
        ([np.s_[:, 1:], np.s_[:, 0]], True),
        ([np.s_[..., :1], np.s_[None, ..., 1:]], True),
        ([0, 2], False),
        ([np.s_[:2], np.s_[1:]], False),
        ([np.s_[:, ::2], np.s_[:, 1::2]], False),
        ([np.s_[1::-1], 2], False),
        ([np.s_[:1, :2], np.s_[1:]], False),
    ],
)
def test_only_the_gradients_of_slices_that_cover_an_array_are_joined(keys, is_joined, graphs):
    x, wanted = normal((3, 4, 2)), np.zeros((3, 4, 2), np.float32)
    for key in keys:
        wanted[key] += 2 * x[key]
    traced = hg.function(hg.grad(lambda x: sum([hg.square(x[key]).sum() for key in keys])))
    for _ in range(3):
        np.testing.assert_array_equal(traced(hg.tensor(x, device="cuda")).numpy(), wanted)
    assert ("index_add" not in [node.op.name for node in graphs[0].nodes]) == is_joined
