"""Under an outer tape, a traced function replays both passes, and gives the plain gradients."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn

pytestmark = pytest.mark.filterwarnings("error")
LABELS = hg.tensor([0, 1, 2, 1])


def batch(seed):
    return hg.tensor(np.random.default_rng(seed).normal(size=(4, 3)))


def check(script, hits):
    """`script(wrap)` gives a function and a step. Three steps give the same traced as plain."""
    runs = []
    for wrap in (hg.function, lambda f: f):
        hg.random.seed(0)
        function, step = script(wrap)
        runs.append([y for seed in range(3) for y in step(batch(seed))])
        if wrap is hg.function:
            assert function.cache_info().hits == hits
    for traced, plain in zip(*runs, strict=True):
        assert (traced is None) == (plain is None)
        if plain is not None:
            np.testing.assert_allclose(traced, plain, rtol=1e-12, atol=1e-14, equal_nan=False)


def network():
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    return nn.Sequential(*layers).to("float64")


def test_training_with_dropout_running_statistics_and_two_calls():
    def script(wrap):
        model = network()
        forward, opt = wrap(model), hg.optim.SGD(model.parameters(), 0.1)

        def step(x):
            with hg.GradientTape() as tape:
                loss = hg.softmax_cross_entropy(forward(x) + forward(2 * x), LABELS)
            opt.step(tape.gradient(loss, opt.params))
            return [loss, *(+value for value in model.state_dict().values())]

        return forward, step

    check(script, hits=5)


def test_the_backward_pass_is_a_plan_too():
    function = hg.function(lambda x: hg.tanh(hg.exp(x) * x))
    x = hg.Variable(hg.ones(50_000))
    for _ in range(2):
        with hg.GradientTape() as tape:
            y = function(x)
    with hg.profile() as profile:
        tape.gradient(y, x)
    assert "+" in str(profile)  # a chain of elementwise ops, which only a plan has


def test_the_gradient_of_one_result_by_another():
    def script(wrap):
        w, seen = hg.Variable(batch(9)), {"hidden": None}

        @wrap
        def f(x):
            shared = hg.sin(x * w)
            seen["hidden"] = hg.exp(shared)
            logits = seen["hidden"] * shared
            return hg.softmax_cross_entropy(logits, LABELS), logits

        def step(x):
            with hg.GradientTape() as tape:
                loss, logits = f(x)
                total = loss + hg.sum(logits * logits)
            return tape.gradient(total, [w, seen["hidden"], logits, loss])

        return f, step

    check(script, hits=1)  # the second call finds a tensor where the first found None


def test_an_unused_result_with_an_infinite_slope_adds_nothing():
    def script(wrap):
        unused = hg.Variable(batch(9))
        f = wrap(lambda x: (x * x, hg.sqrt(x - x), x * unused))

        def step(x):
            with hg.GradientTape() as tape:
                tape.watch(x)
                y, *_ = f(x)
            return tape.gradient(y, [x, unused])

        return f, step

    check(script, hits=2)


def test_what_is_watched_changes():
    def script(wrap):
        frozen = hg.Variable(batch(9), trainable=False)
        f = wrap(lambda x: hg.tanh(x * frozen) + hg.stop_gradient(x))

        def gradient(x, source):
            with hg.GradientTape() as tape:
                tape.watch(source)
                y = f(x)
            return tape.gradient(y, source)

        return f, lambda x: [gradient(x, x), gradient(x, frozen), f(x)]

    check(script, hits=6)


def test_a_variable_that_changes_before_the_backward_pass():
    def script(wrap):
        w = hg.Variable(batch(9))
        f = wrap(lambda x: w * w * x)

        def step(x):
            with hg.GradientTape() as tape:
                y = f(x)
            w.assign(w + 1)
            return [tape.gradient(y, w)]

        return f, step

    check(script, hits=2)


def test_a_later_tape_differentiates_the_backward_pass():
    def script(wrap):
        model = network()
        f = wrap(model)

        def step(x):
            y, pull_back = hg.vjp(f, x)
            g, weight = y * 3, model[0].weight
            with hg.GradientTape() as later:
                later.watch([g, weight])
                (slope,) = pull_back(g)
                size = hg.sum(slope * slope)
            return [*pull_back(y), *later.gradient(size, [g, weight])]

        return f, step

    check(script, hits=2)


@hg.custom_gradient
def reversed_gradient(x):
    return x, lambda g: -g


@pytest.mark.parametrize("inner", [reversed_gradient, hg.checkpoint(lambda x: hg.sin(hg.exp(x)))])
def test_a_backward_pass_that_needs_python_stays_plain(inner):
    def script(wrap):
        f = wrap(lambda x: hg.sum(inner(x * x)))
        return f, lambda x: [hg.grad(f)(x)]

    check(script, hits=0)


def test_a_persistent_tape_differentiates_its_own_backward_pass():
    cube = hg.function(lambda x: x * x * x)
    for value in (1.0, 2.0, 3.0):
        x = hg.Variable(value)
        with hg.GradientTape(persistent=True) as tape:
            slope = tape.gradient(cube(x), x)
        assert tape.gradient(slope, x).item() == 6 * value


def test_a_large_linear_loss_keeps_its_forward_pass():
    rng = np.random.default_rng(0)
    x, labels = hg.tensor(rng.normal(size=(520, 4))), hg.tensor(rng.integers(4096, size=520))

    def script(wrap):
        f = wrap(lambda w: hg.softmax_cross_entropy(hg.linear(x, w), labels))
        return f, lambda scale: hg.value_and_grad(f)(hg.tile(scale.T, (1366, 1))[:4096])

    check(script, hits=2)


def test_a_function_with_a_tape_of_its_own():
    def script(wrap):
        slope = wrap(hg.grad(lambda x: hg.sum(hg.sin(x) * x)))
        return slope, lambda x: [hg.grad(lambda x: hg.sum(slope(x) ** 2))(x)]

    check(script, hits=2)
