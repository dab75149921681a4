"""A batch norm that a trace has joined with its neighbours, on the GPU."""

import pytest
from gpu_arrays import sized
from op_table import checks
from test_norm_fusion import assert_as_in_pytorch, block, operands

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "training", "channels_last"),
    [("gated", True, True), ("residual", True, False), ("gated", False, False)],
)
@pytest.mark.parametrize("shape", sized([(2, 3, 2, 2)], [(3, 12, 5, 7)]))
def test_values_and_gradients_are_pytorch_s(shape, name, training, channels_last):
    arrays = operands(shape, "float32", channels_last)
    assert_as_in_pytorch(block(name, training), checks.on("cuda", checks.replayed), arrays, 3e-6)
