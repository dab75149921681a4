"""Selections, random numbers and variances, along each path of their kernels."""

import numpy as np
import pytest
from gpu_arrays import assert_as_on_cpu, each_float, normal, sized

import hotgrad as hg
from hotgrad.kernels.cuda.kernels import sorting

slow = pytest.mark.slow


def with_extremes(shape, dtype):
    """Many ties, the ends of the dtype's range, and NaN and zero with either sign."""
    rng = np.random.default_rng(0)
    x = rng.integers(-shape[1], shape[1], shape).astype(dtype)
    if x.dtype.kind == "f":
        tiny = np.finfo(dtype).smallest_subnormal
        ends = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf, tiny, -tiny], dtype)
    else:
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x.flat[rng.permutation(x.size)[: 2 * ends.size]] = np.tile(ends, 2)
    return x


def stable_order(x, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=slow) for x in ("float64", "int32", "int64"))]
)
@pytest.mark.parametrize(
    ("shape", "counts"),
    sized(
        [((1, 130), [3, 130])],
        [
            ((37, 100), [1, 16, 17, 100]),
            ((2, 4096), [10, 33, 700, 4096]),
            ((1, 50_257), [50, 1024, 1025, 5000]),
            ((2, 8195), [5, 2000, 8195]),
        ],
    ),
)
def test_selections_keep_the_order_of_ties_and_the_bits_of_values(shape, counts, dtype):
    x = with_extremes(shape, dtype)
    given = hg.tensor(x, device="cuda")
    for descending in (False, True):
        order = stable_order(x, descending)
        for count in counts:
            found = hg.top_k(given, count, largest=descending)[1]
            np.testing.assert_array_equal(found.numpy(), order[:, :count])
        values = hg.sort(given, descending=descending).numpy()
        assert values.tobytes() == np.take_along_axis(x, order, 1).tobytes()


def test_a_selection_from_many_tiles_takes_two_launches(driver_calls):
    x = hg.tensor(normal(9 * sorting._TILE), device="cuda")
    driver_calls.clear()
    hg.top_k(x, 5)
    assert [call[0] for call in driver_calls].count("cuLaunchKernel") == 2 + 1  # and the gather


@each_float
@pytest.mark.parametrize("count", sized([268], [4, 20, 100_004]))
def test_draws_in_vectors_are_the_cpu_s_stream(count, dtype):
    def draws(x):
        hg.random.seed(5)
        made = [hg.random.uniform(count, dtype=dtype), hg.random.normal(count, dtype=dtype)]
        return [*made, hg.dropout(x[:count], 0.3), hg.dropout(x[1:], 0.3)]

    assert_as_on_cpu(draws, normal(count + 1, dtype), tolerance=1e-6)


@pytest.mark.parametrize("count", sized([40], [44, 45, 100_008]))
def test_dropout_of_bfloat16_is_the_cpu_s(count):
    x, found = normal(count).astype(pytest.importorskip("ml_dtypes").bfloat16), []
    for device in ("cpu", "cuda"):
        hg.random.seed(5)
        found.append(hg.dropout(hg.tensor(x, device=device), 0.3).numpy().tobytes())
    assert found[0] == found[1]


@each_float
@pytest.mark.parametrize("count", sized([20], [16, 131, 1024, 1025, 4096, 8192]))
def test_the_variance_of_rows_is_one_launch_even_for_extreme_ones(count, dtype, driver_calls):
    x = normal((4, count), dtype) * np.array([[1], [1e30], [1e-30], [1]], dtype)
    x[3] += 1e4
    given = hg.tensor(x, device="cuda")
    driver_calls.clear()
    found, pull_back = hg.vjp(lambda x: hg.std(x, -1), given)
    assert [call[0] for call in driver_calls].count("cuLaunchKernel") == 1
    wide = x.astype("float64")
    deviations = wide.std(-1, keepdims=True)
    np.testing.assert_allclose(found.numpy(), deviations[:, 0], 2e-6)
    slopes = (wide - wide.mean(-1, keepdims=True)) / deviations
    found = pull_back(hg.full_like(found, count))[0]
    np.testing.assert_allclose(found.numpy(), slopes, 1e-5, 1e-5)
