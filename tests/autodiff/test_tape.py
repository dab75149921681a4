"""The tape: known answers, structures, sources, nesting, and what it survives."""

import gc
import math
import threading
import tracemalloc

import numpy as np
import pytest
from assertions import assert_close, gradients_of

import hotgrad as hg

A = np.array([[1, 2], [3, 4]], np.float32)
B = np.array([[0.5, -1], [1, 1]], np.float32)


def test_an_intermediate_is_a_source():
    x = hg.Variable(3.0)
    with hg.GradientTape() as tape:
        y = x * x
        z = y * y
    assert [g.item() for g in tape.gradient(z, [x, y])] == [108, 18]


def test_a_source_may_repeat():
    x, y = hg.Variable(3.0), hg.Variable(5.0)
    with hg.GradientTape() as tape:
        z = x * x + x * y
    assert [g.item() for g in tape.gradient(z, [x, x, y])] == [11, 11, 3]


def test_three_nested_tapes():
    x = hg.Variable(3.0)
    with hg.GradientTape() as outer:
        with hg.GradientTape() as middle:
            with hg.GradientTape() as inner:
                y = x * x * x
            first = inner.gradient(y, x)
        second = middle.gradient(first, x)
    assert [first.item(), second.item(), outer.gradient(second, x).item()] == [27, 18, 6]


def test_identity_n_keeps_its_outputs_apart():
    first, second = gradients_of(lambda a, b: hg.identity_n([a, b])[1], 2.0, 3.0)
    assert first is None
    assert_close(second, 1)


def test_matmul_by_the_tape_and_by_differences():
    expected = [[[-0.5, 2], [-0.5, 2]], [[4, 4], [6, 6]]]
    for i, gradient in enumerate(gradients_of(lambda a, b: hg.sum(a @ b), A, B)):
        assert_close(gradient, expected[i])
        assert_close(hg.numerical_gradient(hg.matmul, [A, B], index=i), expected[i])


def test_a_small_network():
    w1, w2 = hg.Variable([[-1, 10], [0.5, 1]]), hg.Variable([[0.1, 0.2], [0.3, -0.5]])
    labels = hg.tensor([1, 1])
    with hg.GradientTape() as tape:
        tape.watch(labels)
        loss = hg.softmax_cross_entropy(hg.relu(A @ w1) @ w2, labels, reduction="none")
    dw2, dlabels = tape.gradient(loss, [w2, labels])
    assert_close(loss, [9.60007, 27.2])
    assert_close(dw2, [[0, 0], [45.9992, -45.9992]])
    assert dlabels is None


def test_broadcasting_is_undone():
    column, row = gradients_of(lambda a, b: hg.sum(a * b), np.ones((3, 1)), np.ones((1, 5)))
    assert_close(column, np.full((3, 1), 5))
    assert_close(row, np.full((1, 5), 3))
    _, weight = gradients_of(lambda x, w: hg.sum(x @ w), np.ones((4, 2, 3)), np.ones((3, 5)))
    assert_close(weight, np.full((3, 5), 8))


def test_later_writes_do_not_reach_a_recorded_gradient():
    w, x = hg.Variable([5.0]), np.array([2], np.float32)
    logits, labels = hg.Variable([[0.0, 0.0]]), np.array([0])
    table, rows = hg.Variable([1.0, 1.0]), np.array([1])
    with hg.GradientTape() as tape:
        targets = [w * x, hg.softmax_cross_entropy(logits, labels), table[rows] * table[rows]]
    x[0], labels[0], rows[0] = 9, 1, 0
    w.assign([7.0])
    table.assign_add([10.0, 10.0])
    dw, dlogits, dtable = tape.gradient(targets, [w, logits, table])
    assert_close(dw, [2])
    assert_close(dlogits, [[-0.5, 0.5]])
    assert_close(dtable, [0, 2])


def test_a_variable_assigned_between_two_uses_gets_both_gradients():
    w = hg.Variable(2.0)
    with hg.GradientTape() as tape:
        before = w * w
        w.assign(5.0)
        total = before + w * w
    assert_close(tape.gradient(total, w), 14)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda t: A - t, -np.ones((2, 2))),
        (lambda t: A @ t, [[4, 4], [6, 6]]),
        (lambda t: np.float32(2) * t, np.full((2, 2), 2)),
        (lambda t: [1, 2] * t, [[1, 2], [1, 2]]),
    ],
)
def test_numpy_on_the_left_is_recorded(function, expected):
    assert isinstance(function(hg.tensor(B)), hg.Tensor)
    assert_close(gradients_of(function, B)[0], expected)


@pytest.mark.parametrize("backward", [False, True])
def test_a_million_ops_are_freed_without_recursion(backward):
    x = hg.Variable(0.0)
    with hg.GradientTape() as tape:
        y = x
        for _ in range(1_000_000):
            y = y + 1
    if backward:
        assert_close(tape.gradient(y, x), 1)
    del tape
    assert y.item() == 1_000_000


def test_steps_leave_nothing_for_the_cyclic_collector():
    w = hg.Variable(np.ones(8, np.float32))

    def steps(count):
        for step in range(count):
            try:
                with hg.GradientTape() as tape:
                    loss = hg.sum(hg.tanh(w * w)[1:])
                    if step % 3 == 0:
                        loss + np.ones(3) + np.ones(2)
                w.assign_sub(0 * tape.gradient(loss, w))
            except ValueError:
                pass

    gc.disable()
    tracemalloc.start()
    try:
        steps(300)
        before = tracemalloc.get_traced_memory()[0]
        steps(3000)
        grown = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
        gc.enable()
    assert grown < 10_000


def test_the_result_has_the_structure_of_the_sources():
    a, b, c = (hg.Variable(value) for value in (1.0, 2.0, 3.0))
    with hg.GradientTape() as tape:
        targets = {"product": a * b, "rest": (b * c, [c + 0])}
    seeds = {"product": 10.0, "rest": (None, [hg.tensor(100.0)])}
    result = tape.gradient(targets, {"a": a, "others": (b, [c])}, output_gradients=seeds)
    assert isinstance(result["others"], tuple)
    assert isinstance(result["others"][1], list)
    found = [result["a"], result["others"][0], result["others"][1][0]]
    assert [g.item() for g in found] == [20, 13, 102]


def test_a_target_that_is_a_source_or_repeats():
    x = hg.Variable([1.0, 2.0])
    with hg.GradientTape() as tape:
        y = 3 * x
    assert_close(tape.gradient([y, y, x], x), [7, 7])


def test_a_seed_is_checked_and_never_written_to():
    seed = hg.tensor([1.0, 2.0])
    (gradient,) = gradients_of(lambda x: x + x + x + x, [0.0, 0.0], output_gradients=seed)
    assert_close(gradient, [4, 8])
    assert_close(seed, [1, 2])
    with pytest.raises(ValueError, match=r"\(2,\)"):
        gradients_of(lambda x: x + x, [0.0, 0.0, 0.0], output_gradients=seed)


def test_gradients_that_share_an_upstream_do_not_change_each_other():
    def f(a, b):
        early = a * 5 + a[::-1]
        return early + (a + b) * [2.0, 3.0]

    da, db = gradients_of(f, [0.0, 0.0], [0.0, 0.0])
    assert_close(da, [8, 9])
    assert_close(db, [2, 3])


def test_slices_and_gathers_add_into_place():
    (gradient,) = gradients_of(
        lambda x: [x[0], x[1:] * 2, x[[2, 2, 0]], x, x[::-1, 1], x.T[0]], np.zeros((3, 2))
    )
    assert_close(gradient, [[4, 4], [4, 4], [6, 6]])


def test_a_gradient_has_its_sources_dtype():
    narrow, wide = gradients_of(lambda a, b: a * b, np.float32([1, 2]), np.float64(3))
    assert (narrow.dtype, wide.dtype) == (np.float32, np.float64)
    assert_close(narrow, [3, 3])
    assert_close(wide, 3)


def test_unconnected_sources():
    used, unused, frozen = hg.Variable(1.0), hg.Variable([1.0, 2.0]), hg.Variable(2.0, False)
    with hg.GradientTape(persistent=True) as tape:
        y = used * frozen
    assert tape.gradient(y, [unused, frozen]) == [None, None]
    assert_close(tape.gradient(y, unused, unconnected="zero"), [0, 0])
    with pytest.raises(ValueError, match="gradient"):
        tape.gradient(y, [used, unused], unconnected="raise")
    with pytest.raises(ValueError, match="maybe"):
        tape.gradient(y, used, unconnected="maybe")


def test_a_source_that_was_never_watched_raises_and_leaves_the_tape_whole():
    w, x = hg.Variable(1.0), hg.tensor(2.0)
    with hg.GradientTape() as tape:
        y = w * x
    with pytest.raises(ValueError, match="watch"):
        tape.gradient(y, [w, x])
    with pytest.raises((TypeError, ValueError)):
        tape.gradient(y, [np.ones(1)])
    assert_close(tape.gradient(y, w), 2)


def test_only_a_persistent_tape_answers_twice():
    x = hg.Variable(3.0)
    with hg.GradientTape() as once, hg.GradientTape(persistent=True) as often:
        y = x * x
    assert [tape.gradient(y, x).item() for tape in (once, often, often)] == [6, 6, 6]
    with pytest.raises(RuntimeError, match="persistent"):
        once.gradient(y, x)


def test_stop_recording_reset_and_stop_gradient():
    x = hg.Variable(3.0)
    with hg.GradientTape(persistent=True) as tape:
        forgotten = x * x
        tape.reset()
        with tape.stop_recording():
            unseen = x * x
        y = unseen * x + hg.stop_gradient(x * x) * x + forgotten
    assert_close(tape.gradient(y, x), 18)


def test_trainable_can_change():
    w = hg.Variable(3.0, trainable=False)
    found = []
    for w.trainable in (True, False):
        with hg.GradientTape() as tape:
            y = w * w
        found.append(tape.gradient(y, w))
    assert_close(found[0], 6)
    assert found[1] is None


def test_a_tape_belongs_to_its_thread():
    x = hg.Variable(3.0)
    made = []
    with hg.GradientTape() as tape:
        other = threading.Thread(target=lambda: made.extend([x * x, *gradients_of(hg.exp, 0.0)]))
        other.start()
        other.join()
        y = made[0] * x
    assert_close(tape.gradient(y, x), 9)
    assert_close(made[1], 1)


def test_an_exception_inside_a_tape_stops_it():
    x = hg.Variable(3.0)
    with pytest.raises(KeyError), hg.GradientTape() as tape:
        y = x * x
        raise KeyError
    assert np.asarray(x * 2) == 6
    assert_close(tape.gradient(y, x), 6)


def test_jacobian():
    x, unused = hg.Variable(np.array([1.0, 2.0, 3.0])), hg.Variable(1.0)
    matrix = np.arange(6.0).reshape(2, 3)
    with hg.GradientTape() as tape:
        y = matrix @ (x * x)
    found = tape.jacobian(y, {"x": x, "unused": unused})
    assert_close(found["x"], matrix * [2, 4, 6])
    assert found["unused"] is None
    with pytest.raises(RuntimeError, match="persistent"):
        tape.jacobian(y, x)


@pytest.mark.parametrize("use", [lambda x: x[3], lambda x: x[[3, 3]], lambda x: x[:2] @ x])
def test_gradients_add_into_one_buffer(use):
    x = hg.Variable(hg.ones((300, 300)))
    with hg.GradientTape() as tape:
        total = sum(hg.sum(use(x)) for _ in range(10))
    hg.empty_cache()
    gradient = tape.gradient(total, x)
    assert hg.memory_stats()["cached"] < gradient.numpy().nbytes


def test_float_of_a_differentiated_tensor_warns_once_for_each_line():
    def through_math(a):
        return math.lgamma(a) + a

    def through_an_array(a):
        array = np.zeros(1)
        array[0] = a
        return a + array[0]

    for f in (through_math, through_an_array):
        with pytest.warns(RuntimeWarning, match=r"drops its gradient.*item\(\)") as caught:
            assert [hg.grad(f)(2.0).item() for _ in range(3)] == [1, 1, 1]
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_taking_a_value_on_purpose_does_not_warn():
    w = hg.Variable(2.0)
    with hg.GradientTape():
        y = w * w
        assert (y.item(), f"{y:.1f}", float(hg.stop_gradient(y))) == (4, "4.0", 4)
    assert float(y) == 4
