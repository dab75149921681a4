"""kernels.softmax_cross_entropy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, assert_within, dtypes, layouts, make, sizes, wide

import hotgrad as hg
from hotgrad.kernels import softmax_cross_entropy

LN2 = np.log(2)
# Few rows, rows across the lanes, long rows, and rows that threads share.
PATHS = [(1, 2), (40, 2), (3, 100), (2, 70_000)]
rows = st.tuples(sizes) | st.sampled_from([(), (2, 3), (3, 1, 11)])
label_dtypes = st.sampled_from(["int64", "int32", "uint16", ">i8", "uint64"])


def check(logits, labels, ignore_index=None, label_smoothing=0.0):
    classes, x = logits.shape[-1], wide(logits)
    soft = labels.dtype.kind == "f"
    targets = wide(labels) if soft else labels[..., None] == np.arange(classes)
    targets = targets * (1 - label_smoothing) + label_smoothing / classes
    targets = targets if soft else targets * np.asarray(labels != ignore_index)[..., None]
    shifted = x - x.max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    mass = targets.sum(-1, keepdims=True)
    loss, backprop = softmax_cross_entropy(
        logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    expected = -(targets * logs).sum(-1)
    assert_within(loss, expected, expected + mass[..., 0], logits.dtype.name)
    chances = np.exp(logs) * mass
    assert_within(backprop, chances - targets, chances * (1 - logs) + targets, logits.dtype.name)


@given(
    rows,
    sizes.filter(bool),
    dtypes,
    layouts,
    label_dtypes,
    st.sampled_from([None, 0]),
    st.sampled_from([0, 0.1, 1]),
)
def test_integer_labels(rows, classes, dtype, layout, label_dtype, ignored, smoothing):
    labels = np.asarray(np.random.default_rng(1).integers(classes, size=rows), label_dtype)
    labels = LAYOUTS["reversed"](labels) if rows else labels
    check(make((*rows, classes), dtype, layout), labels, ignored, smoothing)


@given(rows, sizes.filter(bool), dtypes, layouts, layouts, st.sampled_from([0, 0.3]))
def test_probabilities(rows, classes, dtype, left, right, smoothing):
    shape = (*rows, classes)
    check(
        make(shape, dtype, left), LAYOUTS[right](abs(make(shape, dtype, seed=1))), None, smoothing
    )


@pytest.mark.parametrize("shape", [(3, 150_001), (9000, 3), (70, 5000)])
def test_large_inputs_at_any_thread_count(shape, thread_counts):
    logits, labels = 3 * make(shape), np.arange(shape[0]) % 3
    check(logits, labels, 1, 0.1)
    assert (
        len({b"".join(map(bytes, softmax_cross_entropy(logits, labels))) for _ in thread_counts})
        == 1
    )


def test_known_losses():
    loss, _ = softmax_cross_entropy(np.float32([[1, 1, 1, 1], [1, 2, 3, 4]]), [3, 0])
    np.testing.assert_allclose(loss, [1.386294, 3.440190], 1e-6)


@pytest.mark.parametrize("shape", PATHS)
@pytest.mark.parametrize("value", [1, 1e4, 1e8])
def test_large_equal_logits_beside_minus_infinity(shape, value):
    logits = np.full(shape, -np.inf, np.float32)
    logits[:, [0, -1]] = value
    loss, backprop = softmax_cross_entropy(logits, np.zeros(shape[0], np.uint8))
    np.testing.assert_allclose(loss, LN2, 1e-6)
    assert backprop[0].tolist() == [-0.5, *[0] * (shape[1] - 2), 0.5]


@pytest.mark.parametrize("shape", PATHS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_logit_spoils_its_own_row_unless_that_is_ignored(shape, poison):
    logits, labels = make((shape[0] + 2, shape[1])), np.zeros(shape[0] + 2, int)
    logits[:2, -1], labels[1] = poison, -100
    loss, backprop = softmax_cross_entropy(logits, labels, ignore_index=-100)
    assert np.isnan([loss[0], *backprop[0]]).all()
    assert not np.any([loss[1], *backprop[1]])
    assert np.isfinite(backprop[2:]).all()


def test_a_probability_of_zero_beside_minus_infinity():
    loss, backprop = softmax_cross_entropy(np.float32([[0, -np.inf, 0]]), np.float32([[1, 0, 0]]))
    assert (loss[0], backprop.tolist()) == (np.float32(LN2), [[-0.5, 0, 0.5]])


@pytest.mark.parametrize(
    ("logits", "labels", "loss", "gradient"),
    [
        ([[0, 0], [5, -5]], [0, -1], LN2, [[-0.4, 0.4], [0, 0]]),
        ([[0, 0], [5, -5]], [-1, -1], 0, np.zeros((2, 2))),
        (np.zeros((0, 2)), np.zeros(0, int), 0, np.zeros((0, 2))),
    ],
)
def test_the_mean_counts_only_kept_rows(logits, labels, loss, gradient):
    found = hg.value_and_grad(hg.softmax_cross_entropy)(
        np.float32(logits), labels, ignore_index=-1, label_smoothing=0.2
    )
    np.testing.assert_allclose(found[0].item(), loss, 1e-6)
    np.testing.assert_allclose(found[1].numpy(), gradient, 1e-6)


@pytest.mark.parametrize("label", [3, -1, 2**32, np.uint64(2**63)])
def test_a_label_out_of_range_is_named_with_its_row(label):
    with pytest.raises(ValueError, match=f"softmax_cross_entropy: label {label} in row 1"):
        softmax_cross_entropy(np.zeros((2, 3)), np.array([0, label], type(label)))


@pytest.mark.parametrize(
    ("shape", "labels", "options", "error", "says"),
    [
        ((2, 0), [0, 0], {}, ValueError, "no classes"),
        ((2, 3), [0], {}, ValueError, r"\(1,\).*\(2, 3\)"),
        ((2, 3), [0.0, 1.0], {}, ValueError, r"float64 labels of shape \(2,\)"),
        ((2, 3), [True, False], {}, TypeError, "bool"),
        ((2, 3), [0, 1], {"label_smoothing": -0.1}, ValueError, "-0.1"),
        ((2, 3), [0, 1], {"ignore_index": 0.5}, TypeError, "0.5"),
        ((1, 2), [[0.5, 0.5]], {"ignore_index": 0}, ValueError, "ignore_index"),
    ],
)
def test_bad_input_is_named(shape, labels, options, error, says):
    with pytest.raises(error, match=f"softmax_cross_entropy.*{says}"):
        softmax_cross_entropy(np.zeros(shape), labels, **options)
