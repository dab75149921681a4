"""hg.checkpoint."""

import copy
import functools
import pickle
import types

import numpy as np
import pytest
from assertions import assert_close, gradients_of
from scipy import optimize
from test_transforms import M, V, X, rosenbrock

import hotgrad as hg


def test_checkpoint_recomputes_and_reaches_what_the_function_captured():
    w, calls = hg.Variable(M), []

    def loss(wrap):
        def block(state, *, scale):
            calls.append(scale)
            return {"y": hg.tanh(w @ state["x"] * captured) * scale, "count": 1}

        with hg.GradientTape() as tape:
            tape.watch(x)
            captured = hg.sum(x * x)
            y = wrap(block)({"x": x}, scale=2)["y"]
        return tape.gradient(y, [x, w])

    x = hg.tensor(X)
    for ours, expected in zip(loss(hg.checkpoint), loss(lambda f: f), strict=True):
        assert_close(ours, expected.numpy(), 1e-12)
    assert len(calls) == 3


def test_checkpoint_to_second_order_and_forward():
    twice = hg.checkpoint(hg.checkpoint(rosenbrock))
    assert_close(hg.hessian(twice)(X), optimize.rosen_hess(X), 1e-12)
    assert_close(hg.hvp(twice, X, V), optimize.rosen_hess_prod(X, V), 1e-12)
    assert_close(hg.jvp(twice, [X], [V])[1], optimize.rosen_der(X) @ V, 1e-12)


def test_checkpoint_recomputes_with_the_values_of_the_first_run():
    w, data = hg.Variable(2.0), np.float32([3])
    with hg.GradientTape() as tape:
        y = hg.checkpoint(lambda x: w * w * x)(data)
    w.assign(10.0)
    data[0] = 100
    assert_close(tape.gradient(y, w), 12)
    assert_close(w, 10)


def test_checkpoint_assigns_once():
    count = hg.Variable(0.0, trainable=False)

    def counted(x):
        count.assign_add(1.0)
        return x * x * count

    assert_close(gradients_of(hg.checkpoint(counted), 3.0)[0], 6)
    assert_close(count, 1)


def test_checkpoint_and_graph_move_running_statistics_as_the_plain_call_does():
    rows, norm = np.float32(M), hg.nn.BatchNorm1d(4)
    hg.function(norm).graph(rows)
    gradients_of(lambda x: hg.checkpoint(norm)(x) ** 3, rows)
    assert_close(norm.running_mean, 0.1 * M.mean(0))
    assert_close(norm.running_var, 0.9 + 0.1 * M.var(0, ddof=1))


@pytest.mark.parametrize("make", [hg.Variable, hg.tensor, np.array, np.ndarray.tolist])
def test_checkpoint_refuses_a_closure_over_a_loop_s_variable(make):
    y = w = hg.Variable(X)
    with hg.GradientTape() as tape:
        for factor in (make(X), make(V)):
            y = hg.checkpoint(lambda x: x * factor)(y)  # noqa: B023
    with pytest.raises(RuntimeError, match="checkpoint: when run again"):
        tape.gradient(y, w)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [hg.nn.Dropout, lambda: hg.nn.BatchNorm1d(4)])
def test_checkpoint_refuses_a_changed_mode(make, training):
    w, layer = hg.Variable(M), make().train(training)
    with hg.GradientTape() as tape:
        y = hg.checkpoint(layer)(w)
    before = {name: x.tolist() for name, x in layer.train(not training).state_dict().items()}
    with pytest.raises(RuntimeError, match="checkpoint: when run again"):
        tape.gradient(y, w)
    assert {name: x.tolist() for name, x in layer.state_dict().items()} == before


@pytest.mark.parametrize("make", [hg.exp, lambda x: hg.Variable(x + hg.random.normal(4))])
def test_checkpoint_lets_the_function_keep_what_it_makes_on_first_use(make):
    cached = functools.cache(functools.partial(make, hg.tensor(V)))
    assert_close(gradients_of(hg.checkpoint(lambda x: x * cached()), X)[0], cached().numpy())


def test_checkpoint_refuses_other_weights_of_the_same_value():
    weights, y = [hg.Variable(X), hg.Variable(X)], 1.0
    with hg.GradientTape() as tape:
        for w in weights:
            y = hg.checkpoint(lambda x: x * w)(y)  # noqa: B023
    with pytest.raises(RuntimeError, match="used other tensors"):
        tape.gradient(y, weights)


def test_checkpoint_refuses_a_captured_array_that_was_written_to():
    logits, labels = hg.Variable(M), np.zeros(3, int)
    with hg.GradientTape() as tape:
        loss = hg.checkpoint(lambda: hg.softmax_cross_entropy(logits, labels))()
    labels[1] = 2
    with pytest.raises(RuntimeError, match="gave other results"):
        tape.gradient(loss, logits)


@pytest.mark.parametrize("op", [hg.square, hg.prod])
@pytest.mark.parametrize("wrap", [hg.checkpoint, lambda f: hg.checkpoint(hg.checkpoint(f))])
def test_a_tensor_that_leaves_a_checkpoint_another_way_is_refused_a_gradient(wrap, op):
    kept = types.SimpleNamespace()

    def block(x):
        kept.penalty, kept.constant = op(x), hg.stop_gradient(x)
        return 2 * x

    assert_close(gradients_of(lambda x: wrap(block)(x) * kept.constant, X)[0], 2 * X)
    with pytest.raises(RuntimeError, match="did not return"):
        gradients_of(lambda x: wrap(block)(x) + kept.penalty, X)


def test_checkpoint_decorates_a_method():
    class Scaled:
        factor = 3

        @hg.checkpoint
        def apply(self, x):
            return self.factor * x

    assert_close(gradients_of(Scaled().apply, 1.0)[0], 3)


@hg.function
@hg.checkpoint
def decorated(x):
    return x


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("wrap", [hg.checkpoint, hg.function])
def test_a_wrapped_module_is_still_a_child(wrap, clone):
    inner = hg.nn.Linear(4, 1, bias=False)
    inner.weight.assign(V[None])
    model = hg.nn.Sequential(wrap(inner)).eval()
    assert list(model.state_dict()) == ["0.weight"]
    assert not inner.training
    assert_close(model(X), [X @ V])
    twin = clone(model)
    twin.load_state_dict({"0.weight": 2 * V[None]})
    assert_close(twin(X), [2 * X @ V])
    assert_close(model(X), [X @ V])
