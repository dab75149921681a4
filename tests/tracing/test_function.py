"""hotgrad.function: what stays live, what retraces, and how traced functions compose."""

import itertools
import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg
from hotgrad import nn, optim

X = np.array([0.5, -1.0, 2.0])
SCALE = 2.0
_names = (f"traced_op_{number}" for number in itertools.count())


def counts(traced):
    return traced.cache_info()[:2]


def test_other_arguments_are_keyed_by_value():
    add, x = hg.function(lambda x, k: x + k), hg.tensor(0)
    for k in (1, 2, 3, 4):
        x = add(x, k)
    assert (x.item(), counts(add)) == (10, (0, 4))
    assert [add(x, k).dtype for k in (1, 1.0)] == [np.int64, np.float32]
    divide = hg.function(lambda x, k: x / k)
    assert [divide(x, k).item() for k in (0.0, -0.0)] == [np.inf, -np.inf]


def test_tensors_and_arrays_are_keyed_by_shape_and_dtype_alone():
    double = hg.function(lambda x: 2 * x)
    square = np.arange(9.0).reshape(3, 3)
    for x in (square, hg.tensor(square).T, hg.tensor(square)[::-1], square[0], square.astype("f4")):
        assert_close(double(x), 2 * np.asarray(x))
    assert double.cache_info() == (2, 3, 32, 3)


def test_one_tensor_in_two_places_is_not_confused():
    captured = hg.tensor(1.0)
    f = hg.function(lambda a, b: a + 10 * b + 100 * captured)
    assert [f(captured, captured).item(), f(hg.tensor(2.0), hg.tensor(3.0)).item()] == [111, 132]


def test_structures_and_none_come_back_in_place():
    w = hg.Variable([[1.0, 2.0]])

    @hg.function
    def gradients(batch):
        with hg.GradientTape() as tape:
            tape.watch(batch["labels"])
            loss = hg.softmax_cross_entropy(batch["x"] * w, batch["labels"])
        return {"grads": tape.gradient(loss, [w, batch["labels"]]), "rest": ("text", w, X.copy())}

    for label in (0, 1):
        result = gradients({"x": np.float32([[0, 0]]), "labels": np.array([label])})
        assert (result["grads"][1], result["rest"][0]) == (None, "text")
        assert result["rest"][1] is w
        assert result["rest"][2][0] == X[0]
        result["rest"][2][0] = 9


def test_each_call_takes_effect_once_and_results_stay():
    total = hg.Variable(np.zeros(3))

    @hg.function
    def accumulate(x):
        before = total[::-1]
        total.assign_add(x)
        return before, +total, x

    results = [accumulate(X) for _ in range(3)]
    total.assign(X)
    results.append(accumulate(X))
    for (before, after, _), times in zip(results, (0, 1, 2, 1), strict=True):
        assert_close(before, times * X[::-1])
        assert_close(after, (times + 1) * X)


def test_variables_that_swap_or_share_memory():
    a = hg.Variable(X)
    b = hg.Variable(a)
    opt = optim.SGD([a], lr=1.0)

    @hg.function
    def step(gradient):
        old = a * 1
        opt.step([gradient])
        new = +a
        a.assign(b)
        b.assign(new)
        return old

    expected = X, X
    for _ in range(4):
        held = a.numpy()
        assert_close(step(hg.stop_gradient(a) * 0.5), expected[0])
        np.testing.assert_array_equal(held, expected[0])
        expected = expected[1], expected[0] / 2
        assert_close(hg.stack([a, b]), np.stack(expected))


def sgd_step(w, opt):
    @hg.function
    def step():
        with hg.GradientTape() as tape:
            loss = sum(hg.sum(each) for each in w)
        opt.step(tape.gradient(loss, w))

    return step


def test_the_rate_and_its_schedule_stay_live():
    w = hg.Variable(0.0)
    opt = optim.SGD([w], lr=1.0)
    step, seen = sgd_step([w], opt), []
    for opt.lr in (1.0, 1.0, 0, 0.5, lambda steps: 10 * steps, lambda steps: 10 * steps):
        step()
        seen.append(w.item())
    assert (seen, counts(step)) == ([-1, -2, -2, -2.5, -42.5, -92.5], (4, 2))


def test_trainable_stays_live():
    a, b = hg.Variable(0.0), hg.Variable(0.0)
    step = sgd_step([a, b], optim.SGD([a, b], lr=1.0))
    for b.trainable in (True, False, False, True):
        step()
    assert (a.item(), b.item(), counts(step)) == (-4, -2, (2, 2))


def test_the_mode_and_dtype_of_a_module_stay_live_through_nested_functions():
    class Model(nn.Module):
        def __init__(self):
            self.norm = nn.BatchNorm1d(1)

        @hg.function
        def forward(self, x):
            return self.norm(x)

    model, x = Model(), np.float32([[1], [3]])
    model(x)
    outer = hg.function(lambda x: model(x) + 0)
    for _ in range(2):
        assert_close(outer(x), [[-1], [1]])
    assert model.norm.num_batches_tracked.item() == 3
    model.eval()
    assert_close(outer(x), model.norm(x).numpy())
    model.to(np.float64)
    assert outer(x).dtype == np.float64
    assert_close(Model()(x), [[-1], [1]])


def test_dropout_draws_the_plain_masks_on_any_thread():
    def masks(function):
        hg.random.seed(5)
        with ThreadPoolExecutor(1) as pool:
            made = [function(x), function(x), pool.submit(function, x).result()]
        return [each.tolist() for each in made]

    x = hg.ones(64)
    first, second, third = masks(hg.function(lambda x: hg.dropout(x, 0.5)))
    assert [first, second, third] == masks(lambda x: hg.dropout(x, 0.5))
    assert first != second != third


def test_dropped_closures_never_get_each_other_s_trace():
    x = hg.tensor(0.0)
    assert all(hg.function(lambda x, k=k: x + k)(x).item() == k for k in range(10_000))


@pytest.mark.parametrize(
    "layer",
    [hg.nn.ReLU(), hg.nn.BatchNorm2d(2).eval(), hg.nn.MaxPool2d(1), hg.nn.Conv2d(2, 2, 1)],
    ids=lambda layer: type(layer).__name__,
)
def test_patching_a_layer_s_class_traces_again_even_if_it_inherits_forward(layer, monkeypatch):
    f, x = hg.function(lambda x: layer(x)), hg.ones((1, 2, 2, 2))
    f(x), f(x)
    assert counts(f) == (1, 1)
    monkeypatch.setattr(type(layer), "forward", lambda self, x: x * 7)
    assert f(x).tolist() == (x * 7).tolist()


def test_rebinding_a_named_variable_traces_again(monkeypatch):
    offset = 1.0

    @hg.function
    def f(x):
        return x * SCALE + offset

    seen = [f(X)[0].item(), f(X)[0].item()]
    offset = 2.0
    seen.append(f(X)[0].item())
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    seen += [f(X)[0].item(), f(X)[0].item()]
    assert (seen, counts(f)) == ([2, 2, 3, 4, 4], (2, 3))


def test_a_variable_made_in_the_first_call_is_live_in_later_ones():
    made = []

    @hg.function
    def count():
        if not made:
            made.append(hg.Variable(0.0))
        return +made[0].assign_add(1)

    assert [count().item() for _ in range(4)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: 1 if x[0] > 0 else 2,
        lambda x: x.sum().item(),
        hg.Tensor.numpy,
        np.asarray,
        lambda x: x[x > 0],
    ],
)
def test_reading_a_traced_value_warns_and_replays_nothing(read):
    traced = hg.function(read)
    with pytest.warns(RuntimeWarning, match=r"hotgrad\.where"):
        traced(X)
    np.testing.assert_array_equal(traced(-X), read(hg.tensor(-X)))
    assert traced.cache_info().currsize == 0
    with pytest.raises(TypeError, match=r"has no graph.*hotgrad\.where"):
        traced.graph(X)


def test_an_argument_need_not_be_hashable():
    count = hg.function(len)
    assert ([count({1}), count({1}), count({1, 2})], counts(count)) == ([1, 1, 2], (1, 2))


def test_a_cache_needs_room():
    with pytest.raises(ValueError, match="max_traces"):
        hg.function(len, max_traces=0)


def test_the_least_recently_used_trace_goes():
    traced = hg.function(max_traces=2)(lambda k: hg.ones(k))
    for k in (1, 2, 1, 3, 1, 2):
        traced(k)
    assert traced.cache_info() == (2, 4, 2, 2)


def test_constant_retracing_warns_once_and_names_the_argument():
    traced = hg.function(lambda x, rate: x * rate)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rate in range(20):
            traced(X, rate)
    assert ["because argument 'rate' keeps" in str(each.message) for each in caught] == [True]


def test_a_bad_label_in_a_replay_leaves_what_the_plain_function_would():
    w, before, after = hg.Variable([[0.0, 0.0]]), hg.Variable(0), hg.Variable(0)
    opt = optim.Adam([w])

    @hg.function
    def step(labels):
        before.assign_add(1)
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(w, labels)
        opt.step(tape.gradient(loss, [w]))
        after.assign_add(1)

    step(np.array([1]))
    weights = w.tolist()
    with pytest.raises(ValueError, match="softmax_cross_entropy: label 2 in row 0"):
        step(np.array([2]))
    assert (before.item(), after.item(), w.tolist(), opt.state_dict()["steps"]) == (
        2,
        1,
        weights,
        1,
    )
    step(np.array([0]))
    assert (after.item(), step.cache_info().misses) == (2, 1)


def test_an_outer_tape_differentiates_to_any_order():
    w = hg.Variable(np.float64(2))

    @hg.function
    def f(x):
        return hg.sum(hg.sin(x * w)) + hg.prod(x)

    for _ in range(2):
        hg.check_gradients(f, [X], order=3)
        assert_close(hg.jvp(f, [X], [np.eye(3)[0]])[1], 2 * np.cos(1) - 2)
        with hg.GradientTape() as tape:
            y = f(X)
        assert_close(tape.gradient(y, w), X @ np.cos(2 * X))


def test_custom_gradients_and_checkpoints_are_kept():
    doubled = hg.custom_gradient(lambda x: (x * x, lambda g: 7 * x * g))
    inner = hg.function(lambda x: hg.sum(hg.checkpoint(doubled)(x)))
    outer = hg.function(hg.grad(inner))
    for x in (X, 2 * X, 3 * X):
        assert_close(inner(x), x @ x)
        assert_close(hg.grad(inner)(x), 7 * x)
        assert_close(outer(x), 7 * x)
    assert counts(outer) == (2, 1)


def test_a_registered_op_is_called_back_in_its_place():
    seen = []
    positives = hg.register_op(next(_names), lambda x: (seen.append(x), x[x > 0])[1])
    traced = hg.function(lambda x: positives(x * 2) + 1)
    for x in (X, 3 * X, 5 * X):
        assert_close(traced(x), 2 * x[[0, 2]] + 1)
    assert [each[0] for each in seen] == [1, 3, 5]
    with pytest.warns(RuntimeWarning, match=r"traced_op.*\(1,\)"):
        assert_close(traced(-X), [3])
    assert len(seen) == 4


def test_threads_share_a_function():
    weight = hg.Variable(np.eye(64, dtype=np.float32))
    traced = hg.function(lambda x: hg.sum(hg.relu(x @ weight) @ weight * 2))
    with ThreadPoolExecutor(6) as pool:
        totals = pool.map(lambda k: traced(np.full((64, 64), k, np.float32)).item(), range(300))
        assert list(totals) == [2 * 64 * 64 * k for k in range(300)]


def test_the_graph_is_shown_without_taking_effect():
    w = hg.Variable(np.eye(3))

    @hg.function
    def step(x):
        w.assign(w * 2)
        return hg.dropout(hg.tanh(x @ w), 0.5)

    state, graph = hg.random.get_state().tolist(), step.graph(X[None])
    assert (w.tolist(), hg.random.get_state().tolist()) == (np.eye(3).tolist(), state)
    assert all(
        word in str(graph) for word in ("float64[1, 3] = tanh", "assign variable0", "return")
    )
    assert graph.to_dot().startswith("digraph")
    assert graph.to_dot().count("->") == str(graph).count("%") - str(graph).count(":")


@pytest.mark.parametrize("wrap", [hg.function, lambda f: f])
def test_the_profile_has_each_op(wrap, tmp_path):
    f, x = wrap(lambda x: hg.sum(x @ x)), hg.ones((4, 4))
    f(x)
    with hg.profile() as profile:
        f(x), f(x)
    assert sorted((row.name, row.calls) for row in profile.totals()) == [("matmul", 2), ("sum", 2)]
    assert "matmul" in str(profile)
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["matmul", "sum"] * 2


def test_anomalies_are_found_in_a_traced_function():
    traced = hg.function(hg.log)
    traced(X**2)
    with pytest.raises(FloatingPointError, match="log"), hg.detect_anomaly():
        traced(X)


@pytest.mark.filterwarnings("ignore:.*keeps changing")
def test_a_call_like_the_one_before_is_still_told_from_others():
    scale = 2

    def body(*args):
        return [(type(x).__name__, hg.asarray(x) * scale) for x in args]

    traced, x = hg.function(body, max_traces=2), hg.ones(2)
    others = [(x, x), ([x],), (hg.Variable(x),), (3.0,), (np.ones(2),), (np.ones(3, "f4"),), ()]
    for args in others * 2:
        for _ in range(3):
            assert traced(x)[0][1].tolist() == [scale] * 2
        for (kind, ours), (plain_kind, theirs) in zip(traced(*args), body(*args), strict=True):
            assert kind == plain_kind.replace("ndarray", "Tensor")
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)
        traced(x), traced(x)
        scale += 1
    traced(x), traced(x), traced.cache_clear(), traced(x)
    assert traced.cache_info()[:2] == (0, 1)
