"""Sums, norms and rotations of rows on the GPU, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import normal

import hotgrad as hg

BFLOAT16 = ml_dtypes.bfloat16
ROUNDING = {"float32": 1e-5, "float64": 1e-12, "bfloat16": 2**-8}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_rounds_to(actual, expected, dtype):
    assert (actual.dtype, actual.device) == (dtype, "cuda")
    tolerance = ROUNDING[np.dtype(dtype).name]
    floor = min(tolerance, 1e-5) * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.numpy().astype(float), expected, tolerance, floor)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 8), (0,)),
        slow((3000, 96), (0,)),
        slow((3000, 7), (0,)),
        slow((2, 160_000), (1,)),
        slow((0, 3), (0,)),
    ],
)
@pytest.mark.parametrize("dtype", [BFLOAT16, slow("float32")])
def test_sums_are_rounded_once_and_the_same_each_time(shape, axes, dtype):
    x = normal(shape, dtype)
    first, second = (hg.sum(hg.tensor(x, device="cuda"), axes) for _ in range(2))
    assert_rounds_to(first, x.astype(float).sum(axes), dtype)
    np.testing.assert_array_equal(first.numpy(), second.numpy())


def test_a_broadcast_bfloat16_tensor_gets_the_sum_of_its_gradients():
    x, bias = normal((2, 3, 4), BFLOAT16), normal((1, 4), BFLOAT16)
    with hg.device("cuda"):
        found = hg.grad(lambda bias: ((hg.tensor(x) + bias) * hg.tensor(x)).sum())(hg.tensor(bias))
    assert_rounds_to(found, x.astype(float).sum((0, 1))[None], BFLOAT16)
