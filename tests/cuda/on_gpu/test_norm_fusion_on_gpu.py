"""A batch norm that a trace has joined with its neighbours, on the GPU."""

import pytest
from op_table import checks
from test_norm_fusion import assert_as_in_pytorch, block, operands

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "training", "channels_last"),
    [("gated", True, True), ("residual", True, False), ("gated", False, False)],
)
def test_values_and_gradients_are_pytorch_s(name, training, channels_last):
    arrays = operands((2, 3, 2, 2), "float32", channels_last)
    assert_as_in_pytorch(block(name, training), checks.on("cuda", checks.replayed), arrays, 3e-6)
