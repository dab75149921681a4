"""A trace joins a batch norm with the sum, the activation and the gate that follow it."""

import numpy as np
import pytest
from numpy_device import NumPyDevice
from op_table import checks

import hotgrad as hg

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def squeeze_and_excite(ops, normed, other):
    y = ops.silu(normed)
    return y * ops.sigmoid(y.mean((2, 3)) + other[:, :, 0, 0])[:, :, None, None]


# What follows the norm, and the ops that must then have no launch on a whole image.
BLOCKS = {
    "relu": (lambda ops, normed, other: ops.relu(normed) * other, {"relu", "relu_grad"}),
    "silu": (lambda ops, normed, other: ops.silu(normed) * other, {"silu", "silu_grad"}),
    "relu6": (lambda ops, normed, other: ops.relu6(normed) * other, {"relu6", "relu6_grad"}),
    "hardswish": (
        lambda ops, normed, other: ops.hardswish(normed) * other,
        {"hardswish", "hardswish_grad"},
    ),
    "residual, relu6": (lambda ops, normed, other: ops.relu6(normed + 4 * other), {"add"}),
    "sum": (lambda ops, normed, other: other + normed, {"add"}),
    "residual": (lambda ops, normed, other: ops.relu(normed + other), {"add", "relu", "relu_grad"}),
    "residual, silu": (lambda ops, normed, other: ops.silu(normed + other), {"add"}),
    "sum after": (lambda ops, normed, other: ops.relu(normed) + other, {"relu", "relu_grad"}),
    "used twice": (lambda ops, normed, other: ops.silu(normed) + normed * other, set()),
    "broadcast": (lambda ops, normed, other: ops.relu(normed + other[:1]), {"relu_grad"}),
    "gated": (squeeze_and_excite, {"silu", "silu_grad"}),
}
SHAPES = [(3, 37, 29, 23), (2, 5, 3, 1)]


def block(name, training):
    def run(ops, x, other, weight, bias, mean, variance):
        running = (None, None) if training else (mean, variance)
        normed = ops.batch_norm(x, *running, weight, bias, training=training)
        return BLOCKS[name][0](ops, normed, other)

    return run


def operands(shape, dtype, channels_last):
    """The seed, the four that are differentiated, and the running statistics."""
    rng = np.random.default_rng(0)
    images = [rng.standard_normal(shape).astype(dtype) for _ in range(3)]
    if channels_last:
        images = [np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) for x in images]
    return [*images, *rng.uniform(0.5, 1.5, (4, shape[1])).astype(dtype)]


def with_gradients(run):
    def both(seed, *tensors):
        out, pull_back = hg.vjp(lambda *x: run(hg, *x, *tensors[4:]), *tensors[:4])
        return [out, *pull_back(seed)]

    return both


def assert_as_in_pytorch(run, wrap, arrays, tolerance):
    found = wrap(with_gradients(run))(*map(hg.asarray, arrays))
    seed, *tensors = (torch.tensor(x, dtype=torch.float64) for x in arrays)
    leaves = [x.requires_grad_() for x in tensors[:4]]
    out = run(functional, *tensors)
    for ours, theirs in zip(found, (out, *torch.autograd.grad(out, leaves, seed)), strict=True):
        expected = theirs.detach().numpy()
        np.testing.assert_allclose(ours.numpy(), expected, 0, tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_values_and_gradients_are_pytorch_s(name, training, channels_last):
    for shape in SHAPES:
        for dtype, tolerance in ("float32", 3e-6), ("float64", 1e-13):
            arrays = operands(shape, dtype, channels_last)
            assert_as_in_pytorch(block(name, training), checks.replayed, arrays, tolerance)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("training", [False, True])
def test_on_a_device_of_primitives(name, training):
    wrap = checks.on(NumPyDevice(), checks.replayed)
    assert_as_in_pytorch(block(name, training), wrap, operands(SHAPES[1], "float64", True), 1e-13)


@pytest.mark.parametrize("name", BLOCKS)
def test_the_joined_ops_have_no_pass_of_their_own(name):
    traced = hg.function(with_gradients(block(name, True)))
    tensors = [hg.asarray(x) for x in operands(SHAPES[0], "float32", True)]
    traced(*tensors)
    with hg.profile() as profile:
        traced(*tensors)
    launched = {op for line in str(profile).splitlines() for op in line.split()[0].split("+")}
    assert {"batch_norm", "batch_norm_grad"} <= launched
    assert not launched & BLOCKS[name][1]


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_thread_count_changes_no_bits(channels_last, thread_counts):
    traced = hg.function(with_gradients(block("gated", True)))
    tensors = [hg.asarray(x) for x in operands(SHAPES[0], "float32", channels_last)]
    traced(*tensors)
    runs = {b"".join(y.numpy().tobytes() for y in traced(*tensors)) for _ in thread_counts}
    assert len(runs) == 1


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_row_norm_s_gradient_adds_that_of_the_residual(name, dtype):
    def run(ops, x, other, weight, bias, *_):
        sizes = () if ops is hg else (x.shape[-1:],)
        for _ in range(2):
            x = x + getattr(ops, name)(x, *sizes, weight, eps=1e-5) * other + bias
        return x

    arrays = operands((70, 37), dtype, False)
    assert_as_in_pytorch(run, checks.replayed, arrays, 3e-6 if dtype == "float32" else 1e-13)
    graph = hg.function(with_gradients(run)).graph(*map(hg.asarray, arrays))._graph
    assert [node.op.name for node in graph.nodes].count("add_rows_grad") == 2
