"""A product of many float32 factors near one does not drift, and nor do its derivatives."""

import math
from fractions import Fraction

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


@pytest.mark.parametrize("length", [16384, 16385])
def test_the_gradient_down_columns_that_just_fit_the_scratch_space_or_not(length):
    x = near_one(length * 19).reshape(length, 19)
    gradient = hg.grad(lambda x: hg.prod(x, 0).sum())(hg.tensor(x))
    check(gradient, np.prod(x, 0, "float64") / x)


def test_the_factors_may_lie_along_several_axes():
    x = near_one(2 * 256 * 256).reshape(256, 2, 256)
    check(hg.prod(x, (0, 2), keepdims=True), np.prod(x, (0, 2), "float64", keepdims=True))


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 2), None])
def test_any_thread_count_gives_the_same_bits_when_a_partial_product_overflows(thread_counts, axes):
    x = near_one(40 * 50 * 60).reshape(40, 50, 60)
    halves = sum(places >= places.size // 2 for places in np.indices(x.shape, sparse=True))
    powers = np.where(halves % 2, 2.0**100, 2.0**-100).astype("float32")
    results = [hg.prod(x * powers, axes) for _ in thread_counts]
    assert len({each.numpy().tobytes() for each in results}) == 1
    check(results[0], np.prod(x, axes, "float64"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_zeros_infinities_and_subnormals_among_many_factors(dtype, axis):
    x, info = np.ones((7, 70_001), dtype), np.finfo(dtype)
    x[:5, 5], x[:5, -5] = [0, np.inf, 0, np.nan, -0.0], [3, -2, np.inf, 1, info.max]
    x[5, [7, 40_000, 40_001]] = info.smallest_subnormal, 2.0 ** (info.maxexp - 1), 2.0**-info.minexp
    x[6] = 0.5
    whole = 2.0 ** (info.maxexp - 1 - info.nmant)
    found = hg.prod(x if axis else x.T.copy(), axis).numpy()
    np.testing.assert_array_equal(found, [0, -np.inf, np.nan, np.nan, 0, whole, 0])
    assert np.signbit(found[[0, 4]]).tolist() == [False, True]


def awkward_lines(dtype):
    """Lines of 40 factors: ordinary ones, and among them one for each way to leave the range."""
    x, info = near_one(21 * 40).reshape(21, 40).astype(dtype), np.finfo(dtype)
    x[1, 7], x[3, [2, 30]], x[5, 9] = 0, 0, info.smallest_subnormal
    x[7, [1, 2]], x[9, [3, 4]], x[11], x[17] = info.max / 8, info.tiny * 8, 1e-20, 1e20
    x[19, :4] = info.tiny, info.tiny, info.max / 4, info.max / 4
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_gradients_of_products_side_by_side(dtype, axis):
    x, g = awkward_lines(dtype), np.linspace(-1, 1, 21, dtype=dtype)
    others = [
        [math.prod(map(Fraction, np.delete(line, at).tolist())) for at in range(40)] for line in x
    ]
    exact = np.array(others) * [[Fraction(each)] for each in g.tolist()]
    largest = Fraction(float(np.finfo(dtype).max))
    expected = [
        [float(y) if abs(y) < largest else np.inf * (1 if y > 0 else -1) for y in row]
        for row in exact
    ]
    (found,) = hg.vjp(lambda x: hg.prod(x, axis), hg.tensor(x if axis else x.T.copy()))[1](
        hg.tensor(g)
    )
    np.testing.assert_allclose(
        found if axis else found.T,
        np.array(expected, dtype),
        rtol=8 * np.finfo(dtype).eps,
        atol=np.finfo(dtype).smallest_subnormal,
    )


@pytest.mark.parametrize("function", [hg.prod, hg.cumprod])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_column_s_bits_do_not_depend_on_its_neighbours(function, dtype):
    """Which columns are taken together depends on the number of threads."""

    def results(x):
        y, pull_back = hg.vjp(lambda x: function(x, 0), hg.tensor(x))
        return y.numpy(), pull_back(hg.ones_like(y))[0].numpy()

    x = awkward_lines(dtype).T.copy()
    together = results(x)
    for at in range(x.shape[1]):
        for whole, own in zip(together, results(x[:, [at, at]].copy()), strict=True):
            np.testing.assert_allclose(
                whole[..., at], own[..., 0], rtol=0 if whole.ndim == 2 else 1e-5
            )
