"""Products whose b was packed ahead of time, and whose operands are bfloat16 in any mixture."""

from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.core.dispatch import read
from hotgrad.kernels.arrays.planning import Planning
from hotgrad.kernels.launchers.products import fused_product, pack
from tests.kernels.test_bfloat16_products import LAYOUTS, SIZES, drawn, rounded


def array(values):
    return None if values is None else read(hg.asarray(values), "")


def multiply(addend, a, b, mask, autocast=False, dtype=None, packed=None):
    operands = map(array, (addend, a, b, mask))
    return fused_product(*operands, False, False, False, True, autocast, dtype, packed).numpy()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [*SIZES, (300, 700, 1100), (40, 9000, 64)])
def test_packing_ahead_changes_no_bit(rows, depth, columns, autocast):
    for layout, dtype in product(LAYOUTS[:3], (np.float32, bfloat16)):
        a, b = drawn(rows, depth), layout(drawn(depth, columns, dtype=dtype))
        packed = pack(array(b), rows, autocast)
        np.testing.assert_array_equal(
            multiply(None, a, b, None, autocast, packed=packed),
            multiply(None, a, b, None, autocast),
        )


def test_the_packed_copy_is_what_is_read():
    a, b = drawn(100, 90), drawn(90, 300)
    found = multiply(None, a, np.ones_like(b), None, packed=pack(array(b), 100, False))
    np.testing.assert_allclose(found, np.maximum(a.astype(float) @ b, 0), atol=1e-4)


def test_a_plan_owns_the_memory():
    with Planning() as launches:
        packed = pack(array(drawn(90, 300)), 100, False)
    assert [each.operands[0] for each in launches] == [packed]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 70, 600), (45, 64, 83), (40, 1100, 70)])
def test_any_operand_may_be_bfloat16(rows, depth, columns, layout):
    shapes = (rows, columns), (rows, depth), (depth, columns), (rows, columns)
    addend, a, b, mask = values = [rounded(drawn(*x) + at / 9) for at, x in enumerate(shapes)]
    expected = np.maximum(a @ b + addend, 0) * (mask > 0)
    for *dtypes, out in product((np.float32, bfloat16), repeat=5):
        operands = [layout(x.astype(dtype)) for x, dtype in zip(values, dtypes, strict=True)]
        found = multiply(*operands, dtype=np.dtype(out))
        assert found.dtype == out
        bound = 2**-8 if out is bfloat16 else 1e-5
        np.testing.assert_allclose(found.astype(float), expected, bound, 3e-7 * depth)
