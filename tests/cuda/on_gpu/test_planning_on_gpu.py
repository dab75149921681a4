"""Commands that are planned once and issued again, and those that are fused."""

import numpy as np
import pytest
from gpu_arrays import assert_as_on_cpu, each_float, normal

import hotgrad as hg


def launches(driver_calls):
    return [call[0] for call in driver_calls].count("cuLaunchKernel")


def replayed(function):
    traced = hg.function(function)

    def third_call(*inputs):
        for _ in range(2):
            traced(*(x * 2 for x in inputs))
        return traced(*inputs)

    return third_call


def test_an_op_is_planned_again_for_another_alignment_layout_or_attribute():
    def results(x):
        views = x[0, :8], x[0, 1:9], x[1, :8], x[:, 0], x[::-1, 3]
        signs = [1 / hg.full(2, zero) for zero in (0.0, -0.0)]
        return [view + view for view in views] + [hg.leaky_relu(x, s) for s in (0.5, 2)] + signs

    assert_as_on_cpu(results, normal((8, 12)))


def test_a_number_that_is_watched_gets_its_gradient():
    x, scale = hg.tensor([1.0, 2.0], device="cuda"), hg.tensor(3.0)
    assert (x * scale).tolist() == [3, 6]
    gradient = hg.grad(lambda scale: hg.sum(x * scale))(scale)
    assert (gradient.item(), gradient.device) == (3, "cpu")


@each_float
def test_an_epilogue_and_a_chain_are_one_launch(dtype, configure, driver_calls):
    def layer(x, w, bias):
        y = hg.tanh(x @ w + bias)
        return hg.where(y > 0, y * y, 0.5 - y)

    configure(matmul="numba", graphs=False)
    arrays = normal((3, 4), dtype), normal((4, 5), dtype, 1), normal(5, dtype, 2)
    operands, traced = [hg.tensor(x, device="cuda") for x in arrays], hg.function(layer)
    for _ in range(3):
        driver_calls.clear()
        result = traced(*operands)
    assert launches(driver_calls) == 3  # the product, the chain, and handing the result over
    y = np.tanh(arrays[0] @ arrays[1] + arrays[2])
    np.testing.assert_allclose(result.numpy(), np.where(y > 0, y * y, 0.5 - y), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x + 1) * y.T,
        lambda x: (y := x * 2) - y[::-1],
        lambda x: hg.concat([(y := x + 1)[:, :2] * 2, y[:, 2:] * y[:, :2]], 1),
        lambda x: [(y := hg.exp(x)), hg.sum(y, 0) * y, y[1]],
        lambda x: (x + 1).reshape(-1) * x.T.reshape(-1),
        lambda x: (x.at[1:].set(x[:-1] * 2) + x).astype("float64") / 3,
        lambda x: hg.grad(lambda x: hg.sum(x[1:] * x[:-1] * x[1:, ::-1]))(x),
        lambda x: hg.sort(x * x, 0) + x,
        lambda x: (y := x[:, :4]) * y[0] + hg.concat([-y[:, 2:], y[:, :2]], 1) * y[1],
    ],
)
def test_a_chain_keeps_the_order_of_elements_that_other_threads_write(function):
    assert_as_on_cpu(replayed(function), normal((4, 4)))


def test_a_chain_rounds_each_op_as_the_plain_function_does():
    x = normal(64)
    assert_as_on_cpu(replayed(lambda x, square: x * x - square), x, x * x, tolerance=0)


def test_a_replay_takes_arguments_in_any_layout_and_from_the_host():
    weight, x = hg.Variable(hg.ones(3, device="cuda")), normal((3, 3))
    scaled = hg.function(lambda x: x * weight)
    for device in ("cuda", "cpu"):
        given = hg.tensor(x, device=device)
        for view in (lambda x: x, lambda x: x.T, lambda x: x[::-1]) * 2:
            assert scaled(view(given)).tolist() == view(x).tolist()


def test_a_graph_leaves_only_copies_outside_it(configure, driver_calls):
    configure(graphs=True)
    traced, x = hg.function(lambda x: (hg.sum(x), x * 2)), hg.ones(3, device="cuda")
    for _ in range(3):
        driver_calls.clear()
        total, doubled = traced(x)
    assert launches(driver_calls) == 0
    assert [call[0] for call in driver_calls].count("cuGraphLaunch") == 1
    assert (total.item(), doubled.tolist()) == (3, [2, 2, 2])


def test_a_tensor_on_the_host_is_copied_once_however_often_it_is_used(driver_calls):
    x, scales = hg.ones(3, device="cuda"), hg.tensor([1.0, 2.0, 3.0])
    copies = []
    for uses in (1, 4):
        traced = hg.function(lambda x, uses=uses: sum(x * scales for _ in range(uses)))
        for _ in range(3):
            driver_calls.clear()
            total = traced(x)
        copies.append(sum("HtoD" in call[0] for call in driver_calls))
        assert total.tolist() == [uses, 2 * uses, 3 * uses]
    assert copies[0] == copies[1]
