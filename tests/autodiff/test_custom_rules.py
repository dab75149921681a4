"""custom_gradient and register_op."""

import itertools

import numpy as np
import pytest
from assertions import assert_close, gradients_of

import hotgrad as hg

_names = (f"user_op_{number}" for number in itertools.count())


@hg.custom_gradient
def cube(x):
    return x * x * x, lambda upstream: 3 * x * x * upstream


def test_the_custom_rule_replaces_the_true_one():
    @hg.custom_gradient
    def straight_exp(x):
        return hg.exp(x), lambda upstream: upstream

    value, gradient = hg.value_and_grad(straight_exp)(1.0)
    assert_close(value, np.e)
    assert_close(gradient, 1)
    assert_close(hg.jvp(straight_exp, [1.0], [2.0])[1], 2)


def test_returning_the_input_itself():
    reverse = hg.custom_gradient(lambda x: (x, lambda upstream: -upstream))
    assert_close(gradients_of(lambda x: reverse(x) + 5 * x, 1.0)[0], 4)


def test_higher_orders_go_through_the_rule():
    hg.check_gradients(cube, [np.array([0.5, -2.0])], order=3)
    assert_close(hg.hvp(cube, 2.0, 1.0), 12)


def test_higher_orders_see_values_that_the_rule_kept_from_the_forward_pass():
    @hg.custom_gradient
    def log1pexp(x):
        e = hg.exp(x)
        return hg.log1p(e), lambda upstream: upstream * e / (1 + e)

    @hg.custom_gradient
    def exp(x):
        y = hg.exp(x)
        return y, lambda upstream: upstream * y

    assert_close(hg.hessian(log1pexp)(0.0), 0.25)
    assert_close(hg.hvp(log1pexp, 0.0, 1.0), 0.25)
    assert_close(hg.grad(hg.grad(hg.grad(exp)))(1.0), np.e)


def test_the_function_may_use_numpy():
    @hg.custom_gradient
    def sinh(x):
        return np.sinh(x.numpy()), lambda upstream: upstream.numpy() * np.cosh(x.numpy())

    assert_close(hg.grad(sinh)(1.0), np.cosh(1))


def test_a_rule_that_reads_values_has_no_derivative_of_its_own():
    def slope(x, g):
        return g * np.cos(x.numpy())

    custom = hg.custom_gradient(lambda x: (hg.sin(x), lambda g: slope(x, g)))
    registered = hg.register_op("sine_in_numpy", np.sin, lambda inputs, _, g: slope(inputs[0], g))
    for sine in custom, registered:
        assert_close(hg.jvp(sine, [1.0], [1.0])[1], np.cos(1))
        assert_close(hg.grad(lambda w, f=sine: w * hg.grad(f)(1.0))(2.0), np.cos(1))
        for second in hg.grad(hg.grad(sine)), hg.jacfwd(hg.grad(sine)):
            with pytest.raises(TypeError, match="must be written in hotgrad's ops"):
                second(1.0)


def test_a_rule_may_print_what_it_differentiates(capsys):
    square = hg.custom_gradient(lambda x: (x * x, lambda g: print(x) or 2 * x * g))
    assert hg.grad(hg.grad(square))(3.0).item() == 2
    assert "3." in capsys.readouterr().out


@pytest.mark.parametrize("materialize", [True, False])
def test_an_unused_outputs_upstream(materialize):
    seen = []

    @hg.custom_gradient(materialize=materialize)
    def pair(x, y, *, scale):
        def backward(first, second):
            seen.append(second)
            return first * scale, None

        return (x * scale, y), backward

    dx, dy = gradients_of(lambda x, y: pair(x, y, scale=3)[0], 1.0, [1.0, 2.0])
    assert_close(dx, 3)
    assert dy is None
    if materialize:
        assert_close(seen[0], [0, 0])
    else:
        assert seen == [None]


def test_a_rule_sees_a_variable_as_it_was():
    w = hg.Variable(2.0)
    with hg.GradientTape() as tape:
        y = cube(w)
    w.assign(10.0)
    assert_close(tape.gradient(y, w), 12)


def test_a_captured_variable_is_never_dropped_silently():
    w = hg.Variable(2.0)

    @hg.custom_gradient
    def scaled(x):
        return x * w, lambda upstream: upstream * w

    with pytest.raises(ValueError, match=r"scaled.*argument"):
        with hg.GradientTape() as tape:
            y = scaled(hg.tensor(1.0))
        tape.gradient(y, w)


@pytest.mark.parametrize(
    ("backward", "says"),
    [
        (lambda g: (g, g, g), "3.*2"),
        (lambda g: g, "1.*2"),
        (lambda g: (g, g[:1]), r"\(1,\).*\(2,\)"),
        (lambda g: (g, hg.ones((3, 2))), r"\(3, 2\).*\(2,\)"),
    ],
)
def test_a_rule_with_the_wrong_count_or_shape_is_named(backward, says):
    @hg.custom_gradient
    def careless(a, b):
        return a + b, backward

    name = next(_names)
    registered = hg.register_op(name, np.add, lambda inputs, outputs, upstream: backward(upstream))
    for function, named in [(careless, "careless"), (registered, name)]:
        with pytest.raises(ValueError, match=f"{named}.*{says}"):
            gradients_of(function, [1.0, 2.0], [3.0, 4.0])


def test_a_function_that_returns_no_rule_is_named():
    @hg.custom_gradient
    def forgetful(x):
        return x

    with pytest.raises(TypeError, match="forgetful"):
        forgetful(1.0)


def test_an_exception_in_a_rule_leaves_the_library_usable():
    @hg.custom_gradient
    def failing(x):
        return x + 1, lambda upstream: 1 / 0

    w = hg.Variable(3.0)
    with hg.GradientTape(persistent=True) as tape:
        good = w * w
        bad = failing(good)
    with pytest.raises(ZeroDivisionError):
        tape.gradient(bad, w)
    assert_close(tape.gradient(good, w), 6)
    assert_close(hg.grad(cube)(2.0), 12)


def test_a_registered_op_runs_on_arrays_and_is_differentiable():
    def forward(x, y):
        assert type(x) is np.ndarray
        assert not x.flags.writeable
        return np.hypot(x, y)

    def gradient(inputs, outputs, upstream):
        return [upstream * side / outputs for side in inputs]

    hypot = hg.register_op(next(_names), forward, gradient)
    assert_close(hypot([3.0], [4.0]), [5])
    hg.check_gradients(hypot, [np.array([3.0, 1.0]), np.array([4.0, -2.0])], order=2)
    assert_close(hg.jvp(hypot, [3.0, 4.0], [1.0, 1.0])[1], 1.4)


def test_a_registered_op_with_two_outputs_and_options():
    def gradient(inputs, outputs, upstream, *, scale):
        return scale * (upstream[0] * outputs[1] - upstream[1] * outputs[0])

    def forward(x, *, scale):
        return np.sin(scale * x), np.cos(scale * x)

    sincos = hg.register_op(next(_names), forward, gradient)
    assert_close(hg.grad(lambda x: sincos(x, scale=2)[1])(1.0), -2 * np.sin(2))


def test_a_registered_ops_result_is_its_own():
    scratch = np.zeros(1, np.float32)
    reusing = hg.register_op(next(_names), lambda x: np.negative(x, out=scratch))
    first = reusing([1.0])
    reusing([2.0])
    assert_close(first, [-1])


def test_an_op_without_a_gradient():
    name = next(_names)
    unknown = hg.register_op(name, np.sinh)
    constant = hg.register_op(next(_names), np.sinh, hg.NOT_DIFFERENTIABLE)
    assert gradients_of(constant, 1.0) == [None]
    assert_close(gradients_of(lambda x: (unknown(x), 2 * x)[1], 1.0)[0], 2)
    with pytest.raises((TypeError, ValueError), match=name):
        gradients_of(unknown, 1.0)
    with pytest.raises((TypeError, ValueError), match=name):
        hg.jvp(unknown, [1.0], [1.0])


def test_a_name_is_registered_once():
    name = next(_names)
    hg.register_op(name, np.sinh)
    with pytest.raises(ValueError, match=name):
        hg.register_op(name, np.cosh)


@pytest.mark.parametrize("name", ["exp", "sum", "reshape", "index", "matmul", "cond"])
def test_an_op_with_the_name_of_one_of_ours_keeps_its_own_meaning(name, monkeypatch):
    monkeypatch.setattr("hotgrad.autodiff.custom._registered", {})
    flipped = hg.register_op(name, lambda x: x[::-1], lambda inputs, output, g: g[::-1])
    x = hg.tensor([[1.0, 2.0], [3.0, 4.0]])

    def scanned(x):
        return hg.scan(lambda total, row: (total + flipped(row), flipped(row)), x[0], x)[1]

    traced = hg.function(hg.vmap(flipped))
    for function in hg.vmap(flipped), scanned, traced, traced, traced:
        assert function(x).tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize("given", ["array", "Variable", "captured"])
def test_no_later_write_reaches_a_custom_rule(given):
    array, variable = np.array(2, np.float32), hg.Variable(2.0, trainable=False)

    @hg.custom_gradient
    def scaled(x, *, factor=variable):
        return x * factor, lambda g: g * factor

    options = {"array": {"factor": array}, "Variable": {"factor": variable}, "captured": {}}
    w = hg.Variable(1.0)
    with hg.GradientTape() as tape:
        y = scaled(w, **options[given])
    array[...] = 7
    variable.assign(7.0)
    assert_close(tape.gradient(y, w), 2)
    assert_close(variable, 7)


def test_a_registered_op_s_options_are_copied_and_hold_no_tensor():
    scaled = hg.register_op("by", lambda x, by: x * by, lambda inputs, y, g, by: g * by)
    w, factor = hg.Variable(1.0), np.array(2, np.float32)
    with hg.GradientTape() as tape:
        y = scaled(w, by=factor)
    factor[...] = 7
    assert_close(tape.gradient(y, w), 2)
    with pytest.raises(TypeError, match="by: a tensor must be a positional argument"):
        scaled(w, by=[w])


@pytest.mark.parametrize(
    "use",
    [
        lambda p: hg.softmax_cross_entropy([[1.0, 2.0]], [0], label_smoothing=p),
        lambda p: hg.nn.Dropout(p)(1.0),
    ],
)
def test_an_option_that_has_no_gradient_refuses_a_tensor(use):
    with pytest.raises(TypeError, match="number"):
        hg.grad(use)(0.1)
