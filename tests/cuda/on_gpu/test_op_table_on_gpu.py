"""Walk the op table on the GPU."""

import pytest
from gpu_arrays import SIMULATED
from op_table import TABLE, checks
from op_table.record import FLOATS

pytestmark = pytest.mark.slow
ON_GPU = checks.on("cuda")


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_values(row):
    for dtype in ("float32", *row.keeps[:1]) if SIMULATED else (*FLOATS, *row.keeps, *row.promotes):
        checks.check_values(row, dtype, wrap=ON_GPU)
    checks.check_bad_inputs(row, ON_GPU)


@pytest.mark.skipif(SIMULATED, reason="the simulator is too slow")
@pytest.mark.parametrize("row", TABLE, ids=str)
def test_layouts_large_operands_derivatives_and_replays(row):
    for layout in checks.LAYOUTS:
        checks.check_values(row, "float32", layout, ON_GPU)
    checks.check_values(row, "float32", wrap=ON_GPU, calls=row.large)
    checks.check_values(row, "float32", wrap=checks.on("cuda", checks.replayed))
    if row.differentiable:
        checks.check_reverse(row, wrap=ON_GPU)


@pytest.mark.skipif(SIMULATED, reason="the simulator is too slow")
@pytest.mark.parametrize("row", TABLE, ids=str)
def test_bfloat16(row):
    checks.check_values(row, "bfloat16", wrap=ON_GPU)
