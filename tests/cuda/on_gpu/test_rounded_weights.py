"""The bfloat16 copies of weights that a traced function keeps, which must never be stale."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import normal

import hotgrad as hg
from hotgrad.devices import _cuda_replay


def rounded(x):
    return np.asarray(x).astype(ml_dtypes.bfloat16).astype(np.float32)


def variable(shape, seed=0):
    return hg.Variable(hg.tensor(normal(shape, seed=seed), device="cuda"))


def narrow(x):
    return hg.astype(x, "bfloat16")


def seen(x):
    """The values that a product under autocast would take. They pass through a kept copy."""
    return hg.astype(narrow(x), "float32")


@pytest.fixture
def launched(configure, driver_calls):
    """Calls a function, and gives its result and its count of launches."""
    configure(graphs=False)

    def call(function, *arguments):
        driver_calls.clear()
        result = function(*arguments)
        return result, [each[0] for each in driver_calls].count("cuLaunchKernel")

    return call


@pytest.fixture
def recorded(monkeypatch):
    """The Work of each command, for each step that is recorded."""
    steps, usual = [], _cuda_replay.RecordedStep

    def noting(device, recording, *rest):
        steps.append([work for work in recording.works if work.name != "fill"])
        return usual(device, recording, *rest)

    monkeypatch.setattr(_cuda_replay, "RecordedStep", noting)
    return steps


def test_frozen_weights_are_rounded_together_and_only_when_they_change(launched):
    weights = [variable((2, 8), seed) for seed in range(3)]
    read = hg.function(lambda: [seen(w) for w in weights])
    counts = [launched(read)[1] for _ in range(4)]
    for w in weights[:2]:
        w.assign(w * 3)
    for _ in range(2):
        results, count = launched(read)
        counts.append(count)
        for result, w in zip(results, weights, strict=True):
            np.testing.assert_array_equal(result.numpy(), rounded(w.numpy()))
    assert counts[3:] == [2, 3, 2]  # widening and handing over, and one more for the rounding


def _write_through_an_export(w):
    from hotgrad.kernels.arrays.array import from_numpy
    from hotgrad.kernels.cuda.runtime.exchange import borrow

    shared = borrow("test", type("Export", (), {"__dlpack__": w.__dlpack__})())

    def write(values):
        with shared.gpu as gpu:
            gpu.write(gpu.address(shared.array), from_numpy(values))

    return write


def _changes(w):
    opt, grad = hg.optim.SGD([w], 0.5), hg.ones(w.shape, device="cuda")
    other = hg.function(lambda: (seen(w.T), opt.step([grad]))[0])
    return {
        "assign": lambda: w.assign(w * 3),
        "eager step": lambda: opt.step([grad]),
        "another function's step": other,
        "another function's assignment": hg.function(lambda: (w.assign(w + 1), None)[1]),
        "export": lambda: _write_through_an_export(w)(w.numpy() * 3),
    }


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("graphs", [False, True])
def test_any_change_from_outside_is_seen(trains, graphs, configure):
    configure(graphs=graphs)
    w = variable((3, 8))
    opt = hg.optim.Adam([w], 0.1)

    @hg.function
    def step():
        values = seen(w)
        if trains:
            opt.step([values])
        return values

    for name, change in _changes(w).items():
        for _ in range(4):
            change()
            for _ in range(2):
                before = w.numpy()
                np.testing.assert_array_equal(step().numpy(), rounded(before), name)


def test_an_export_that_is_alive_may_be_written_at_any_time():
    w = variable(8)
    read, write = hg.function(lambda: seen(w)), _write_through_an_export(w)
    for seed in range(4):
        write(values := normal(8, seed=seed))
        np.testing.assert_array_equal(read().numpy(), rounded(values))


@pytest.mark.slow
def test_loading_a_state_is_seen_under_autocast():
    model, x = hg.nn.Linear(8, 8, bias=False).to("cuda"), hg.eye(8, device="cuda")

    @hg.function
    def forward():
        with hg.autocast():
            return model(x)

    for seed in range(4):
        model.load_state_dict({"weight": hg.tensor(values := normal((8, 8), seed=seed))})
        for _ in range(2):
            np.testing.assert_array_equal(forward().numpy(), rounded(values).T)


def _channels_first(x, shape):
    return hg.permute_dims(x.reshape(shape[0], *shape[2:], shape[1]), (0, 3, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 8, 3, 3), (16, 24, 3, 1), (7, 3, 1, 1)])
def test_the_optimiser_reads_bfloat16_gradients_and_writes_the_copies(shape, recorded):
    w, skipped, expected = variable(shape), variable(shape, 1), normal(shape)
    opt = hg.optim.SGD([w, skipped], 0.25)
    images = hg.eye(w.size // shape[0], device="cuda").reshape(-1, *shape[1:])

    @hg.function
    def step(grad):
        with hg.autocast():
            taken = [hg.conv2d(images, filters) for filters in (w, skipped)]
        opt.step([hg.astype(_channels_first(grad, shape), "float32"), None])
        return taken

    for seed in range(5):
        grad = rounded(normal(w.size, seed=seed))
        taken = step(narrow(hg.tensor(grad, device="cuda")))
        for result, filters in zip(taken, (expected, skipped.numpy()), strict=True):
            np.testing.assert_array_equal(result.numpy().T.reshape(shape), rounded(filters))
        expected -= 0.25 * _channels_first(hg.tensor(grad), shape).numpy()
        np.testing.assert_array_equal(w.numpy(), expected)
    (update,) = [work for work in recorded[-1] if "optimizer" in work.name]
    assert update.nbytes == w.size * (2 + 4 + 4 + 2)


def test_a_step_that_a_fault_skips_leaves_weight_and_copy_alike(launched):
    w = variable((3, 4))
    opt = hg.optim.SGD([w], 0.5)

    @hg.function
    def step(ids):
        values = seen(w)
        opt.step([hg.take(values, ids, axis=0)])
        return values

    good, bad = (hg.tensor(ids, device="cuda") for ids in ([2, 0, 1], [0, 1, 7]))
    for _ in range(3):
        step(good)
    before = w.numpy()
    with pytest.raises(IndexError):
        step(bad).numpy()
    np.testing.assert_array_equal(step(good).numpy(), rounded(before))


@pytest.mark.slow
def test_a_sparse_step_keeps_the_copy_of_its_table():
    table = hg.nn.Embedding(6, 4, sparse=True).to("cuda")
    opt = hg.optim.SGD(table.parameters(), 0.5)

    @hg.function
    def step(ids):
        values = seen(table.weight)
        with hg.GradientTape() as tape:
            loss = hg.sum(table(ids) ** 2)
        opt.step(tape.gradient(loss, opt.params))
        return values

    for first in range(5):
        before = table.weight.numpy()
        result = step(hg.tensor([first, 5, first], device="cuda"))
        np.testing.assert_array_equal(result.numpy(), rounded(before))


def test_a_weight_that_changes_within_the_step_is_rounded_again():
    w = variable(8)

    @hg.function
    def step():
        first = narrow(w)
        w.assign(w * 1.1)
        second = seen(w)
        w.assign(w + 0.3)
        return hg.astype(first, "float32"), second

    for _ in range(4):
        before, (first, second) = w.numpy(), step()
        np.testing.assert_array_equal(first.numpy(), rounded(before))
        np.testing.assert_array_equal(second.numpy(), rounded(before * np.float32(1.1)))


@pytest.mark.slow
def test_an_activation_is_rounded_once_by_the_chain_that_makes_it(recorded):
    @hg.function
    def products(x, w):
        with hg.autocast():
            y = hg.exp(x)
            return y @ w, y.T @ w, y.reshape(16, 4) @ w[:4]

    x, w = normal((8, 8)), normal((8, 8), seed=1)
    for _ in range(3):
        results = products(hg.tensor(x, device="cuda"), hg.tensor(w, device="cuda"))
    y, w = rounded(np.exp(x)), rounded(w)
    for result, wanted in zip(results, (y @ w, y.T @ w, y.reshape(16, 4) @ w[:4]), strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, 1e-5, 1e-5)
    (made,) = [work for work in recorded[-1] if "exp" in work.name]
    assert (made.name.count("cast"), made.nbytes) == (1, 64 * (4 + 2))


def test_a_reordered_copy_of_a_weight_follows_its_updates():
    w = variable((3, 4))
    opt = hg.optim.SGD([w], 0.25)

    @hg.function
    def step():
        flat = w.T.reshape(-1) + w.T.reshape(-1)
        opt.step([flat.reshape(3, 4)])
        return flat

    for call in range(6):
        if call == 4:
            w.assign(w + 1)
        before = w.numpy()
        np.testing.assert_array_equal(step().numpy(), 2 * before.T.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_an_earlier_step_reaches_the_copy_where_a_later_one_leaves_the_weight_alone(sparse):
    table = hg.nn.Embedding(6, 4, sparse=sparse).to("cuda")
    opt = hg.optim.SGD(table.parameters(), 0.1)

    @hg.function
    def steps(*batches):
        values = seen(table.weight)
        for ids in batches:
            with hg.GradientTape() as tape:
                loss = hg.sum(table(ids) ** 2)
            opt.step(tape.gradient(loss, opt.params))
        return values

    for last in (1, 2, 3, 7, 4):
        before, batches = table.weight.numpy(), [hg.tensor([x], device="cuda") for x in (0, last)]
        with pytest.raises(IndexError) if last > 5 else contextlib.nullcontext():
            np.testing.assert_array_equal(steps(*batches).numpy(), rounded(before))
