"""kernels.matmul beside NumPy's in float64."""

import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    LAYOUTS,
    assert_within,
    dtypes,
    layouts,
    make,
    out_layouts,
    poisoned,
    sizes,
    wide,
)

from hotgrad import kernels

# One for each path: packed blocks, streamed rows, inner products, a split depth, and the rest.
LARGE = [
    (130, 700, 1100),
    (3, 400, 1500),
    (1, 5000, 37),
    (900, 2500, 3),
    (1100, 300, 10),
    (9, 40_000, 7),
    (70, 5000, 66),
    (1, 300_000, 1),
    (700, 1, 900),
    (3000, 7, 45),
]
BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((0,), (1,))]


def check(a, b, out_layout=None):
    expected = wide(a) @ wide(b)
    out = poisoned(expected.shape, a.dtype.name, out_layout)
    result = kernels.matmul(a, b, out=out)
    assert out is None or result is out
    assert_within(result, expected, np.abs(wide(a)) @ np.abs(wide(b)), a.dtype.name)


@given(sizes, sizes, sizes, dtypes, layouts, layouts, out_layouts)
def test_matrices(m, k, n, dtype, left, right, out):
    check(make((m, k), dtype, left), make((k, n), dtype, right, 1), out)


@given(st.sampled_from(BATCHES), st.data(), dtypes, layouts, layouts, out_layouts)
def test_batches_and_vectors(batches, data, dtype, left, right, out):
    m, k, n = (data.draw(st.integers(0, 40)) for _ in range(3))
    a = data.draw(st.sampled_from([(*batches[0], m, k), (k,)]))
    b = data.draw(st.sampled_from([(*batches[1], k, n), (k,)]))
    check(make(a, dtype, left), make(b, dtype, right, 1), out)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_shape_of_tile(dtype):
    a, b = make((14, 5), dtype), make((5, 131), dtype, seed=1)
    for rows in range(1, 15):
        for columns in range(1, 132):
            check(a[:rows], b[:, :columns])


@pytest.mark.parametrize("shape", LARGE, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_products(shape, dtype):
    m, k, n = shape
    a, b = make((m, k), dtype), make((k, n), dtype, seed=1)
    for left, right, out in [
        ("plain", "plain", None),
        ("transposed", "step 2", "plain"),
        ("rows reversed", "transposed", "fortran"),
        ("step 2", "rows reversed", "step 2"),
    ]:
        check(LAYOUTS[left](a), LAYOUTS[right](b), out)


@pytest.mark.parametrize("shape", [*LARGE, (50, 9, 13, 11)], ids=str)
def test_the_thread_count_changes_no_bits(shape, thread_counts):
    *batch, m, k, n = shape
    a, b = make((*batch, m, k)), make((*batch, k, n), seed=1)
    pairs = [(a, b), (LAYOUTS["transposed"](a), b), (a, LAYOUTS["transposed"](b))]
    assert (
        len({tuple(kernels.matmul(*pair).tobytes() for pair in pairs) for _ in thread_counts}) == 1
    )


def test_an_empty_depth_gives_zeros_in_reused_memory():
    kernels.broadcast_mul(np.full((3, 2), np.nan), 1.0)
    assert kernels.matmul(np.ones((3, 0)), np.ones((0, 2))).tolist() == [[0, 0]] * 3


def test_what_out_held_does_not_matter():
    out = np.full((7, 13), np.nan, np.float32)
    kernels.matmul(np.ones((7, 5), np.float32), np.ones((5, 13), np.float32), out=out)
    assert np.all(out == 5)


@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_nan_and_infinity_reach_their_own_row_and_column_alone(layout):
    for place in range(37):
        a, b = np.ones((9, 37), np.float32), np.ones((37, 37), np.float32)
        a[place % 9, place], b[36 - place, place] = np.nan, np.inf
        expected = np.einsum("ik,kj->ij", a, b)
        np.testing.assert_array_equal(kernels.matmul(a, LAYOUTS[layout](b)), expected)


def test_out_may_overlap_an_operand():
    a = make((90, 90), "float64")
    expected = a @ a.T
    kernels.matmul(a, a.T, out=a)
    np.testing.assert_allclose(a, expected, atol=1e-12)


def test_other_buffers_lists_and_mixed_dtypes():
    vector = array.array("f", [1, 2])
    assert kernels.matmul(memoryview(vector), [[0.5], [2]]).dtype == np.float32
    assert kernels.matmul(vector, np.array([0.1, 0.0])) == 0.1


@pytest.mark.parametrize(
    ("b", "out", "error", "says"),
    [
        (np.ones((4, 5)), None, ValueError, r"\(2, 3\) and \(4, 5\)"),
        (np.ones(()), None, ValueError, r"\(\)"),
        (np.ones((3, 2), np.int64), None, TypeError, "int64"),
        (np.ones((3, 2), np.float16), None, TypeError, "float16"),
        (np.ones((1,) * 17), None, ValueError, "17"),
        ("text", None, TypeError, "U4"),
        (np.ones((3, 2)), np.zeros((2, 3)), ValueError, r"\(2, 2\).*\(2, 3\)"),
        (np.ones((3, 2)), np.zeros((2, 2), np.float32), TypeError, "float32"),
        (np.ones((3, 2)), np.broadcast_to(0.0, (2, 2)), ValueError, "read-only"),
        (np.ones((3, 2)), [[0, 0]], TypeError, "list"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(b, out, error, says):
    with pytest.raises(error, match=f"matmul.*{says}"):
        kernels.matmul(np.ones((2, 3)), b, out=out)
    assert not np.any(out)
