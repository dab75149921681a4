"""Shapes and dtypes that have a method of their own, against NumPy."""

import math

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.ops.math.sorting import order_random_keys


def normal(shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("subscripts", "a", "b"),
    [
        ("bi,bi->b", (5003, 16), (5003, 16)),
        ("bi,bi->b", (1030, 3), (1030, 3)),
        ("bi,bi->b", (6, 3000), (6, 3000)),
        ("abi,bi->ab", (7, 45, 37), (45, 37)),
        ("ij,ij->j", (1031, 1101), (1031, 1101)),
        ("ij,ij->j", (5000, 3), (5000, 3)),
        ("bij,bij->bj", (9, 70, 50), (9, 70, 50)),
        ("ij,ji->i", (40, 50), (50, 40)),
        ("abcdei,abcdei->abcde", (2, 3, 2, 3, 2, 5), (2, 3, 2, 3, 2, 5)),
    ],
)
def test_batches_of_inner_products(thread_counts, subscripts, a, b, dtype):
    a, b = normal(a, dtype), normal(b, dtype) + 1
    results = [hg.einsum(subscripts, a, b).numpy() for _ in thread_counts]
    inputs, kept = subscripts.split("->")
    (summed,) = set(inputs) - {",", *kept}
    terms = np.einsum(f"{subscripts}{summed}", a.astype(float), b)
    expected = np.apply_along_axis(math.fsum, -1, terms)
    scale = np.einsum(subscripts, abs(a), abs(b)).max()
    np.testing.assert_allclose(results[0], expected, 0, 4 * np.finfo(dtype).eps * scale)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [2, 8, 15, 16, 17, 32, 66])
@pytest.mark.parametrize(("rows", "depth"), [(4, 2), (7, 16), (20_001, 3)])
def test_thin_products(thread_counts, rows, depth, columns, dtype):
    a, b = (np.round(9 * normal(shape, dtype)) for shape in [(rows, depth), (depth, columns)])
    for _ in thread_counts:
        np.testing.assert_array_equal(hg.kernels.matmul(a, b), a @ b)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "prod", "var", "argmax", "argmin"])
@pytest.mark.parametrize(
    "shape",
    [(5, 3, 1037), (2, 8, 19), (2, 40, 300), (1, 70_001, 4), (3, 9001, 3), (1, 999, 31)]
    + [(1100, length, 1) for length in (2, 5, 16, 32)],
)
def test_short_axes_and_narrow_rows(name, shape):
    x = 1 + np.round(normal(shape, np.float64) * 8) / 1024  # with ties
    x[-1, shape[1] // 2 :, -1] = np.nan
    np.testing.assert_allclose(getattr(hg, name)(x, 1).numpy(), getattr(np, name)(x, 1), 1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 32, 33])
def test_running_sums_of_short_rows(length, dtype):
    x = np.round(100 * normal((9001, length))).astype(dtype)
    np.testing.assert_array_equal(hg.cumulative_sum(x, axis=1).numpy(), np.cumsum(x, 1))


@pytest.mark.parametrize("divisor_bits", [1, 8, 31, 51, 52, 63])
@pytest.mark.parametrize("dividend_bits", [8, 31, 51, 52, 54, 63])
def test_integer_division_is_exact(dividend_bits, divisor_bits):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**bits), 2**bits, 3000) for bits in (dividend_bits, divisor_bits))
    b[b == 0] = 1
    a[:1000] = a[:1000] // b[:1000] * b[:1000] + rng.integers(-1, 2, 1000)  # beside a multiple
    a[-4:], b[-4:] = [-(2**dividend_bits), 2**dividend_bits - 1] * 2, [1, 1, -1, -1]
    for dtype in (np.int64, np.int32, np.uint8):
        x, y = a.astype(dtype), b.astype(dtype)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal((hg.tensor(x) // hg.tensor(y)).numpy(), x // y)
            np.testing.assert_array_equal((hg.tensor(x) % hg.tensor(y)).numpy(), x % y)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int32, np.uint8, bool])
@pytest.mark.parametrize(
    ("length", "k"),
    [(1, 1), (8, 8), (32, 5), (33, 1), (33, 5), (64, 64), (70, 3), (3001, 5), (3001, 90)],
)
def test_top_k_keeps_ties_in_order_and_nan_largest(length, k, dtype, largest):
    ranks = np.random.default_rng(0).integers(0, 2 if dtype is bool else 200, (3, length, 2))
    x = ranks.astype(dtype)
    if x.dtype.kind == "f":
        x[ranks > 197], ranks[ranks > 197] = np.nan, 198
    expected = np.argsort(-ranks if largest else ranks, 1, kind="stable")[:, :k]
    np.testing.assert_array_equal(hg.top_k(x, k, 1, largest)[1].numpy(), expected)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "rising",
    [
        *(np.array([-np.inf, -2, -1e-44, 0, 1e-44, 2, np.inf, np.nan], x) for x in ("f4", "f8")),
        np.array([-(2**63), -(2**63) + 1, -1, 0, 1, 2**53, 2**63 - 2, 2**63 - 1]),
    ],
)
@pytest.mark.parametrize("length", [43, 65, 1001])
def test_extreme_values_sort_stably(length, rising, descending):
    ranks = np.random.default_rng(0).integers(0, 8, (5, length))
    x = rising[ranks]
    if x.dtype.kind == "f":  # the sign of a zero or a NaN does not count
        x[:, ::2] = np.where((x == 0) | np.isnan(x), -x, x)[:, ::2]
    expected = np.argsort(-ranks if descending else ranks, kind="stable")
    np.testing.assert_array_equal(hg.argsort(x, descending=descending).numpy(), expected)
    np.testing.assert_array_equal(hg.argsort(x.T.copy(), 0, descending).numpy(), expected.T)


@pytest.mark.parametrize("count", [0, 1, 2, 50, 1000, 100_003])
def test_a_permutation_is_the_order_of_random_keys(thread_counts, count):
    hg.random.seed(count)
    keys = hg.random.randint(count, low=-(2**63), high=2**63).numpy()
    expected = np.argsort(keys, kind="stable")
    for _ in thread_counts:
        hg.random.seed(count)
        np.testing.assert_array_equal(hg.random.permutation(count).numpy(), expected)


def test_keys_that_differ_only_in_their_last_bits_or_not_at_all():
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(-(2**62), 2**62, 300), 5000) + rng.integers(0, 9, 5000)
    order = order_random_keys(hg.tensor(keys)).numpy()
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("shape", [(3, 17, 5), (5, 2100, 16), (2, 3, 1030, 7)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sum", "max", "var", "prod"])
def test_short_rows_whose_results_are_far_apart(name, dtype, shape):
    x = np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(dtype)
    if name == "prod":  # a partial product overflows, so that all are done again carefully
        x[..., :4] *= float(np.finfo(dtype).max) ** np.array([0.6, 0.6, -0.6, -0.6])
    found = getattr(hg, name)(hg.moveaxis(hg.tensor(x), 0, -2), axis=-1)
    wide = np.moveaxis(x, 0, -2).astype(np.float64)
    expected = np.exp(np.log(wide).sum(-1)) if name == "prod" else getattr(np, name)(wide, axis=-1)
    np.testing.assert_allclose(found.numpy(), expected, 1e-5 if dtype is np.float32 else 1e-11)


@pytest.mark.parametrize("columns", [1, 2, 3, 5, 15, 16, 17, 31, 1500])
def test_a_value_for_each_row_keeps_its_bits(columns):
    """Some of these integers are signalling NaNs or subnormal, if they are taken for floats."""
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (700, 1), np.int32)
    values[:3, 0] = 0x7F800001, 1, -(2**31)
    found = hg.tensor(values) + hg.zeros((700, columns), dtype="int32")
    np.testing.assert_array_equal(found.numpy(), np.broadcast_to(values, (700, columns)))
