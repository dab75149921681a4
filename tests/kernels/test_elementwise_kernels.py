"""bias_add, its gradient, and broadcast_mul."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes
from layouts import assert_within, dtypes, layouts, make, out_layouts, poisoned, sizes, wide

import hotgrad as hg
from hotgrad import kernels

shapes = array_shapes(max_dims=5, min_side=0, max_side=7) | st.tuples(sizes, sizes)
LARGE = [
    ((50_000, 3), (3,)),
    ((301, 257), (301, 1)),
    ((9, 33, 14, 14), (33, 1, 1)),
    ((600, 1), (500,)),
]


@given(shapes, st.data(), dtypes, layouts, layouts, out_layouts)
def test_bias_add_and_its_gradient(shape, data, dtype, left, right, out):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, bias = make(shape, dtype, left), make(shape[axis], dtype, right, 1)
    expected = np.moveaxis(np.moveaxis(wide(x), axis, -1) + bias, -1, axis)
    result = kernels.bias_add(x, bias, axis=axis, out=poisoned(shape, dtype, out))
    assert_within(result, expected, np.abs(expected), dtype)
    others = tuple(each for each in range(len(shape)) if each != axis % len(shape))
    sums = kernels.bias_add_grad(x, axis=axis)
    assert_within(sums, wide(x).sum(others), np.abs(wide(x)).sum(others), dtype)


@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=6, min_side=0, max_side=5).map(
        lambda s: s[0]
    )
    | st.tuples(sizes, sizes).flatmap(lambda s: st.permutations([s, (s[0], 1), s[1:]]))
    | st.sampled_from(LARGE),
    dtypes,
    layouts,
    layouts,
    out_layouts,
)
def test_broadcast_mul(shapes, dtype, left, right, out):
    a, b = make(shapes[0], dtype, left), make(shapes[1], dtype, right, 1)
    expected = wide(a) * wide(b)
    result = kernels.broadcast_mul(a, b, out=poisoned(expected.shape, dtype, out))
    assert_within(result, expected, np.abs(expected), dtype)


def test_an_output_too_large_for_the_caches():
    x, bias = make((hg.get_config()["cache_bytes"][2] // 4000 + 1, 1001)), make(1001)
    np.testing.assert_array_equal(kernels.bias_add(x, bias), x + bias)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x, x),
        lambda x: (x[:-1], x[:-1], x[1:]),
        lambda x: (x, x[0], x),
        lambda x: (x, x, x.T),
        lambda x: (x[::-1], x[:, :1], x),
    ],
)
def test_out_may_overlap_an_operand(views):
    a, b, out = views(make((70, 70)))
    expected = a * b
    np.testing.assert_array_equal(kernels.broadcast_mul(a, b, out=out), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_does_not_stall(axis):
    ones = np.broadcast_to(np.ones(2, np.float32), (2**25, 2))
    assert kernels.bias_add_grad(ones.T if axis == 0 else ones, axis=axis).tolist() == [2**25] * 2


@pytest.mark.parametrize("shape", [(40_000, 3), (3, 90_000), (700, 1300), (20, 33, 500)])
def test_the_thread_count_changes_no_bits(shape, thread_counts):
    x = make(shape)
    sums = {
        b"".join(kernels.bias_add_grad(x, axis=axis).tobytes() for axis in range(x.ndim))
        + kernels.broadcast_mul(x, x[0]).tobytes()
        for _ in thread_counts
    }
    assert len(sums) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_nan_comes_out_of_any_lane(dtype):
    for length in range(1, 68):
        holes = np.eye(length, dtype=bool)
        x = hg.tensor(np.where(holes, np.nan, make((length, length))), dtype)
        for result in (hg.relu(x), hg.maximum(x, 0.5), hg.maximum(0.5, x), hg.minimum(0.5, x)):
            np.testing.assert_array_equal(np.isnan(result.numpy()), holes)
        for axis in (0, 1):
            assert np.isnan([hg.max(x, axis).numpy(), hg.min(x, axis).numpy()]).all()
            assert hg.argmax(x, axis).tolist() == list(range(length))


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda x: kernels.bias_add(x, x[0], axis=0), ValueError, r"bias_add.*\(3,\).*\(2, 3\)"),
        (lambda x: kernels.bias_add(x, x), ValueError, r"bias_add.*\(2, 3\)"),
        (lambda x: kernels.bias_add(x, x[0], axis=2), ValueError, "bias_add: axis 2"),
        (lambda x: kernels.bias_add(x, x[0], out=x[0]), ValueError, r"bias_add.*\(3,\)"),
        (lambda x: kernels.bias_add_grad(x, axis=1.0), TypeError, "bias_add_grad.*1.0"),
        (lambda x: kernels.bias_add_grad(x > 0), TypeError, "bias_add_grad.*bool"),
        (lambda x: kernels.broadcast_mul(x, x.T, out=x), ValueError, r"broadcast_mul.*\(3, 2\)"),
        (lambda x: kernels.broadcast_mul(x, None), TypeError, "broadcast_mul"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, says):
    x = np.ones((2, 3))
    with pytest.raises(error, match=says):
        call(x)
    assert np.all(x == 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [2, 3, 46, 64, 200])
@pytest.mark.parametrize("rows", [33, 129, 1000])
def test_a_row_that_is_repeated_over_middle_axes(dtype, rows, columns):
    x = make((3, rows, columns), dtype, "plain")
    masks = make((3, 1, 2 * columns), dtype, "plain", 1)
    for mask in masks[..., :columns], masks[..., ::2], masks[..., :1]:
        np.testing.assert_array_equal(kernels.broadcast_mul(x, mask), x * mask)
        found = hg.where(hg.asarray(mask) > 0, hg.asarray(x), 2.0)
        np.testing.assert_array_equal(found.numpy(), np.where(mask > 0, x, 2))
