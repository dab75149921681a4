"""Fused layer kernels at sizes that span their tiles and threads, forward and backward."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.ops import nn as layers

torch = pytest.importorskip("torch")
functional = torch.nn.functional

KEYS = np.arange(270) % 200 < 60  # hides one whole tile of keys, and parts of the others


def convolution(x, weight, **options):
    shapes = [x, weight, weight[:1]]
    return shapes, lambda *a: hg.conv2d(*a, **options), lambda *a: functional.conv2d(*a, **options)


CASES = {
    "3x3": convolution((9, 40, 14, 13), (70, 40, 3, 3), padding=1),
    "first layer": convolution((16, 1, 28, 28), (20, 1, 5, 5), padding=2),
    "long runs": convolution((2, 130, 3, 400), (9, 130, 2, 3)),
    "wide": convolution((2, 5, 6, 6), (600, 5, 3, 3), stride=2, padding=1),
    "grouped": convolution((3, 12, 15, 15), (18, 4, 3, 3), groups=3, stride=2, dilation=3),
    "depthwise, many lines": convolution((9, 19, 8, 6), (19, 1, 5, 5), groups=19, padding=2),
    "depthwise, strided": convolution((2, 40, 9, 13), (40, 1, 2, 7), groups=40, stride=2),
    "depthwise": convolution((4, 75, 12, 11), (75, 1, 3, 3), groups=75, padding=1),
    "depthwise, 3 by 2": convolution((2, 35, 9, 22), (35, 1, 3, 3), groups=35, stride=2, padding=1),
    "depthwise, 5 by 2": convolution((2, 17, 9, 21), (17, 1, 5, 5), groups=17, stride=2, padding=2),
    "depthwise, 7": convolution((2, 16, 5, 19), (16, 1, 7, 7), groups=16, padding=(3, 9)),
    "depthwise, long rows": convolution(
        (1, 18, 3, 1100), (18, 1, 2, 3), groups=18, stride=(1, 2), padding=1
    ),
    "depthwise, dilated": convolution(
        (2, 3, 14, 600), (3, 1, 4, 3), groups=3, stride=(2, 3), dilation=(3, 2), padding=2
    ),
    "max pool, planes": (
        [(3, 3, 9, 171)],
        lambda x: hg.max_pool2d(x, 3, stride=2, padding=1),
        lambda x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "average pool, one channel": (
        [(3, 1, 9, 71)],
        lambda x: hg.avg_pool2d(x, 4, stride=(1, 3), padding=2),
        lambda x: functional.avg_pool2d(x, 4, (1, 3), 2),
    ),
    "max pool": (
        [(5, 37, 21, 20)],
        lambda x: hg.max_pool2d(x, 3, stride=2, padding=1),
        lambda x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "average pool": (
        [(5, 37, 21, 20)],
        lambda x: hg.avg_pool2d(x, 2),
        lambda x: functional.avg_pool2d(x, 2),
    ),
    "layer norm": (
        [(150, 1100), (1100,), (1100,)],
        hg.layer_norm,
        lambda x, w, b: functional.layer_norm(x, (1100,), w, b),
    ),
    "rms norm": (
        [(900, 70), (70,)],
        hg.rms_norm,
        lambda x, w: functional.rms_norm(x, (70,), w, 1e-5),
    ),
    "batch norm": (
        [(8, 21, 40, 30), (21,), (21,)],
        lambda x, w, b: hg.batch_norm(x, None, None, w, b),
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True),
    ),
    "causal attention": (
        [(2, 3, 290, 20)] * 3,
        lambda *a: hg.attention(*a, causal=True),
        lambda *a: functional.scaled_dot_product_attention(*a, is_causal=True),
    ),
    "attention with shared key heads": (
        [(2, 2, 3, 150, 20), (2, 2, 1, 150, 20), (2, 2, 1, 150, 7)],
        lambda *a: hg.attention(*a, causal=True),
        lambda *a: functional.scaled_dot_product_attention(*a, is_causal=True),
    ),
    "masked attention": (
        [(1, 2, 77, 33), (1, 2, 270, 33), (1, 2, 270, 9)],
        lambda *a: hg.attention(*a, mask=KEYS[::-1]),
        lambda *a: functional.scaled_dot_product_attention(
            *a, torch.tensor(KEYS[None, ::-1].copy())
        ),
    ),
}


def operands(shapes, dtype, last=False):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return [
        np.moveaxis(np.moveaxis(a, 1, -1).copy(), -1, 1) if last and a.ndim > 1 else a
        for a in arrays
    ]


def with_gradients(function, arrays):
    out, pull_back = hg.vjp(function, *map(hg.asarray, arrays))
    (seed,) = operands([out.shape], out.dtype)
    return [each.numpy() for each in (out, *pull_back(seed[::-1]))], seed[::-1]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_values_and_gradients_are_pytorch_s(name, dtype, tolerance, channels_last):
    shapes, ours, theirs = CASES[name]
    arrays = operands(shapes, dtype, channels_last)
    found, seed = with_gradients(ours, arrays)
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    out = theirs(*leaves)
    expected = out, *torch.autograd.grad(out, leaves, torch.tensor(seed.copy()).double())
    for mine, other in zip(found, (each.detach().numpy() for each in expected), strict=True):
        np.testing.assert_allclose(mine, other, 0, tolerance * np.abs(other).max())


@pytest.mark.parametrize("name", CASES)
def test_the_thread_count_changes_no_bits(name, thread_counts):
    shapes, ours, _ = CASES[name]
    arrays = operands(shapes, "float32")
    assert len({b"".join(map(bytes, with_gradients(ours, arrays)[0])) for _ in thread_counts}) == 1


@pytest.mark.parametrize("name", CASES)
def test_the_decompositions_agree(name, monkeypatch):
    shapes, ours, _ = CASES[name]
    arrays = operands(shapes, "float64")
    fused = with_gradients(ours, arrays)[0]
    for module, ops in {
        layers.convolution: ["CONVOLVE"],
        layers.pooling: ["MAX_POOL", "AVG_POOL"],
        layers.normalization: ["LAYER_NORM", "RMS_NORM", "BATCH_NORM"],
        layers.attention: ["ATTENTION"],
    }.items():
        for op in ops:

            def decomposed(*arguments, op=getattr(module, op)):  # noqa: B008
                inputs, attrs = arguments[: op.arity], arguments[op.arity :]
                return op.decomposition(*inputs, *op.attribute_values(attrs, {}))

            decomposed.label, decomposed.inputs = op, getattr(module, op).inputs
            monkeypatch.setattr(module, op, decomposed)
    for mine, other in zip(with_gradients(ours, arrays)[0], fused, strict=True):
        np.testing.assert_allclose(mine, other, 0, 1e-12 * np.abs(other).max())


def test_pooling_gives_a_tie_to_the_first_and_passes_nan_on():
    x = np.array([[[1, 1, 0, np.nan], [1, 1, 5, 0]]], np.float32)
    (out, gradient), seed = with_gradients(lambda x: hg.max_pool2d(x, 2), [x])
    np.testing.assert_array_equal(out, [[[1, np.nan]]])
    np.testing.assert_array_equal(gradient, [[[seed[0, 0, 0], 0, 0, seed[0, 0, 1]], [0] * 4]])


def test_attention_s_dropout_is_one_mask_forward_backward_and_decomposed():
    def attend(q, k, v):
        hg.random.seed(0)
        return hg.attention(q, k, v, causal=True, dropout=0.3)

    q, k, v = operands([(2, 70, 3), (2, 140, 3), (2, 140, 2)], "float64")
    weights = attend(q, k, np.eye(140)).numpy()
    whole = hg.attention(q, k, np.eye(140), causal=True).numpy()
    assert np.mean(weights[whole > 0] == 0) == pytest.approx(0.3, abs=0.02)
    np.testing.assert_allclose(weights[weights > 0], whole[weights > 0] / 0.7, 1e-12)
    found, seed = with_gradients(attend, [q, k, v])
    np.testing.assert_allclose(found[3], weights.mT @ seed, 1e-10, 1e-12)
    hg.check_gradients(attend, [q[:1, :5], k[:1, :5], v[:1, :5]], order=2)


def test_a_large_finite_mask_keeps_attention_s_gradient():
    arrays = operands([(3, 4), (5, 4), (5, 2)], "float32")
    found, seed = with_gradients(lambda *a: hg.attention(*a, mask=[[-1e30] * 5]), arrays)
    np.testing.assert_allclose(found[3], np.full((5, 3), 0.2) @ seed, 1e-5)


def test_attention_s_memory_is_linear_in_the_length():
    (x,) = operands([(1, 1, 3000, 4)], "float32")
    hg.empty_cache()
    before = hg.memory_stats()
    with_gradients(lambda x: hg.attention(x, x, x, causal=True), [x])
    assert hg.memory_stats()["cached"] - before["cached"] < 20 * x.nbytes
