"""Results that are in range, although a norm or a partial product on the way to them is not.

tests/cuda/on_gpu/test_extreme_values_on_gpu.py runs the same tests on the GPU.
"""

import math
from fractions import Fraction

import numpy as np
import pytest
from test_extreme_values import (  # noqa: F401 (some are fixtures)
    INF,
    NAN,
    assert_near,
    clipping,
    device,
    draw,
    dtype,
    extreme,
    pytestmark,
    run,
    scale,
    standardized,
    way,
    with_gradients,
    wrap,
)

import hotgrad as hg

# ruff: noqa: F811


def check_groups(run, unit, scales, offset=0.0, eps=0.0, channels_last=False):
    """Two images of two groups of three channels. Each group has a scale of its own."""
    seed, weight = draw(*unit.shape, dtype=unit.dtype, seed=1), draw(6, dtype=unit.dtype, seed=2)
    scales = np.array(scales, unit.dtype).reshape(2, 2, 1, 1)
    x = (unit * scales + offset).reshape(2, 6, -1)
    function = with_gradients(lambda x, w, b: hg.group_norm(x, 2, w, b, eps))
    x = np.ascontiguousarray(x.mT).mT if channels_last else x
    out, by_x, by_weight, by_bias = run(function, seed.reshape(x.shape), x, weight, weight / 2)
    distances = unit - unit.mean((2, 3), np.float64, keepdims=True)
    spread, eps = weight.reshape(1, 2, 3, 1), eps / scales.astype(float) / scales
    expected = standardized(distances, (2, 3), seed, spread, eps=eps)
    assert_near(out.reshape(unit.shape), expected[0] + spread / 2)
    assert_near(by_x.reshape(unit.shape) * scales, expected[1])
    assert_near(by_weight, expected[2].ravel())
    assert_near(by_bias, seed.sum((0, 3), np.float64).ravel())


@pytest.mark.parametrize("channels_last", [False, True])
def test_group_norm(run, dtype, scale, channels_last):
    unit, eps = draw(2, 2, 3, 7, dtype=dtype), 1e-5 * (scale > 1)
    check_groups(run, unit, [scale, 1, 1, scale], eps=eps, channels_last=channels_last)


def test_group_norm_far_from_zero(run):
    unit = np.round(draw(2, 2, 3, 7))
    check_groups(run, 0 * unit, [1] * 4, 3e38, 1e-5)
    check_groups(run, unit, [128] * 4, 1.7e9, 1e-5)


def test_instance_norm_at_1e20(run):
    x, layer = draw(1, 2, 3, 3), hg.nn.InstanceNorm2d(2)
    (out,) = run(lambda x: [layer(x)], x * np.float32(1e20))
    assert_near(out, (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True))


def test_the_gradient_of_a_norm_that_overflows(run):
    x = np.float32([[2.4e38, 3.2e38], [3, 4]])
    out, gradient = run(with_gradients(lambda x: hg.norm(x, 1)), np.float32([2, 1]), x)
    assert out.tolist() == [INF, 5]
    assert_near(gradient, [[1.2, 1.6], [0.6, 0.8]])


def tiny_or_default(scale):
    return {"eps": 0} if scale < 1 else {}


@pytest.mark.parametrize("order", [2, 1, 3, INF])
def test_normalize(run, dtype, scale, order):
    unit, seed = draw(2, 19, dtype=dtype), draw(2, 19, dtype=dtype, seed=1) * 64
    function = with_gradients(lambda x: hg.normalize(x, ord=order, **tiny_or_default(scale)))
    out, gradient = run(function, seed, unit * scale)
    exact = unit.astype(np.float64)
    length = np.linalg.norm(exact, order, 1, True)
    assert_near(out, exact / length)
    if order == 2:
        along = (seed * exact).sum(1, keepdims=True) / length**2
        assert_near(gradient * scale, (seed - exact * along) / length)


def test_cosine_similarity(run, dtype, scale):
    a, b = draw(2, 2, 19, dtype=dtype)
    function = with_gradients(lambda a, b: hg.cosine_similarity(a, b, **tiny_or_default(scale)))
    out, by_a, by_b = run(function, np.full(2, 64, dtype), a * scale, b * scale)
    of_a, of_b = (np.linalg.norm(x.astype(np.float64), 2, 1, True) for x in (a, b))
    cosine = (a / of_a * b / of_b).sum(1, keepdims=True)
    assert_near(out, cosine[:, 0])
    assert_near(by_a * scale / 64, (b / of_b - cosine * a / of_a) / of_a)
    assert_near(by_b * scale / 64, (a / of_a - cosine * b / of_b) / of_b)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(
    ("kinds", "size", "limit"),
    [
        (("float32", "float32"), 3e38, 1),
        (("float32", "float32"), 3e38, 1e-6),
        (("float32", "float32"), 3e38, 1e38),
        (("float32", "float32"), 1e25, 1e-25),
        (("float32", "float64"), 2.0**127, 1e-6),
        (("float64", "float64"), 1e308, 1e-9),
    ],
)
def test_clipping_where_the_norm_or_the_factor_is_out_of_range(run, kinds, size, limit, as_tensor):
    def clipped(first, second):
        bound = hg.full((), limit, kinds[1], device=first.device) if as_tensor else limit
        return clipping(bound)(first, second)

    gradients = np.full(64, size, kinds[0]), np.full((6, 6), -size, kinds[1])
    first, second, norm = run(clipped, *gradients)
    assert (first.dtype, second.dtype) == kinds
    assert_near(first / limit, np.full(64, 0.1))
    assert_near(second / limit, np.full((6, 6), -0.1))
    assert_near(norm, np.array(10 * size).astype(kinds[1]))


def exact_products(factors):
    products = np.cumprod([Fraction(float(x)) for x in factors])
    return [float(x) if abs(x) < 1e308 else math.copysign(INF, x > 0 or -1) for x in products]


FACTORS = {
    "tiny first": np.float32([1e-30, 1e-5, 1e25, 1e25]),
    "by turns": np.float32([1e30, -1e-30] * 40),
    "far out and back": np.float32([1e30] * 20 + [1e-30] * 20),
    "far in and back": np.float32([1e-40] + [1e-30] * 19 + [1e30] * 21),
    "through the subnormals": np.float32([1.2345e-22, 1.2345e-22, 1e22, 1e22]),
    "huge, then zero": np.float32([1e30] * 12 + [0, 2]),
    "float64": np.float64([1e-300, 1e-5, 1e250, 1e250, 1e300, 1e-300, 1e-300]),
    "float64 subnormal": np.float64([5e-324, 1e308, 1e308, 5e-324]),
}


@pytest.mark.parametrize("name", FACTORS)
def test_products(run, name):
    x = FACTORS[name]
    expected, rtol = np.array(exact_products(x)).astype(x.dtype), 4 * np.finfo(x.dtype).eps
    columns = np.tile(x[:, None], 19)

    def products(x, columns, rows):
        return [hg.cumprod(x), hg.cumprod(columns, 0), hg.prod(x), columns.prod(0), rows.prod(1)]

    running, down, *totals = run(products, x, columns, columns.T.copy())
    np.testing.assert_allclose(running, expected, rtol)
    np.testing.assert_allclose(down, np.tile(expected[:, None], 19), rtol)
    for total in totals:
        np.testing.assert_allclose(total, expected[-1], rtol * x.size / 8)  # a rounding for each


@pytest.mark.parametrize("name", FACTORS)
def test_the_gradient_of_a_product(run, name):
    x = FACTORS[name]
    expected = np.array([exact_products(np.delete(x, at))[-1] for at in range(x.size)])
    (gradient,) = run(lambda x: [hg.grad(hg.prod)(x)], x)
    np.testing.assert_allclose(gradient, expected.astype(x.dtype), 4 * np.finfo(x.dtype).eps)


def test_the_gradient_of_running_products(run):
    (gradient,) = run(
        lambda x: [hg.grad(lambda x: hg.cumprod(x).sum())(x)],
        np.float32([1e-30, 1e-15, 1e25, 1e25]),
    )
    np.testing.assert_allclose(gradient, [1e35, 1e20, 1e-20, 1e-20], 1e-6)


def test_the_gradient_of_running_products_that_are_out_of_range():
    x, g = np.float64([1e-200, 1e-200, 1e150, 1e150, 1e150]), np.float64([0, 1, 0, 0, 1])
    (gradient,) = hg.vjp(hg.cumprod, hg.tensor(x))[1](hg.tensor(g))
    np.testing.assert_allclose(gradient, [1e250, 1e250, 1e-100, 1e-100, 1e-100], 1e-15)
    (gradient,) = hg.vjp(hg.cumprod, hg.tensor(x[:2]))[1](hg.ones(2, "float64"))
    assert gradient.tolist() == [1, 1e-200]


def test_products_of_what_is_not_finite(run):
    x = np.float32([[1e-30, 1e-30, -INF, 2], [2, INF, 0, 1], [2, NAN, 1, 1], [-0.0, 2, 1e30, 1e30]])
    running, total = run(lambda x: [hg.cumprod(x, 1), hg.prod(x, 1)], x)
    expected = np.cumprod(x, 1, np.float64).astype(np.float32)
    np.testing.assert_array_equal(running, expected)
    np.testing.assert_array_equal(total, expected[:, -1])
    assert np.signbit(total[-1])


def test_a_slow_average_moves(device):
    """Each step is less than half of the average's last place."""
    weight = hg.Variable(hg.full(2, 1.0, device=device))
    averages = hg.optim.EMA([weight], 0.99999)
    weight.assign([1.004, 0.998])
    for _ in range(100):
        averages.update()
    expected = 1 + (weight.numpy().astype(float) - 1) * (1 - 0.99999**100)
    np.testing.assert_allclose(averages.averages[0].numpy(), expected, 6e-8)
