"""numerical_gradient, check_gradients and detect_anomaly."""

import numpy as np
import pytest
from assertions import assert_close, gradients_of

import hotgrad as hg

SQUARE = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75], [1.0, 3.0, -2.0]])


def planted(forward, backward):
    return hg.custom_gradient(lambda x: (forward(x), lambda upstream: backward(x, upstream)))


@pytest.mark.parametrize("x", [1e-6, 0.0, 1e-300, 1.0, 1e6, np.float32(1e-6)])
def test_the_step_suits_any_magnitude(x):
    gradient = hg.numerical_gradient(lambda x: x + 1, [x])
    assert gradient.dtype == np.float64
    assert_close(gradient, 1, 1e-8)
    hg.check_gradients(lambda x: x + 1, [x])


def test_right_gradients_pass():
    hg.check_gradients(lambda a, b: {"y": hg.tanh(a @ b)}, [SQUARE[:2], SQUARE], order=2)
    hg.check_gradients(hg.softmax_cross_entropy, [SQUARE.astype(np.float32), [0, 2, 1]], order=3)
    hg.check_gradients(lambda x, unused: hg.exp(3 * x), [SQUARE, hg.Variable(1.0)])
    hg.check_gradients(lambda x: 1e-9 * hg.sin(x), [SQUARE])
    hg.check_gradients(lambda x: 1e6 + hg.sin(x), [SQUARE])
    hg.check_gradients(hg.log, [np.array([1e-3, 1e3])])
    hg.check_gradients(hg.exp, [np.zeros((0, 2))])


@pytest.mark.parametrize(
    "wrong",
    [
        planted(hg.sin, lambda x, g: -g * hg.cos(x)),
        planted(hg.sin, lambda x, g: 1.001 * g * hg.cos(x)),
        planted(hg.sin, lambda x, g: hg.cos(x)),
        planted(lambda x: x.T, lambda x, g: g),
        planted(hg.softmax, lambda x, g: 0 * g),
        planted(hg.sin, lambda x, g: None),
        planted(hg.sin, lambda x, g: g * np.nan),
        planted(lambda x: 1e-9 * x, lambda x, g: 2e-9 * g),
        hg.stop_gradient,
    ],
    ids=["sign", "scale", "no seed", "axes", "zero sum", "missing", "nan", "tiny", "stopped"],
)
def test_planted_faults_fail(wrong):
    with pytest.raises(AssertionError, match="input 0"):
        hg.check_gradients(wrong, [SQUARE])


def test_the_message_has_the_input_the_element_and_both_values():
    flaw = np.ones((3, 3))
    flaw[1, 2] = 2
    wrong = planted(lambda x: x, lambda x, g: g * flaw)
    with pytest.raises(AssertionError, match=r"input 1.*\(1, 2\).*\d\.\d+.*\d\.\d+"):
        hg.check_gradients(lambda a, b: a + wrong(b), [SQUARE, SQUARE])


def test_a_fault_of_second_order_fails_only_there():
    wrong = planted(hg.sin, lambda x, g: g * hg.stop_gradient(hg.cos(x)))
    hg.check_gradients(wrong, [SQUARE])
    with pytest.raises(AssertionError, match="order 2"):
        hg.check_gradients(wrong, [SQUARE], order=2)


def test_a_check_of_nothing_is_refused():
    with pytest.raises(ValueError, match="order"):
        hg.check_gradients(hg.sin, [SQUARE], order=0)
    with pytest.raises(TypeError, match="check_gradients"):
        hg.check_gradients(hg.sin, [[1, 2]])
    with pytest.raises(TypeError, match="list or tuple"):
        hg.check_gradients(hg.sin, SQUARE)
    with pytest.raises(IndexError, match="numerical_gradient"):
        hg.numerical_gradient(hg.sin, [SQUARE], index=1)


def test_an_anomaly_in_the_forward_pass_names_the_op_its_shape_and_the_line():
    says = r"(?s)log.*\(2,\).*test_checkers\.py"
    with pytest.raises(FloatingPointError, match=says) as raised, hg.detect_anomaly():
        hg.log(hg.tensor([1.0, -1.0]))
    assert str(raised.tb.tb_lineno) in str(raised.value)
    assert np.isnan(hg.log(-1.0).item())


def test_an_anomaly_in_the_backward_pass_names_the_forward_op():
    def root(x):
        return hg.sqrt(x)

    line = root.__code__.co_firstlineno + 1
    says = rf"(?s)sqrt.*test_checkers\.py.*{line}"
    with pytest.raises(FloatingPointError, match=says), hg.detect_anomaly():
        gradients_of(root, [0.0, 1.0])


def test_infinities_that_were_given_and_kinks_are_no_anomaly():
    with hg.detect_anomaly():
        assert_close(hg.softmax(hg.tensor([0.0, -np.inf]) + 1), [1, 0])
        assert_close(gradients_of(hg.norm, [0.0, 0.0])[0], [0, 0])
        assert_close(gradients_of(lambda x: hg.div_no_nan(1.0, x), [0.0])[0], [0])
        assert_close(gradients_of(lambda x: x ** hg.tensor([0.0, 2.0]), [0.0, 0.0])[0], [0, 0])
