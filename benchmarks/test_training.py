"""Whole training steps: their time, plain and traced, and their memory."""

import functools

import pytest

from .cases import training
from .cases.models import MODELS, OTHER_SIZES, STEPS
from .cases.training import SparseStep, Step
from .harness.arena import STEADY, Pace
from .harness.plugin import needs_proc
from .harness.worker import call_in_new_process

PEERS = ["torch", "compile", "jax"]
OURS = {"plain": "hotgrad", "traced": "traced"}
LONGEST_UNROLLED = 64  # torch.compile unrolls a recurrence, which takes minutes on a long one
both_modes = pytest.mark.parametrize("mode", OURS)


@both_modes
@pytest.mark.parametrize("name", STEPS)
def test_steps(bench, name, mode):
    bench.race_peers(f"steps, {mode}", Step(name), PEERS, Pace(8, 0.15), OURS[mode])


@both_modes
@pytest.mark.parametrize("name", OTHER_SIZES)
def test_sizes(bench, name, mode):
    too_long = name.startswith("gru") and MODELS[name].length > LONGEST_UNROLLED
    peers = [peer for peer in PEERS if not (too_long and peer == "compile")]
    bench.race_peers(f"other sizes, {mode}", Step(name), peers, Pace(3, 0.1), OURS[mode])


@both_modes
def test_finetune(bench, mode):
    bench.race_peers(f"distilgpt2, {mode}", Step("distilgpt2"), ["torch"], Pace(3, 0), OURS[mode])


@pytest.mark.parametrize("name", STEPS)
def test_tenfold(bench, name):
    usual, tenfold = bench.own_times("hotgrad", [Step(name), Step(name, 10)], Pace(2, 0.1))
    bench.figure("ten times the batch, over the usual time", name, tenfold / usual, "x", at_most=11)


@pytest.mark.parametrize("name", STEPS)
def test_first_call(bench, name):
    first, plain = call_in_new_process(training.first_call_seconds, name)
    group = "first traced call, against a plain step and 50 ms"
    bench.figure(group, name, 1e3 * first, "ms", at_most=1e3 * plain + 50)


@functools.cache
def memory(name, library, seconds):
    return call_in_new_process(training.memory_megabytes, name, library, seconds)


@needs_proc
@both_modes
@pytest.mark.parametrize("name", [*STEPS, "distilgpt2"])
def test_memory(bench, name, mode):
    seconds = 0.3 if bench.quick else 1
    peak, growth, count = memory(name, OURS[mode], seconds)
    bound = memory(name, "torch", 0)[0] if "torch" in bench.peers else None
    group = "peak resident memory above the import, against PyTorch's"
    bench.figure(group, f"{name}, {mode}", peak, "MB", bound)
    if name in STEPS and name != "tiny":
        bench.figure("memory growth", f"{name}, {mode}, {count:,} steps", growth, "MB", at_most=1)


@pytest.mark.parametrize("name", [*STEPS, "distilgpt2"])
def test_traced_memory(bench, name):
    plain, traced = (
        # Without the cache, sizes are not rounded up.
        call_in_new_process(training.tensor_megabytes, name, library, HOTGRAD_CACHE_MB="0")
        for library in OURS.values()
    )
    bench.figure(
        "peak of a traced step's tensors, against the plain step's", name, traced, "MB", plain
    )


@needs_proc
@both_modes
def test_leaks(bench, mode):
    steps = 20_000 if bench.quick else 1_000_000
    growth = call_in_new_process(training.leaked_megabytes, OURS[mode], steps)
    bench.figure("memory growth", f"tiny, {mode}, {steps:,} steps", growth, "MB", at_most=1)


@pytest.mark.parametrize("rows", [10_000, 1_000_000])
def test_sparse(bench, rows):
    bench.race_peers("sparse embedding", SparseStep(rows), ["torch"], STEADY)


def test_sparse_growth(bench):
    small, large = bench.own_times("hotgrad", [SparseStep(10_000), SparseStep(1_000_000)], STEADY)
    name = "sparse step, a million rows over ten thousand"
    bench.figure("optimisers", name, large / small, "x", at_most=1.5)


def test_subnormal(bench):
    slowdown = bench.arena.worker("hotgrad").call(training.subnormal_slowdown)
    bench.figure("optimisers", "Adam on subnormal moments", slowdown, "x", at_most=1.25)
