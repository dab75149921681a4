"""A traced step's branches and its arena.

The stand-ins for the driver run a graph's nodes in another order at each launch.
"""

import ctypes
import gc
from unittest import mock

import numpy as np
import pytest
import small_models
from gpu_arrays import normal

import hotgrad as hg
from hotgrad.devices import _cuda_replay
from hotgrad.graph import branches
from hotgrad.kernels.cuda.runtime import graphs, memory
from hotgrad.kernels.cuda.runtime.commands import issue
from hotgrad.kernels.cuda.runtime.driver import DriverError
from hotgrad.kernels.cuda.runtime.gpu import gpu_at
from hotgrad.kernels.cuda.runtime.stream import STREAM
from hotgrad.kernels.cuda.simulator.graphs import Graph


@pytest.fixture
def modelled(mode):
    if mode == "gpu":
        pytest.skip("needs the model of the driver")


@pytest.fixture
def steps():
    """The arguments of each step that is recorded."""
    with mock.patch.object(_cuda_replay, "RecordedStep", wraps=_cuda_replay.RecordedStep) as spy:
        yield spy.call_args_list


def branching(x):
    """Two strands of kernels that cannot be fused, whose results die on the way."""
    return x.max(0).sum(0).max(0) + x.sum(2).max(1).sum(0)


def is_always_right():
    traced = hg.function(branching)
    for seed in range(7):  # enough for each of the model's orders
        x = np.round(9 * normal((2, 2, 2), seed=seed))
        if not np.array_equal(traced(hg.tensor(x, device="cuda")).numpy(), branching(x)):
            return False
    return True


def test_independent_work_is_captured_on_several_streams(driver_calls):
    assert is_always_right()
    streams = {call[9] for call in driver_calls if call[0] == "cuLaunchKernel"}
    assert len(streams & set(gpu_at(0).capture_streams)) > 1
    assert [call[0] for call in driver_calls].count("cuGraphLaunch") == 6


def test_the_model_runs_any_two_unordered_nodes_both_ways_round():
    graph, rng, tails, follows = Graph(0), np.random.default_rng(0), {}, np.eye(60, dtype=bool)
    for node, stream in enumerate(rng.integers(4, size=60).tolist()):
        needs = {tails.get(stream), int(rng.integers(node)) if node % 3 else None} - {None}
        graph.add(lambda node=node: node, stream, frozenset(needs))
        follows[node] |= follows[list(needs)].any(0)
        tails[stream] = node
    places = np.array([np.argsort([work() for work in graph.next_order()]) for _ in range(4)])
    assert np.array_equal((places[:, :, None] >= places[:, None]).all(0), follows)


def test_a_missing_dependency_shows(modelled, monkeypatch):
    def without_waits(*arguments):
        plan = branches.plan_branches(*arguments)
        return plan._replace(turns=[turn._replace(waits=[]) for turn in plan.turns])

    monkeypatch.setattr(_cuda_replay, "plan_branches", without_waits)
    assert not is_always_right()


def test_an_unsafe_reuse_shows(modelled, monkeypatch):
    monkeypatch.setattr(branches, "_SHARES", ())  # memory is reused as soon as can be
    assert is_always_right()
    monkeypatch.setattr(branches, "_order_reuse", lambda *arguments: None)
    assert not is_always_right()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer", "sparse"])
def test_branches_change_no_bit_of_training(name, configure, steps, mode):
    if mode == "gpu" and name in ("transformer", "sparse"):
        pytest.skip("a gather's gradient is added up in any order")
    results = []
    for choice in (False, True):
        configure(graphs=choice)
        results.append(small_models.trained(name, "cuda", 8, traced=True))
        assert any(turn.stream for turn in steps[-1].args[2]) == choice
    np.testing.assert_equal(*results)


class _Recurrent(hg.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = hg.nn.LSTM(2, 2, bidirectional=True), hg.nn.GRU(4, 3)

    def forward(self, x):
        return self.second(self.first(x)[0])[0][:, -1]


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", [*small_models.MODELS, "recurrent"])
def test_a_stage_changes_only_what_it_notes_as_written(name, autocast, modelled, steps):
    from hotgrad.kernels.cuda.simulator.threads import memory as simulated

    recurrent = _Recurrent, lambda rng, rows: rng.standard_normal((rows, 3, 2), np.float32)
    with mock.patch.dict(small_models.MODELS, recurrent=recurrent):
        model, batches = small_models.made(name).to("cuda"), small_models.batches(name, 3)
    step = small_models.training_step(model, hg.optim.Adam(model.parameters()), traced=True)
    with hg.autocast(enabled=autocast):
        for batch in batches:
            loss = step(*batch)
    loss.item()
    recording, _, packed = steps[-1].args[1:4]
    slots, sizes = np.frombuffer(packed, np.uint64).tolist(), recording.pool.sizes

    def contents(address):
        if slot := memory.slot_of(address):
            return ctypes.string_at(slots[slot[0]], sizes[slot[0]])
        return simulated.find(address)[0].tobytes()

    with gpu_at(0) as gpu:
        for stage in recording.stages:
            before = list(map(contents, stage.read))
            issue(gpu, recording.commands[stage.commands], STREAM, packed)
            gpu.wait()
            assert list(map(contents, stage.read)) == before, recording.works[stage.commands]


def test_the_first_fault_is_reported_whichever_branch_it_is_on():
    traced = hg.function(lambda x, a, b: (x.max(0).sum(0)[a], x[b]))
    x = hg.ones((2, 2, 2), device="cuda")
    traced(x, np.array([0]), np.array([1]))
    for _ in range(4):
        with pytest.raises(IndexError, match="7"):
            traced(x, np.array([7]), np.array([9]))[0].numpy()


def test_the_arena_s_memory_is_poisoned_when_it_is_reused(steps, configure):
    configure(graphs=False)
    assert is_always_right()
    recording, _, packed = steps[-1].args[1:4]
    slots = np.frombuffer(packed, np.uint64).tolist()
    fills = [work for work in recording.works if work.name == "fill"]
    assert len(set(slots)) < len(slots) <= len(fills)


def test_an_arena_takes_the_place_of_the_first_call_s_spare_buffers(monkeypatch, driver_calls):
    monkeypatch.setattr(memory, "_LARGE_ARENA", 1024)
    total = hg.Variable(hg.zeros((), device="cuda"))
    traced, device = hg.function(lambda x: total.assign_add(branching(x)) + 0), total.device
    gc.collect()  # earlier tests' steps
    device.empty_cache()
    traced(x := hg.ones((2, 2, 2), device="cuda"))
    assert device.memory_stats()["cached"] >= 1024
    traced(x)
    assert device.memory_stats()["cached"] < 1024
    driver_calls.clear()
    kept = hg.stop_gradient(total)  # so the step is recorded again, and finds its old arena
    traced(x)
    assert "cuMemFree_v2" not in {call[0] for call in driver_calls}
    assert (kept.item(), total.item()) == (12, 18)


def test_a_capture_that_fails_leaves_the_gpu_usable(monkeypatch):
    issued = []

    def interrupted(*arguments):
        issue(*arguments)
        issued.append(arguments[2])
        if len(set(issued)) > 1:
            raise MemoryError("on a branch")

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="on a branch"):
        patch.setattr(graphs, "issue", interrupted)
        is_always_right()
    assert is_always_right()


@pytest.mark.parametrize(
    ("mistake", "status"), [("unjoined", 904), ("outer event", 905), ("waiting", 900)]
)
def test_a_capture_must_keep_the_driver_s_rules(mistake, status, modelled):
    x, graph = hg.zeros(4, device="cuda"), ctypes.c_uint64()
    with gpu_at(0) as gpu:
        (origin, branch, *_), call, event = gpu.capture_streams, gpu.driver.call, gpu.new_event()
        call("cuEventRecord", event, STREAM)
        call("cuStreamBeginCapture_v2", origin, 2)
        gpu.order(origin, branch)
        call("cuMemsetD16Async", x.__cuda_array_interface__["data"][0], 0, 8, branch)
        mistakes = {
            "outer event": ("cuStreamWaitEvent", branch, event, 0),
            "waiting": ("cuStreamSynchronize", branch),
        }
        with pytest.raises(DriverError) as raised:
            try:
                if mistake in mistakes:
                    call(*mistakes[mistake])
            finally:
                call("cuStreamEndCapture", origin, ctypes.addressof(graph))
    assert (raised.value.__context__ or raised.value).status == status
    assert is_always_right()
