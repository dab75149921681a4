"""The ways of sharing out work that only many threads take."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.kernels.system import debug
from hotgrad.kernels.system.threads import time_tasks


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def one_result(function, thread_counts, path):
    """The arrays that `function` gives at every thread count, one of which must take `path`."""
    debug.set_path_counting(True)
    try:
        runs = [[np.asarray(x) for x in function()] for _ in thread_counts]
    finally:
        debug.set_path_counting(False)
    assert path in debug.take_path_counts()
    assert len({b"".join(x.tobytes() for x in run) for run in runs}) == 1
    return runs[0]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "path"),
    [
        (1001, 530, 270, "product: packed b shared"),
        (131, 9000, 127, "product: partial sums joined on threads"),
        (3, 2100, 9001, "product: partial sums joined on threads"),
    ],
)
def test_products(thread_counts, rows, depth, columns, path):
    a, b = normal(rows, depth), normal(depth, columns)
    (product,) = one_result(lambda: [hg.kernels.matmul(a, b)], thread_counts, path)
    np.testing.assert_allclose(product, a.astype(float) @ b, 0, 1e-5 * depth**0.5)


def test_a_reduction_s_partial_sums(thread_counts):
    x = normal(4100, 1000)
    (means,) = one_result(lambda: [hg.mean(x, 0)], thread_counts, "reduce: split rows")
    np.testing.assert_allclose(means, x.mean(0, float), 0, 1e-7)


@pytest.mark.parametrize("hides_nan", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (100, 270), (270, 130)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_s_backward_pass(thread_counts, causal, queries, keys, hides_nan):
    q, k, v = normal(2, queries, 20), normal(1, keys, 20), normal(1, keys, 9)
    mask = np.arange(keys) != 5
    v[0, 5] = np.nan if hides_nan else 1

    def gradients():
        hg.random.seed(0)
        inputs = [hg.Variable(x) for x in (q, k, v)]
        with hg.GradientTape() as tape:
            y = hg.attention(*inputs, causal=causal, mask=mask, dropout=0.1)
            loss = hg.sum(y * y)
        return tape.gradient(loss, inputs)

    results = one_result(gradients, thread_counts, "attention: backward in parts of heads")
    assert all(np.isfinite(x).all() and x.any() for x in results)


def test_the_gradients_of_a_linear_loss(thread_counts):
    x, weight, labels = normal(600, 20), normal(2100, 20), np.arange(600) * 3

    def gradients():
        return hg.grad(hg.linear_cross_entropy, (0, 1))(x, weight, labels)

    by_x, by_weight = one_result(gradients, thread_counts, "linear loss: a task for each gradient")
    slopes = np.exp(x.astype(float) @ weight.T)
    slopes /= slopes.sum(1, keepdims=True)
    slopes[np.arange(600), labels] -= 1
    np.testing.assert_allclose(by_x, slopes @ weight / 600, 0, 1e-7)
    np.testing.assert_allclose(by_weight, slopes.T @ x / 600, 0, 1e-7)


def test_a_small_recurrence_has_no_barrier_between_its_steps(thread_counts):
    layer, x = hg.nn.GRU(100, 100), hg.tensor(normal(12, 50, 100))
    debug.set_path_counting(True)
    try:
        for _ in thread_counts:
            hg.grad(lambda x: hg.sum(layer(x)[0]))(x)
    finally:
        debug.set_path_counting(False)
    paths = debug.take_path_counts()
    assert "recurrent: whole sequences to a task" in paths
    assert "recurrent: blocks of units to a task" not in paths


def test_scattered_rows(thread_counts):
    table, updates = normal(50, 70), normal(2500, 70)
    rows = np.random.default_rng(0).integers(-50, 50, 2500)
    (result,) = one_result(
        lambda: [hg.scatter_add(table, rows, updates)],
        thread_counts,
        "scatter: some rows of the table",
    )
    np.add.at(table, rows, updates)
    np.testing.assert_array_equal(result, table)


def test_every_task_runs_once_as_the_number_of_lanes_changes(thread_counts):
    for _ in thread_counts:
        for size in [30_000, 900_000, 70_000, 500_000] * 5:
            x = np.zeros(size, np.float32)
            hg.kernels.bias_add(x[:, None], np.ones(1, np.float32), out=x[:, None])
            assert (x == 1).all()


def test_tasks_are_timed(thread_counts):
    x, results = hg.ones((1000, 1000)), []
    for threads in thread_counts:
        total, (tasks,) = time_tasks(lambda: results.append(x + x))
        assert len(tasks) >= threads
        assert 0 < sum(tasks) <= total
        assert (results.pop().numpy() == 2).all()


def test_a_job_for_most_of_the_threads_is_cut_for_all_of_them(thread_counts):
    for threads in thread_counts:
        for rows in 5, 13, 50:
            x = hg.ones((rows, 12288 * 2))
            _, (tasks,) = time_tasks(lambda x=x: x + x)
            assert len(tasks) % threads == 0 or 2 * len(tasks) < threads


def test_a_sparse_product(thread_counts):
    table, scales = normal(50, 70), normal(2500, 1)
    sources, targets = np.random.default_rng(0).integers(0, 50, (2, 2500))
    traced = hg.function(lambda x, s, i, j: [x.at[j].add(x[i] * s), (x[i] * x[j]).sum(1)])
    given = [hg.asarray(x) for x in (table, scales, sources, targets)]
    for _ in range(3):
        traced(*given)
    sums, dots = one_result(lambda: traced(*given), thread_counts, "sparse: scaled rows")
    np.testing.assert_allclose(dots, (table[sources] * table[targets]).sum(1), 1e-5, 1e-5)
    np.add.at(table, targets, table[sources] * scales)
    np.testing.assert_allclose(sums, table, 1e-5, 1e-5)


def test_the_ctc_loss(thread_counts):
    x, targets = normal(5, 300, 9), np.arange(5 * 40).reshape(5, 40) % 8 + 1
    lengths = [300, 100, 299, 41, 200], [40, 17, 0, 40, 32]
    loss, grad = one_result(
        lambda: hg.value_and_grad(hg.ctc_loss)(hg.tensor(x), targets, *lengths, reduction="sum"),
        thread_counts,
        "sharing: one task for each thread",
    )
    assert np.isfinite(loss)
    np.testing.assert_allclose(grad.sum((1, 2)), np.negative(lengths[0]), 1e-5)
