"""Norms, sums, pooling and depthwise filters give from bfloat16 what they do from float32."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.graph.lowering import lower
from hotgrad.kernels.arrays.array import from_numpy
from hotgrad.kernels.launchers import (
    batch_norm,
    channel_gates,
    convolution,
    norms,
    pooling,
    reductions,
)
from hotgrad.kernels.launchers.pooling import Slide

torch = pytest.importorskip("torch")
functional = torch.nn.functional
RNG = np.random.default_rng(0)


def drawn(shape, channels_last=False, scale=1.0):
    """Float32 values that bfloat16 holds exactly."""
    x = (scale * (1 + RNG.standard_normal(shape))).astype(bfloat16).astype("float32")
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x


def run(launcher, *arguments, **named):
    given = [from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments]
    made = launcher(*given, **named)
    return [x.numpy() for x in (made if isinstance(made, tuple) else [made])]


def check_every_mix(call, *activations, rounds=True):
    """`call(*activations, dtype=)` must give its float32 results, with only the first rounded."""
    wide = call(*activations, dtype="float32")
    for *dtypes, dtype in itertools.product(["float32", bfloat16], repeat=len(activations) + 1):
        found = call(*[x.astype(d) for x, d in zip(activations, dtypes, strict=True)], dtype=dtype)
        expected = [wide[0].astype(dtype if rounds else "float32"), *wide[1:]]
        assert [x.dtype for x in found] == [x.dtype for x in expected]
        assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]
    return wide


def assert_as_in_pytorch(found, function, upstream, *arrays):
    """`found` is the function's result, and then its gradients."""
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    out = function(*leaves)
    gradients = torch.autograd.grad(out, leaves, torch.tensor(upstream, dtype=torch.float64))
    for ours, theirs in zip(found, (out.detach(), *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-5 * theirs.abs().max().item())


# The huge values take the careful path.
@pytest.mark.parametrize("scale", [1.0, 2.0**50])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(3, 37, 29, 23), (2, 5, 3, 1)])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_batch_norm(activation, shape, channels_last, scale):
    x, g, addend = (drawn(shape, channels_last, each) for each in (scale, 1, 1))
    weight, bias = drawn((2, shape[1]))
    moments = check_every_mix(
        lambda x, dtype: run(batch_norm.channel_moments, x, 1e-5), x, rounds=False
    )

    def forward(x, addend=None, *, dtype):
        arguments = x, *moments, weight, bias, addend, 1e-5, activation
        return run(batch_norm.activated_batch_norm, *arguments, dtype=dtype)

    def sums(g, x, rectified=None, *, dtype):
        arguments = g, None, None, rectified, x, *moments, weight, bias, 1e-5, activation
        return run(batch_norm.batch_norm_sums, *arguments, dtype=dtype)

    def input_grad(g, x, dtype):
        arguments = g, x, *moments, weight, *by_vectors, 1e-5
        return run(batch_norm.batch_norm_input_grad, *arguments, dtype=dtype)

    def gradients(g, x, dtype):
        return run(batch_norm.batch_norm_grad, g, x, *moments, weight, 1e-5, dtype=dtype)

    def reference(x, weight, bias):
        normed = functional.batch_norm(x, None, None, weight, bias, training=True)
        return getattr(functional, activation)(normed) if activation else normed

    up, *by_vectors = check_every_mix(sums, g, x)
    found = *check_every_mix(forward, x), *input_grad(up, x, "float32"), *by_vectors
    assert_as_in_pytorch(found, reference, g, x, weight, bias)
    check_every_mix(forward, x, addend)
    check_every_mix(sums, g, x, addend)
    check_every_mix(input_grad, g, x)
    check_every_mix(gradients, g, x)


def test_a_chunk_s_channels_may_be_cut_for_more_threads(thread_counts):
    x, g = drawn((4, 300, 8, 8), True), drawn((4, 300, 8, 8), True)
    weight, bias = drawn((2, 300))

    def both():
        out, pull_back = hg.vjp(
            lambda x, weight, bias: hg.batch_norm(x, None, None, weight, bias, training=True),
            *map(hg.asarray, (x, weight, bias)),
        )
        return [each.numpy() for each in (out, *pull_back(hg.asarray(g)))]

    def reference(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    runs = [both() for _ in thread_counts]
    assert len({b"".join(x.tobytes() for x in found) for found in runs}) == 1
    assert_as_in_pytorch(runs[0], reference, g, x, weight, bias)


@pytest.mark.parametrize("scale", [1.0, 2.0**50])
@pytest.mark.parametrize("shape", [(2, 170, 101), (3, 1100), (5, 7)])
@pytest.mark.parametrize("centered", [False, True])
def test_layer_and_rms_norm(centered, shape, scale):
    x, g, addend = drawn(shape, scale=scale), drawn(shape), drawn(shape, scale=1 / scale)
    weight, bias = drawn((2, shape[-1]))

    def forward(x, dtype):
        return run(norms.normalize, x, weight, bias, centered, 1e-5, dtype=dtype)

    def backward(addend, g, x, dtype):
        return run(norms.add_normalize_grad, addend, g, x, weight, centered, 1e-5, dtype=dtype)

    def reference(x, weight, bias):
        norm = functional.layer_norm if centered else functional.rms_norm
        return norm(x, shape[-1:], weight, eps=1e-5) + bias

    total, *by_vectors = check_every_mix(backward, addend, g, x)
    found = *check_every_mix(forward, x), total - addend, *by_vectors
    assert_as_in_pytorch(found, reference, g, x, weight, bias)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_gate_s_gradient(channels_last):
    g, x = drawn((2, 21, 23, 25), channels_last), drawn((2, 21, 23, 25), channels_last)
    (found,) = check_every_mix(
        lambda g, x, dtype: run(channel_gates.gate_grad, g, x), g, x, rounds=False
    )
    np.testing.assert_allclose(found, (g * x).sum((2, 3), "float64", keepdims=True), 1e-6)


@pytest.mark.parametrize("step", [1, 2, -1])
@pytest.mark.parametrize("shape", [(3, 70, 1100), (3001, 2, 5), (70000, 1, 3), (5, 33, 7)])
def test_sums_over_any_axes(shape, step):
    x = drawn(shape)
    for count in (1, 2, 3):
        for axes in itertools.combinations(range(3), count):

            def total(x, dtype, axes=axes):
                return run(reductions.total, x[..., ::step], axes, True, 3, dtype=dtype)

            (found,) = check_every_mix(total, x)
            exact = x[..., ::step].sum(axes, "float64", keepdims=True) / 3
            np.testing.assert_allclose(found, exact, 1e-6, 1e-6)


def channel_norm(x, weight):
    return hg.batch_norm(x, None, None, weight, weight, training=True)


@pytest.mark.parametrize(
    "function", [hg.layer_norm, hg.rms_norm, channel_norm, lambda x, weight: hg.mean(x, 0)]
)
def test_a_user_s_bfloat16_tensors_need_no_float32_copies(function):
    def with_gradients(x, weight):
        out, pull_back = hg.vjp(function, x, weight)
        return out, pull_back(seed.astype(x.dtype))[0]

    wide = [hg.tensor(drawn(shape)) for shape in [(50, 40), 40]]
    narrow, seed = [x.astype(bfloat16) for x in wide], hg.tensor(drawn(function(*wide).shape))
    for ours, exact in zip(with_gradients(*narrow), with_gradients(*wide), strict=True):
        assert ours.dtype == bfloat16
        np.testing.assert_array_equal(ours.numpy(), exact.numpy().astype(bfloat16))
    graph = hg.function(function).graph(*narrow)._graph
    steps = lower(graph, narrow[: len(graph.arguments)]).steps
    large = [x for step in steps for x in step.operands if x is not None and x.size == 50 * 40]
    assert {x.dtype.name for x in large} == {"bfloat16"}


@pytest.mark.parametrize("channels", [5, 37])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (2, 3)])
def test_depthwise_convolution(size, stride, channels):
    x, weight = drawn((2, channels, 11, 21), True), drawn((channels, 1, size, size))
    slides = (Slide(size, stride, size // 2),) * 2
    g = drawn((2, channels, slides[0].positions(11), slides[1].positions(21)), True)
    scale, addend = drawn(channels), drawn(g.shape, True)

    def forward(x, dtype):
        return run(
            convolution.convolve, x, weight, None, slides, channels, False, True, dtype=dtype
        )

    def finished(x, addend, dtype):
        arguments = x, weight, scale, scale, addend, slides, channels, True, True
        return run(convolution.convolve_and_finish, *arguments, dtype=dtype)

    def by_input(g, dtype):
        arguments = g, weight, x.shape, slides, channels, True
        return run(convolution.convolve_input_grad, *arguments, dtype=dtype)

    def by_weight(x, g, dtype):
        return run(convolution.convolve_weight_grad, x, g, slides, channels, True)

    def reference(x, weight):
        return functional.conv2d(x, weight, None, stride, size // 2, groups=channels)

    found = check_every_mix(forward, x) + check_every_mix(by_input, g)
    found += check_every_mix(by_weight, x, g, rounds=False)
    assert_as_in_pytorch(found, reference, g, x, weight)
    check_every_mix(finished, x, addend)


@pytest.mark.parametrize("channels", [1, 5, 70])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (2, 2), (2, 3)])
@pytest.mark.parametrize("largest", [False, True])
def test_pooling(largest, size, stride, channels):
    x, slides = drawn((2, channels, 7, 41), True), (Slide(size, stride, size // 2),) * 2

    def forward(x, dtype):
        return run(pooling.pool if largest else pooling.avg_pool, x, slides, dtype=dtype)

    def backward(g, dtype):
        return run(pooling.unpool, g, chosen[0] if largest else None, x.shape, slides, dtype=dtype)

    def reference(x):
        pool = functional.max_pool2d if largest else functional.avg_pool2d
        return pool(x, size, stride, size // 2)

    out, *chosen = check_every_mix(forward, x)
    g = drawn(out.shape, True)
    assert_as_in_pytorch([out, *check_every_mix(backward, g)], reference, g, x)
