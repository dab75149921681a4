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


VIEWS = {
    "tail": lambda x: (x.reshape(-1)[:-3], x.reshape(-1)[3:]),
    "row": lambda x: (x, x[0, 0]),
    "column": lambda x: (x, x[..., :1]),
    "outer steps": lambda x: (x[::2, ::-1, :8], x[1::2, :, 8:]),
    "inner steps": lambda x: (x[..., ::2], x[..., :7:-1]),
    "odd rows": lambda x: (x[..., :5], x[0, :, 1:6]),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_a_chain_takes_vectors_in_any_layout(views, dtype):
    x = hg.tensor(normal((4, 3, 16))).astype(dtype).numpy()
    chained, (a, b) = replayed(lambda x: (y := views(x))[0] * y[1] - y[0]), views(x)
    np.testing.assert_array_equal(chained(hg.tensor(x, device="cuda")).numpy(), a * b - a)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 768, 50257, 2**30 + 1, 2**31 - 1])
def test_dividing_by_a_multiplication_is_exact(size):
    from hotgrad.kernels.cuda.common.divisors import LIMIT, divisor

    _, factor, shift = divisor(size)
    last = (LIMIT - 1) // size * size
    for number in 0, size - 1, size, last - 1, last, LIMIT - 1:
        assert number * factor < 2**63
        assert number * factor >> shift == number // size


def test_a_chain_with_too_many_elements_for_that_divides(monkeypatch):
    from hotgrad.kernels.cuda.common import divisors

    monkeypatch.setattr(divisors, "LIMIT", 1)
    assert_as_on_cpu(replayed(lambda x: x * x[0] + x[:, :1]), normal((3, 8)))


def test_like_chains_of_any_size_share_a_launch(configure, driver_calls):
    configure(graphs=False)
    starts = [normal(size, seed=size) for size in (3, 8, 301)]
    means = [hg.Variable(hg.tensor(x, device="cuda")) for x in starts]

    @hg.function
    def update(values):
        for mean, x in zip(means, values, strict=True):
            mean.assign(mean * 0.5 + x)

    values = [hg.tensor(x, device="cuda") for x in starts]
    for _ in range(3):
        driver_calls.clear()
        update(values)
    assert launches(driver_calls) == 1
    for mean, x in zip(means, starts, strict=True):
        np.testing.assert_allclose(mean.numpy(), x * (2 - 2**-3), 1e-6)


@pytest.mark.slow
def test_a_sum_of_terms_that_come_one_by_one_is_one_chain(configure, driver_calls):
    configure(matmul="numba", graphs=False)
    x = normal((4, 4))
    traced = hg.function(lambda x: (x * 2 + (y := x @ x)).reshape(-1) + (y @ x).reshape(-1))
    for _ in range(3):
        driver_calls.clear()
        result = traced(hg.tensor(x, device="cuda"))
    assert launches(driver_calls) == 4  # with two products, and handing the result over
    np.testing.assert_allclose(result.numpy(), (x * 2 + x @ x + x @ x @ x).ravel(), 1e-5, 1e-5)


@pytest.mark.parametrize("count", [1, 5])
def test_a_chain_writes_both_aligned_and_unaligned_results(count):
    assert_as_on_cpu(replayed(lambda x: hg.concat([(y := x * 2), y + 1])), normal(count))
