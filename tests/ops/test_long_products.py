"""A product of many float32 factors near one does not drift, and nor do its derivatives."""

import numpy as np
import pytest

import hotgrad as hg

EPSILON = np.finfo(np.float32).eps
any_length = pytest.mark.parametrize("count", [1025, 131072])


def near_one(count):
    """Multiplied in pairs in float32, 131,072 of these lose over 300 epsilons."""
    return (1 + np.random.default_rng(0).uniform(-0.5, 0.5, count) / count**0.5).astype("float32")


def check(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual.numpy(), expected, rtol=EPSILON)


@any_length
@pytest.mark.parametrize("mode", [lambda function: function, hg.function], ids=["eager", "traced"])
def test_prod_and_its_gradient(count, mode):
    x = near_one(count)
    exact = np.prod(x, dtype="float64")
    function = mode(hg.value_and_grad(hg.prod))
    for _ in range(2):  # the second call is a replay
        value, gradient = function(hg.tensor(x))
        check(value, exact)
        check(gradient, exact / x.astype("float64"))


@any_length
def test_cumprod_and_its_gradient(count):
    x = near_one(count)
    exact = np.cumprod(x, dtype="float64")
    check(hg.cumprod(x), exact)
    gradient = hg.grad(lambda x: hg.cumprod(x).sum())(hg.tensor(x))
    check(gradient, np.cumsum(exact[::-1])[::-1] / x)


def test_the_factors_may_lie_along_several_axes():
    x = near_one(2 * 256 * 256).reshape(256, 2, 256)
    check(hg.prod(x, (0, 2), keepdims=True), np.prod(x, (0, 2), "float64", keepdims=True))
