"""Recurrent layers and losses under autocast, against the CPU's in float64."""

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import normal
from test_general_kernels import with_gradients

import hotgrad as hg
from hotgrad.kernels.cuda.kernels import linear_loss
from hotgrad.ops.nn.linear_loss import FEWEST_CLASSES
from hotgrad.ops.nn.recurrent import Inputs, recur
from hotgrad.ops.precision import widened

slow = pytest.mark.slow
ROUNDING = 2**-8


def check(function, arrays, wrap, roundings):
    """Each result's error is a few roundings to bfloat16 of its largest element."""
    expected = with_gradients(function)(*(hg.tensor(x, "float64") for x in arrays))
    run = wrap(with_gradients(function))
    with hg.device("cuda"), hg.autocast():
        for _ in range(3 if wrap is hg.function else 1):
            actual = run(*map(hg.tensor, arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        allowed = roundings * ROUNDING * np.abs(theirs.numpy()).max(initial=0)
        np.testing.assert_allclose(ours.numpy().astype(float), theirs.numpy(), 0, allowed)


def plainly(function):
    return function


@pytest.mark.parametrize(
    ("kind", "sizes", "padded", "wrap", "dtype"),
    [
        ("LSTM", (2, 2, 2, 8), True, hg.function, "float32"),
        pytest.param("LSTM", (33, 5, 24, 64), False, hg.function, "float32", marks=slow),
        pytest.param("GRU", (33, 5, 24, 64), True, hg.function, "float32", marks=slow),
        pytest.param("GRU", (5, 4, 3, 7), True, plainly, "float32", marks=slow),
        pytest.param("LSTM", (5, 4, 3, 12), True, plainly, ml_dtypes.bfloat16, marks=slow),
    ],
)
def test_recurrent_layers(kind, sizes, padded, wrap, dtype, library):
    batch, length, features, units = sizes
    lengths = 1 + np.arange(batch) % length if padded else None

    def run(x, hidden, cell, weight_ih, weight_hh, bias_ih, bias_hh, head):
        state = hidden, cell if kind == "LSTM" else None
        given = lengths if lengths is None else hg.tensor(lengths)
        inputs = Inputs(x, weight_ih, weight_hh, bias_ih, bias_hh, *state, given)
        results = [recur(kind, inputs, reverse) for reverse in (False, True)]
        parts = [x.reshape(-1) for out, end in results for x in (out @ head, *end, cell)]
        return widened(hg.concat(parts))

    rows = (4 if kind == "LSTM" else 3) * units
    shapes = (batch, length, features), *[(batch, units)] * 2, (rows, features), (rows, units)
    shapes += (rows,), (rows,), (units, 2)
    arrays = [(normal(x, seed=at) * x[-1] ** -0.25).astype(dtype) for at, x in enumerate(shapes)]
    check(run, arrays, wrap, 4)
    assert library is None or {call.precision for call in library.calls} == {"bfloat16"}


def test_a_forget_gate_that_is_nearly_open_keeps_its_slope(library):
    def run(bias):
        x, weight, state = hg.ones((1, 2, 1), bias.dtype), hg.zeros((4, 1), bias.dtype), bias[:1]
        inputs = Inputs(x, weight, weight, bias, None, *[state[None]] * 2, None)
        return recur("LSTM", inputs, False)[1][1].sum()

    bias, gradient = np.float32([1, 7, 0, 0]), hg.function(hg.grad(run))
    with hg.device("cuda"), hg.autocast():
        actual = [gradient(hg.tensor(bias)) for _ in range(3)][-1]
    np.testing.assert_allclose(actual.numpy(), hg.grad(run)(hg.tensor(bias)).numpy(), 4 * ROUNDING)


@pytest.mark.parametrize(
    ("rows", "classes", "options", "wrap"),
    [
        (9, 9, {"reduction": "none"}, plainly),
        pytest.param(27, 1031, {"ignore_index": 3}, hg.function, marks=slow),
        pytest.param(27, 9001, {"label_smoothing": 0.25}, hg.function, marks=slow),
    ],
)
def test_the_fused_loss_of_an_odd_vocabulary(rows, classes, options, wrap, library, monkeypatch):
    monkeypatch.setattr("hotgrad.ops.nn.linear_loss.FEWEST_CLASSES", 2)
    monkeypatch.setattr(linear_loss, "BLOCK_BYTES", 2 * 8 * classes)
    labels = (np.arange(rows) * 3) % classes
    labels[-1] = classes - 1

    def loss(x, weight, bias):
        return hg.linear_cross_entropy(x, weight, labels, bias, **options)

    shapes = (rows, 8), (classes, 8), (classes,)
    check(loss, [normal(shape, seed=at) / 2 for at, shape in enumerate(shapes)], wrap, 4)


@slow
@pytest.mark.parametrize("classes", [13, 1029])
def test_the_loss_of_sliced_logits(classes, library):
    def loss(x, weight):
        return hg.softmax_cross_entropy(hg.linear(x, weight)[:, :-1], np.ones((2, 3), int))

    check(loss, [normal((2, 4, 8)) / 2, normal((classes, 8), seed=1) / 2], hg.function, 4)


@slow
def test_a_softmax_between_products():
    def attend(q, k, v):
        return hg.softmax(q @ k) @ v

    check(attend, [normal((8, 8), seed=seed) / 2 for seed in range(3)], hg.function, 4)


@slow
@pytest.mark.parametrize("rows", [0, 3])
def test_a_traced_linear_layer_and_its_loss(rows):
    def loss(x, weight, bias):
        logits = hg.linear(x, weight, bias)
        return hg.softmax_cross_entropy(logits, np.arange(rows), reduction="sum")

    shapes = (rows, 2), (FEWEST_CLASSES, 2), (FEWEST_CLASSES,)
    check(loss, [normal(shape, seed=at) / 2 for at, shape in enumerate(shapes)], hg.function, 4)
