"""Softmax over an axis that is not the innermost in memory, which has a kernel of its own."""

import numpy as np
import pytest

import hotgrad as hg

any_function = pytest.mark.parametrize("function", [hg.softmax, hg.log_softmax])


@any_function
@pytest.mark.parametrize("mode", [lambda function: function, hg.function], ids=["eager", "traced"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "order", "axis"),
    [
        ((3, 38, 5, 7), (0, 1, 2, 3), 1),
        ((2, 6, 5, 4), (0, 3, 1, 2), 2),
        ((1024, 16), (0, 1), 0),
        ((1025, 17), (0, 1), 0),
        ((2, 67), (1, 0), 1),
    ],
)
def test_values(function, mode, dtype, shape, order, axis):
    x = np.random.default_rng(0).normal(0, 3, shape).astype(dtype).transpose(order)
    exact = x.astype(np.longdouble)
    expected = exact - np.log(np.exp(exact).sum(axis, keepdims=True))
    run, tolerance = mode(lambda x: function(-x, axis)), 32 * np.finfo(dtype).eps
    for _ in range(2):  # a replay writes over -x
        found = run(hg.asarray(-x)).numpy()
        logarithms = np.log(found) if function is hg.softmax else found
        np.testing.assert_allclose(logarithms, expected.astype(float), 0, tolerance)


@any_function
def test_what_is_not_finite_stays_in_its_column(function):
    x = np.zeros((40, 20), "float32")
    x[3, 1], x[35, 2], x[0, 3], x[:, 4], x[9, 19] = np.nan, np.inf, -np.inf, -np.inf, 3e38
    np.testing.assert_allclose(function(x, 0), function(x.T.copy()).T, 1e-6)


@any_function
def test_any_thread_count_gives_the_same_bits(function, thread_counts):
    x = np.random.default_rng(0).normal(size=(5, 40, 1001)).astype("float32")
    assert len({function(x, 1).numpy().tobytes() for _ in thread_counts}) == 1
