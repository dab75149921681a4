"""Elementwise ops are brought together, and run by the tasks of the product that feeds them."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.graph.lowering import lower
from hotgrad.graph.packing import share_packing
from hotgrad.graph.passes import simplify
from hotgrad.kernels.launchers import microkernels
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call
from hotgrad.tracing.replay import Plan


def drawn(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [(generator.standard_normal(x) / x[-1] ** 0.25).astype(dtype) for x in shapes]


def planned(function, arrays):
    tensors = [hg.tensor(x) for x in arrays]
    graph = Capture(Call(function, tuple(tensors), {}, None), lambda _: None).graph()
    return Plan(share_packing(lower(simplify(graph), tensors)))


def steps(plan):
    return [call.op_name for call in plan.calls if call.op_name != "pack"]


def results(plan, arrays):
    """They have the same bits on any number of threads."""
    before, found = hg.get_num_threads(), []
    try:
        for threads in 1, 2, 7:
            hg.set_num_threads(threads)
            found.append([x.numpy() for x in plan.run([hg.tensor(x) for x in arrays])])
    finally:
        hg.set_num_threads(before)
    np.testing.assert_equal(found[1:], found[:1] * 2)
    return found[0]


def checked_steps(function, arrays):
    """`function` takes the library first, so that PyTorch can run it in float64."""
    torch = pytest.importorskip("torch")
    plan = planned(lambda *given: function(hg, *given), [0.5 - x for x in arrays])
    expected = function(torch, *[torch.tensor(x, dtype=torch.float64) for x in arrays])
    bound = 1e-4 if arrays[0].dtype == np.float32 else 1e-12
    for ours, theirs in zip(results(plan, arrays), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), bound, bound)
    return steps(plan)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(701, 70, 333), (530, 300, 1100), (300, 1100, 230), (20, 40, 4500), (5, 700, 14000)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bias_an_activation_and_a_residual_in_one_job(rows, depth, columns, transposed, dtype):
    def layer(f, x, w, bias, residual):
        return [f.tanh(x @ (w.T if transposed else w) + bias) * bias + residual]

    weight = (columns, depth) if transposed else (depth, columns)
    arrays = drawn((rows, depth), weight, (columns,), (rows, columns), dtype=dtype)
    assert checked_steps(layer, arrays) == ["matmul+tanh+multiply+add"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda f, x, w: [x @ w + w[0] + x], ["matmul+add"]),
        (lambda f, x, w: [y := x @ w, f.tanh(y)], ["matmul+tanh"]),
        (lambda f, x, w: [f.tanh(x.reshape(2, -1, 300) @ w)], ["matmul+tanh"]),
        # The sum is written over the product's first factor, which other tasks still read.
        (lambda f, x, w: [(a := f.sin(x)) + f.tanh(a @ w)], ["sin", "matmul", "tanh+add"]),
        (lambda f, x, w: [(y := x @ w) * y[0]], ["matmul", "multiply"]),
        (lambda f, x, w: [(y := x @ w) * y[:, :1]], ["matmul", "multiply"]),
        (lambda f, x, w: [(y := x[:300] @ w) * y.T], ["matmul", "multiply"]),
        (lambda f, x, w: [f.tanh((x @ w).reshape(300, -1))], ["matmul", "tanh"]),
        (lambda f, x, w: [x @ w, f.tanh(x)], ["matmul", "tanh"]),
        (lambda f, x, w: [f.tanh(x @ w) * (x @ w.T)], ["matmul", "matmul+tanh+multiply"]),
    ],
)
def test_what_may_follow_a_product(function, expected):
    assert checked_steps(function, drawn((600, 300), (300, 300))) == expected


def test_a_product_that_splits_its_depth_leaves_the_chain_for_afterwards():
    arrays = drawn((256, 4200), (4200, 256))
    assert checked_steps(lambda f, x, w: [f.tanh(x @ w / 8)], arrays) == ["matmul+divide+tanh"]


def swiglu_gradients(x, gate, up, down):
    def loss(weights):
        gate, up, down = weights
        return hg.sum(hg.square(hg.linear(hg.silu(hg.linear(x, gate)) * hg.linear(x, up), down)))

    return hg.grad(loss)([gate, up, down])


def swiglu_in_torch(arrays):
    torch = pytest.importorskip("torch")
    x, *weights = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    gate, up, down = weights
    loss = ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T).square().sum()
    return [each.numpy() for each in torch.autograd.grad(loss, weights)]


SWIGLU = drawn((520, 64), (200, 64), (200, 64), (64, 200))


def test_swiglu_and_its_gradient_are_each_one_job():
    plan = planned(swiglu_gradients, SWIGLU)
    assert [name for name in steps(plan) if "silu" in name] == [
        "matmul+silu+multiply",
        "matmul+multiply+silu+multiply+silu_grad",
    ]
    for ours, theirs in zip(results(plan, SWIGLU), swiglu_in_torch(SWIGLU), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())


@pytest.mark.parametrize("name", microkernels.available())
def test_swiglu_under_autocast(name):
    microkernels.force(name)
    try:
        with hg.autocast():
            plan = planned(swiglu_gradients, SWIGLU)
    finally:
        microkernels.force(None)
    assert "matmul+silu+multiply" in steps(plan)
    for ours, theirs in zip(results(plan, SWIGLU), swiglu_in_torch(SWIGLU), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2**-6 * abs(theirs).max())


def test_no_read_is_put_off_past_an_update():
    """That would make the plan copy the Variable first."""
    weight = hg.Variable(hg.zeros((200, 200)))
    optimizer = hg.optim.SGD([weight], 1.0)

    def step(x):
        before = hg.exp(weight)
        optimizer.step([x])
        return before * (x @ x)

    (x,) = drawn((200, 200))
    plan = planned(step, [x])
    assert steps(plan) == ["exp", "optimiser step", "matmul", "multiply"]
    np.testing.assert_allclose(plan.run([hg.tensor(x)])[0].numpy(), np.exp(-x) * (x @ x), 0, 1e-4)


def test_nor_past_an_op_that_could_overwrite_what_it_reads():
    def step(x):
        before = hg.exp(y := hg.sin(x))
        return [y.at[0].set(1.0)[::-1] * before]

    (x,) = drawn((200, 200))
    plan = planned(step, [x])
    assert steps(plan)[0] == "sin+exp"
    updated = np.sin(x)
    updated[0] = 1
    np.testing.assert_allclose(results(plan, [x])[0], updated[::-1] * np.exp(np.sin(x)), 0, 1e-5)
