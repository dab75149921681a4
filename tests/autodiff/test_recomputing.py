"""hg.checkpoint."""

import copy
import functools
import pickle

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
    assert len(calls) == 2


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
def test_checkpoint_takes_a_closure_over_a_loop_s_variable(make):
    y = w = hg.Variable(X)
    with hg.GradientTape() as tape:
        for factor in (make(X), make(V)):
            y = hg.checkpoint(lambda x: hg.square(x * factor))(y)  # noqa: B023
    assert_close(tape.gradient(y, w), 4 * X**7 * V**2)


def masked_attention_gradients(wrap, training):
    hg.random.seed(0)
    attend, norm = hg.nn.MultiheadAttention(4, 2, dropout=0.3), hg.nn.LayerNorm(4)
    model = hg.nn.Sequential(attend, norm, hg.nn.BatchNorm1d(3)).train(training)
    z = hg.random.normal((2, 3, 4))
    with hg.GradientTape() as tape:
        for mask in np.eye(3, dtype=bool)[[[0, 1], [2, 0]]]:
            z = wrap(lambda z: model[2](norm(z + attend(z, key_padding_mask=mask)[0])))(z)  # noqa: B023
        loss = hg.sum(z**3)
    model.train(not training)
    return *tape.gradient(loss, model.parameters()), *model.state_dict().values()


@pytest.mark.parametrize("training", [True, False])
def test_checkpoint_gives_the_plain_bits_after_a_mask_and_the_mode_have_changed(training):
    ours, plain = (masked_attention_gradients(f, training) for f in (hg.checkpoint, lambda f: f))
    assert [each.tolist() for each in ours] == [each.tolist() for each in plain]


@pytest.mark.parametrize("make", [hg.exp, lambda x: hg.Variable(x + hg.random.normal(4))])
def test_checkpoint_lets_the_function_keep_what_it_makes_on_first_use(make):
    cached = functools.cache(functools.partial(make, hg.tensor(V)))
    assert_close(gradients_of(hg.checkpoint(lambda x: x * cached()), X)[0], cached().numpy())


def test_checkpoint_keeps_a_captured_array_as_it_was():
    logits, labels = hg.Variable(np.zeros((1, 2))), np.zeros(1, int)
    with hg.GradientTape() as tape:
        loss = hg.checkpoint(lambda: hg.softmax_cross_entropy(logits, labels))()
    labels[0] = 1
    assert_close(tape.gradient(loss, logits), [[-0.5, 0.5]])


@pytest.mark.parametrize("wrap", [hg.checkpoint, lambda f: hg.checkpoint(hg.checkpoint(f))])
@pytest.mark.parametrize("beside", [[], [np.ones(1)]])
def test_a_tensor_that_leaves_a_checkpoint_another_way_has_its_gradient(wrap, beside):
    def block(w, extra):
        extra.append(w * w)
        return w

    def loss(w):
        extra = list(beside)
        return wrap(block)(w, extra) + extra[-1]

    value, gradient = hg.value_and_grad(loss)(2.0)
    assert (value.item(), gradient.item()) == (6, 5)
    assert hg.grad(hg.grad(loss))(2.0).item() == 2


@pytest.mark.parametrize("trace", [lambda f: f, hg.function])
def test_checkpoint_frees_what_a_tape_would_keep_and_can_be_asked_twice(trace):
    def block(x):
        for _ in range(20):
            x = hg.sin(x)
        return x

    @trace
    def gradients(x):
        before = hg.memory_stats()["in_use"]
        with hg.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = hg.checkpoint(block)(hg.checkpoint(hg.checkpoint(block))(x))
        first, second = tape.gradient(y, x), tape.gradient(y, x)
        return first, second, (hg.memory_stats()["in_use"] - before) / (4 * x.size)

    x, expected = np.linspace(0, 1, 1 << 14), 1
    for _ in range(2):
        first, second, tensors_held = gradients(hg.tensor(x, "float32"))
    for _ in range(40):
        x, expected = np.sin(x), expected * np.cos(x)
    assert_close(first, expected, 1e-4)
    assert (first.tolist(), round(tensors_held)) == (second.tolist(), 4)


def test_checkpoint_calls_a_registered_op_once_and_lets_the_block_use_a_tape():
    calls = []
    double = hg.register_op(
        "checkpointed_double", lambda x: (calls.append(1), 2 * x)[1], lambda x, y, g: 2 * g
    )
    block = hg.checkpoint(lambda x: hg.grad(lambda y: hg.sum(hg.exp(y) * y))(double(x)))
    assert_close(gradients_of(block, X)[0], 2 * np.exp(2 * X) * (2 * X + 2))
    assert calls == [1]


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


COPIED_BY_NUMPY = hg.register_op("copied_by_numpy", np.copy)


@pytest.mark.parametrize("whole", [lambda x: x, lambda x: x[:]])
@pytest.mark.parametrize("source", ["callback", "earlier", "draw"])
def test_a_gradient_in_a_block_is_not_added_to_a_term_that_the_block_keeps(source, whole):
    hg.random.seed(1)
    term = hg.random.uniform(X.shape, dtype="float64").numpy()
    make_term = {
        "callback": lambda: COPIED_BY_NUMPY(term),
        "earlier": [hg.tensor(term) + 0].pop,
        "draw": lambda: hg.random.uniform(X.shape, dtype="float64"),
    }[source]
    with_that_slope = hg.custom_gradient(lambda x: (x.sum(), lambda g: make_term()))
    slope = hg.grad(lambda x: hg.sin(whole(x)).sum() + with_that_slope(x))
    hg.random.seed(1)
    found = hg.grad(lambda x: hg.checkpoint(lambda x: hg.sin(slope(x)))(x).sum())(X)
    assert_close(found, -np.cos(np.cos(X) + term) * np.sin(X), 1e-12)
