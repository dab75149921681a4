"""Derivatives where a formula has a corner, a tie, a zero or an overflow."""

import numpy as np
import pytest
from assertions import assert_close, gradients_of

import hotgrad as hg

INF = np.inf
CASES = {
    "relu": (hg.relu, [-1.0, 0.0, 1.0], [0, 0, 1]),
    "abs": (hg.abs, [-1.0, 0.0, 1.0], [-1, 0, 1]),
    "max": (hg.max, [4.0, 4.0, 1.0], [0.5, 0.5, 0]),
    "max of infinities": (hg.max, [-INF, -INF], [0.5, 0.5]),
    "min by rows": (lambda x: hg.min(x, 1), [[1.0, 1.0], [3.0, 2.0]], [[0.5, 0.5], [0, 1]]),
    "segment_max": (
        lambda x: hg.segment_max(x, [0, 1, 0, 0, 0], 3)[:2],
        [4.0, 4.0, 4.0, 1.0, 4.0],
        [1 / 3, 1, 1 / 3, 0, 1 / 3],
    ),
    "min at indices": (
        lambda x: x[:2].at[[0, -2, 1]].min(x[2:]),
        [1.0, 5.0, 1.0, 1.0, 2.0],
        [1 / 3, 0, 1 / 3, 1 / 3, 1],
    ),
    "maximum": (lambda x: hg.maximum(x, 1.0), [0.0, 1.0, 2.0], [0, 0.5, 1]),
    "minimum": (lambda x: hg.minimum(1.0, x), [0.0, 1.0, 2.0], [1, 0.5, 0]),
    "clip": (lambda x: hg.clip(x, 0, 1), [-1.0, 0.0, 0.5, 1.0, 2.0], [0, 1, 1, 1, 0]),
    "norm": (hg.norm, [0.0, 0.0], [0, 0]),
    "norm by rows": (lambda x: hg.norm(x, axis=1), [[0.0, 0.0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "3-norm": (lambda x: hg.norm(x, ord=3), [0.0, 0.0], [0, 0]),
    "std of equals": (hg.std, [2.0, 2.0], [0, 0]),
    "power 0": (lambda x: x**0, [0.0, 2.0], [0, 0]),
    "power 1": (lambda x: x**1, [0.0, -2.0], [1, 1]),
    "power 1.5": (lambda x: x**1.5, [0.0, 4.0], [0, 3]),
    "tensor powers of 0": (lambda x: x ** hg.tensor([0.0, 1, 2]), [0.0, 0.0, 0.0], [0, 1, 0]),
    "base 0": (lambda x: 0.0**x, [0.0, 2.0], [0, 0]),
    "prod with a zero": (hg.prod, [2.0, 0.0, 3.0], [0, 6, 0]),
    "prod with two zeros": (hg.prod, [0.0, 0.0, 3.0], [0, 0, 0]),
    "prod that underflows": (hg.prod, [1e-30, 1e-30], [1e-30, 1e-30]),
    "div_no_nan above": (lambda x: hg.div_no_nan(x, 0.0), [2.0], [0]),
    "div_no_nan below": (lambda x: hg.div_no_nan(2.0, x), [0.0, 2.0], [0, -0.5]),
    "divide by a tiny number": (lambda x: 1e-30 / x, [1e-25], [-1e20]),
    "softplus": (hg.softplus, [-1e4, 0.0, 1e4], [0, 0.5, 1]),
    "sigmoid": (hg.sigmoid, [-1e4, 0.0, 1e4], [0, 0.25, 0]),
    "silu": (hg.silu, [-1e4, 0.0, 1e4], [0, 0.5, 1]),
    "gelu": (hg.gelu, [-1e30, 0.0, 1e30], [0, 0.5, 1]),
    "gelu by tanh": (lambda x: hg.gelu(x, "tanh"), [-1e30, 0.0, 1e30], [0, 0.5, 1]),
    "logaddexp": (lambda x: hg.logaddexp(x, 1e8), [-INF, 1e8, INF], [0, 0.5, 1]),
    "logaddexp of nothing": (lambda x: hg.logaddexp(x, -INF), [-INF, 0.0], [0.5, 1]),
    "logsumexp": (hg.logsumexp, [1e8, -INF, 1e8], [0.5, 0, 0.5]),
    "logsumexp of nothing": (hg.logsumexp, [-INF, -INF], [0.5, 0.5]),
    "log_softmax": (lambda x: hg.log_softmax(x)[0], [0.0, -INF, 0.0], [0.5, 0, -0.5]),
    "sigmoid_cross_entropy": (
        lambda x: hg.sigmoid_cross_entropy(x, [1.0, 1.0, 0.0], reduction="sum"),
        [-1e4, 0.0, 1e4],
        [-1, -0.5, 1],
    ),
    "huber_loss": (
        lambda x: hg.huber_loss(x, hg.zeros(4), reduction="sum"),
        [-1e30, -1.0, 0.0, 1.0],
        [-1, -1, 0, 1],
    ),
    "round": (lambda x: hg.round(x) + hg.floor(x) + hg.sign(x) + x, [0.0, 0.5], [1, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    function, x, expected = CASES[name]
    (gradient,) = gradients_of(function, x)
    np.testing.assert_allclose(gradient.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_forward_mode_agrees(name):
    function, x, expected = CASES[name]
    direction = np.arange(1, 1 + np.size(x), dtype=np.float32).reshape(np.shape(x))
    _, tangent = hg.jvp(lambda x: hg.sum(function(x)), [hg.tensor(x)], [direction])
    np.testing.assert_allclose(tangent.item(), np.vdot(direction, expected), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "select",
    [
        lambda x: hg.where(x > 0, x, 0.0),
        hg.relu,
        lambda x: hg.maximum(x, 0.0),
        lambda x: hg.clip(x, 0.0),
        lambda x: hg.triu(x[None], 1)[0],
    ],
)
def test_what_was_not_selected_gets_zero_from_any_upstream(select):
    (gradient,) = gradients_of(select, [-1.0, 1.0], output_gradients=hg.tensor([np.nan, 2]))
    assert_close(gradient, [0, 2])


def test_div_no_nan_at_zero():
    assert_close(hg.div_no_nan(2.0, 0.0), 0)
    assert [g.item() for g in gradients_of(hg.div_no_nan, 2.0, 0.0)] == [0, 0]


def test_second_derivatives_at_zeros():
    assert_close(hg.hessian(hg.prod)(np.array([0, 0, 3.0])), [[0, 3, 0], [3, 0, 0], [0, 0, 0]])
    assert_close(hg.hessian(lambda x: x**2)(0.0), 2)
    assert_close(hg.hessian(hg.softplus)(0.0), 0.25)
    assert_close(hg.hessian(lambda x: hg.logaddexp(x, 0.0))(0.0), 0.25)
    assert_close(hg.hessian(lambda x: hg.sigmoid_cross_entropy(x, 1.0))(0.0), 0.25)
    assert_close(hg.hessian(hg.norm)(np.zeros(2)), np.zeros((2, 2)))


@pytest.mark.parametrize("delta", [1.0, 0.25])
def test_huber_loss_has_no_curvature_at_delta(delta):
    def loss(x):
        return hg.huber_loss(x, hg.zeros(4), reduction="sum", delta=delta)

    x = delta * hg.tensor([-1.0, 0.5, 1.0, 2.0])
    assert hg.grad(lambda x: hg.sum(hg.grad(loss)(x)))(x).tolist() == [0, 1, 0, 0]
