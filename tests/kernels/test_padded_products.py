"""Products with rows of zeros, as the gradients of a padded batch have."""

import numpy as np
import pytest
from layouts import assert_within, make, poisoned, wide
from test_many_threads import one_result

import hotgrad as hg
from hotgrad import kernels

ROWS_SKIPPED, STEPS_SKIPPED = "zeros: rows skipped", "zeros: steps of the depth skipped"
PADDING = {
    "ends of texts": lambda row: row % 61 >= 20 + row // 61 * 7 % 40,
    "every second": lambda row: row % 2 == 0,
    "a long start": lambda row: row < 0.8 * len(row),
    "a long end": lambda row: row > 3,
    "everything": lambda row: row >= 0,
}
each_padding = pytest.mark.parametrize("padding", PADDING)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def padded(shape, dtype="float32", padding="ends of texts"):
    array = make(shape, dtype, seed=1)
    array[PADDING[padding](np.arange(len(array)))] = 0
    return array


def check(thread_counts, a, b, path, out_layout=None):
    def multiply():
        out = poisoned((len(a), b.shape[1]), a.dtype.name, out_layout)
        return [kernels.matmul(a, b, out=out)]

    (product,) = one_result(multiply, thread_counts, path)
    assert_within(product, wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b)), a.dtype.name)


@each_padding
@each_dtype
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_an_input_s_gradient(thread_counts, padding, dtype, layout):
    weight = make((531, 333), dtype, layout)
    check(thread_counts, padded((307, 531), dtype, padding), weight, ROWS_SKIPPED)


@each_padding
@each_dtype
@pytest.mark.parametrize("zeros_on_the_left", [True, False])
@pytest.mark.parametrize(("tokens", "widths"), [(1111, (131, 333)), (4300, (67, 75))])
def test_a_weight_s_gradient(thread_counts, padding, dtype, zeros_on_the_left, tokens, widths):
    factors = padded((tokens, widths[0]), dtype, padding), make((tokens, widths[1]), dtype)
    a, b = factors if zeros_on_the_left else reversed(factors)
    check(thread_counts, a.T, b, STEPS_SKIPPED)


@pytest.mark.parametrize("out_layout", ["transposed", "step 2"])
def test_a_strided_output(thread_counts, out_layout):
    check(thread_counts, padded((700, 150)).T, make((700, 300)), STEPS_SKIPPED, out_layout)


@pytest.mark.parametrize("place", [0, 77, 129])
def test_one_tiny_value_keeps_its_row(place):
    a, b = np.zeros((200, 130), np.float32), make((200, 130))
    a[99, place] = 1e-30
    np.testing.assert_array_equal(kernels.matmul(a, b.T)[99], a[99, place] * b[:, place])
    np.testing.assert_array_equal(kernels.matmul(a.T, b)[place], a[99, place] * b[99])
    np.testing.assert_array_equal(kernels.matmul(b.T, a)[:, place], a[99, place] * b[99])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("column", [0, 129])
def test_zero_times_what_is_not_finite_is_nan(value, column):
    zeros, other = np.zeros((200, 130), np.float32), make((200, 130))
    other[199, column] = value
    for a, b in [(zeros, other.T), (zeros.T.copy(), other), (zeros.T, other), (other.T, zeros)]:
        with np.errstate(invalid="ignore"):
            expected = (a[:, :, None] * b).sum(1)
        assert np.isnan(expected).any()
        np.testing.assert_array_equal(kernels.matmul(a, b), expected)


def test_skipped_rows_still_get_their_bias_and_relu():
    x, weight, bias = padded((200, 600)), make((90, 600)), make((90,))
    layer = hg.function(lambda x, weight, bias: hg.relu(hg.linear(x, weight, bias)))
    expected = np.maximum(wide(x) @ wide(weight).T + bias, 0)
    for _ in range(3):
        result = layer(*map(hg.tensor, (x, weight, bias))).numpy()
        np.testing.assert_allclose(result, expected, 0, 1e-4)


def test_a_replay_finds_the_padding_of_each_batch():
    x, product = make((500, 100)), hg.function(lambda gradient, x: gradient.T @ x)
    for gradient in [*(padded((500, 80), padding=each) for each in PADDING), make((500, 80))]:
        result = product(hg.tensor(gradient), hg.tensor(x)).numpy()
        np.testing.assert_allclose(result, wide(gradient).T @ wide(x), 0, 1e-4)
