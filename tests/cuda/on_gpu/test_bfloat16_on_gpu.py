"""bfloat16 tensors on the GPU, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import hotgrad as hg

BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize("count", [3, 8, 16])
def test_rounding_is_to_nearest_with_ties_to_even(count):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1 + 2**-8 + 2**-20]
    values = np.resize(np.float32([*ties, np.nan, np.inf, 3.4e38, -0.0, 1e-39, 0.1]), count)
    narrow = hg.astype(hg.tensor(values, device="cuda"), "bfloat16")
    wanted = values.astype(BFLOAT16).astype(np.float32)
    np.testing.assert_array_equal(narrow.numpy().astype(np.float32), wanted)
    np.testing.assert_array_equal(hg.astype(narrow, "float32").numpy(), wanted)


def test_a_fused_chain_rounds_after_each_op_as_plain_ops_do():
    x = np.random.default_rng(0).normal(size=(3, 8)).astype(BFLOAT16)
    traced = hg.function(lambda x: x * x + x)
    for _ in range(3):
        np.testing.assert_array_equal(traced(hg.tensor(x, device="cuda")).numpy(), x * x + x)
