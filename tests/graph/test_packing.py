"""A plan packs each b once, and keeps the copy of a weight only while it is certainly current.

Whole numbers make every sum exact, even in bfloat16, so NumPy's products must be met exactly.
"""

import gc
import threading
import warnings

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn, optim
from hotgrad.graph.lowering import lower
from hotgrad.graph.packing import share_packing
from hotgrad.graph.passes import simplify
from hotgrad.kernels.launchers import microkernels
from hotgrad.tracing import kept_packs
from hotgrad.tracing.capture import Capture
from hotgrad.tracing.places import Call
from hotgrad.tracing.replay import Plan

SIDE = 256
WEIGHT_BYTES = 4 * SIDE * SIDE


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def packs_of(function, *arrays):
    """How many matrices each launch packs, once the plan has given NumPy's results."""
    tensors = [hg.tensor(x) for x in arrays]
    graph = Capture(Call(function, tuple(tensors), {}, None), lambda _: None).graph()
    plan = Plan(share_packing(lower(simplify(graph), tensors)))
    others = [1 - x for x in arrays]
    found = plan.run([hg.tensor(x) for x in others])
    for ours, theirs in zip(found, function(*others), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)
    return [len(call.operands) // 3 for call in plan.calls if call.op_name == "pack"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: [x @ w], [1]),
        (lambda x, w: [x[:100] @ w], []),  # its tasks have columns of their own
        (lambda x, w: [x[:100] @ w, x[100:200] @ w], [1]),
        (lambda x, w: [x[:1] @ w, x[1:2] @ w], []),  # these read it where it lies
        (lambda x, w: [x @ w, x @ w.T], [2]),
        (lambda x, w: [x[:, :128] @ w[:128], x[:, :128] @ w[128:]], [2]),
        (lambda x, w: [x @ w, x @ (w + 1)], [1, 1]),  # the second is not there yet
        (lambda x, w: [x @ (v := w + 1), x @ (v * 2)], [1, 1]),  # the same memory, overwritten
        (lambda x, w: [x @ (v := w + 1), x @ (v + x[:SIDE] @ w)], [1, 1]),  # by a product
        (lambda x, w: [x.reshape(3, -1, SIDE) @ w], [1]),
    ],
)
def test_what_is_packed(function, expected, dtype):
    found = packs_of(function, drawn(600, SIDE).astype(dtype), drawn(SIDE, SIDE).astype(dtype))
    assert found == expected


def in_use():
    gc.collect()
    return hg.memory_stats()["in_use"]


class Frozen:
    """A traced layer, which has been replayed until it keeps its packed weight."""

    def __init__(self, rows=100):
        self.layer, self.x = nn.Linear(SIDE, SIDE, bias=False), drawn(rows, SIDE)
        self.weight = self.layer.weight
        self.weight.assign(hg.tensor(drawn(SIDE, SIDE, seed=1)))
        self.traced = hg.function(self.layer)

    def check(self, values, times=4):
        for _ in range(times):
            np.testing.assert_array_equal(self.traced(self.x).numpy(), self.x @ values.T)


def descend(model):
    optim.SGD([model.weight], 1.0).step([hg.ones((SIDE, SIDE))])


def descend_in_a_plan(model):
    optimizer = optim.SGD([model.weight], 0.25)
    step = hg.function(lambda g: optimizer.step([g]))
    for _ in range(4):
        step(hg.ones((SIDE, SIDE)))
        [model.traced(model.x) for _ in range(3)]
    assert step.cache_info().hits


def write_through_dlpack(weight):
    pytest.importorskip("torch").from_dlpack(weight).sub_(1)


def write_through_numpy(model):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings(action="ignore"):  # PyTorch disregards the read-only flag
        torch.from_numpy(np.asarray(model.weight)).sub_(1)


CHANGES = {
    "assign": lambda model: model.weight.assign(model.weight - 1),
    "optimiser": descend,
    "another plan": descend_in_a_plan,
    "load_state_dict": lambda model: model.layer.load_state_dict({"weight": model.weight - 1}),
    "DLPack": lambda model: write_through_dlpack(model.weight),
    "DLPack of a view": lambda model: write_through_dlpack(model.weight.T),
    "NumPy": write_through_numpy,
}


@pytest.mark.parametrize("rows", [100, 600])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_packed_again(change, rows):
    model, values = Frozen(rows), drawn(SIDE, SIDE, seed=1)
    before = in_use()
    model.check(values)
    assert in_use() - before == WEIGHT_BYTES
    CHANGES[change](model)
    model.check(values - 1)
    assert in_use() - before == WEIGHT_BYTES


def test_nothing_is_kept_while_another_library_can_write():
    torch = pytest.importorskip("torch")
    model, values = Frozen(), drawn(SIDE, SIDE, seed=1)
    view = torch.from_dlpack(model.weight)
    for step in range(3):
        model.check(values + step)
        view += 1
    model.weight.assign(hg.asarray(values))
    for _ in range(3):
        model.check(values)
        values += 1


def test_a_weight_that_changes_every_time_is_not_kept():
    model, values = Frozen(), drawn(SIDE, SIDE, seed=1)
    before = in_use()
    for step in range(5):
        model.check(values - step, times=1)
        assert in_use() == before
        descend(model)


def test_replays_inside_the_step_that_changes_the_weight():
    model, values = Frozen(), drawn(SIDE, SIDE, seed=1)
    optimizer = optim.SGD([model.weight], 1.0)

    def evaluate(g):
        [model.traced(model.x) for _ in range(3)]
        return g

    evaluation = hg.register_op("evaluation", evaluate)
    step = hg.function(lambda g: optimizer.step([evaluation(g)]))
    for count in range(1, 5):
        step(hg.ones((SIDE, SIDE)))
        model.check(values - count)
    assert step.cache_info().hits


def test_threads_replay_while_another_updates():
    model, values = Frozen(), drawn(SIDE, SIDE, seed=1)
    model.check(values)
    results, done = [], threading.Event()

    def replay():
        while not done.is_set():
            results.append(model.traced(model.x)[:2].numpy().tobytes())

    threads = [threading.Thread(target=replay) for _ in range(2)]
    [thread.start() for thread in threads]
    try:
        for count in range(1, 8):
            descend(model)
            model.check(values - count)
    finally:
        done.set()
        [thread.join() for thread in threads]
    assert set(results) <= {(model.x[:2] @ (values - x).T + 0).tobytes() for x in range(8)}


def test_plans_share_a_copy_and_free_it_with_the_trace():
    model, values = Frozen(), drawn(SIDE, SIDE, seed=1)
    before = in_use()
    for rows in 100, 120:
        model.x = drawn(rows, SIDE)
        model.check(values)
    assert in_use() - before == WEIGHT_BYTES
    del model.traced
    assert in_use() == before


def test_the_copies_stay_within_the_cap(monkeypatch):
    models, values = [Frozen(rows) for rows in (100, 600, 100)], drawn(SIDE, SIDE, seed=1)
    before = in_use()
    monkeypatch.setattr(kept_packs, "MOST_BYTES", WEIGHT_BYTES * 3 // 2)
    for model in models:
        model.check(values)
    assert in_use() - before <= WEIGHT_BYTES


def test_a_constant_is_kept_until_it_is_exported():
    torch = pytest.importorskip("torch")
    x, values = drawn(100, SIDE), drawn(SIDE, SIDE, seed=1)
    traced = hg.function(lambda x: (x @ (w := hg.tensor(values)).T, w))
    traced(x)
    before = in_use()
    for _ in range(3):
        np.testing.assert_array_equal(traced(x)[0].numpy(), x @ values.T)
    assert in_use() - before == WEIGHT_BYTES
    torch.from_dlpack(traced(x)[1]).sub_(1)
    for _ in range(3):
        product, w = traced(x)
        np.testing.assert_array_equal(product.numpy(), x @ w.numpy().T)


@pytest.mark.parametrize("name", microkernels.available())
@pytest.mark.parametrize("rows", [40, 600])
def test_every_microkernel_under_autocast(name, rows):
    model = Frozen(rows)
    model.x = np.eye(rows, SIDE, dtype=np.float32) * 2
    microkernels.force(name)
    try:
        with hg.autocast():
            model.check(drawn(SIDE, SIDE, seed=1))
            descend(model)
            model.check(drawn(SIDE, SIDE, seed=1) - 1)
    finally:
        microkernels.force(None)
