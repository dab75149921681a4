"""Tasks on several streams, whose buffers share an arena."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hotgrad.graph import branches
from hotgrad.graph.branches import Task, plan_branches

MB = 1 << 20


def races(tasks, sizes, plan):
    """How many pairs of tasks touch the same bytes, one of them writing, in no certain order."""
    follows, tails = np.eye(len(tasks), dtype=bool), {}
    for at, (stream, waits) in enumerate(plan.turns):
        for earlier in [*waits, tails.get(stream, at)]:
            assert earlier <= at
            follows[at] |= follows[earlier]
        tails[stream] = at
    uses, seen, lives = [], set(), {}
    for at, task in enumerate(tasks):
        for x in {*task.read, *task.written}:
            # A buffer outside the arena has a byte of its own.
            start, size = (plan.offsets[x], sizes[x]) if x in sizes else (x, 1)
            assert start + size <= plan.nbytes
            uses.append((at, start, start + size, x in task.written or (x >= 0 and x not in seen)))
            lives[x] = lives.get(x, [at])[0], at, start, start + size
            seen.add(x)
    first, last, start, end = np.array([*lives.values()]).T
    together = (first[:, None] <= last) & (start[:, None] < end)
    assert (together & together.T).sum() == len(lives), "two live buffers overlap"
    task, start, end, writes = np.array(uses).T
    meets = start[:, None] < end
    clashes = meets & meets.T & (writes[:, None] | writes).astype(bool) & (task[:, None] > task)
    return int((clashes & ~follows[np.ix_(task, task)]).sum())


def drawn(seed, count):
    """Each task makes a buffer, and uses a few recent ones and some of five outside the arena."""
    rng, tasks = np.random.default_rng(seed), []
    for at in range(count):
        read, changed = (
            {int(x) for x in at - rng.geometric(0.15, rng.integers(most)) if x >= -5}
            | ({-int(rng.integers(1, 6))} if rng.random() < 0.1 else set())
            for most in (4, 1 + (at % 5 == 0))
        )
        fresh = {at} if rng.random() < 0.9 else set()  # or else a reader comes first
        tasks.append(Task(float(rng.integers(1, 9) ** 2), read, changed | fresh))
    return tasks, {at: int(2 ** rng.uniform(0, 27)) for at in range(count)}


@pytest.mark.parametrize("streams", [1, 2, 4])
@pytest.mark.parametrize("seed", range(12))
def test_tasks_that_touch_the_same_bytes_are_ordered(seed, streams):
    tasks, sizes = drawn(seed, 5 + 5 * seed**2)
    plan = plan_branches(tasks, sizes, streams)
    assert not races(tasks, sizes, plan)
    assert {turn.stream for turn in plan.turns} <= set(range(streams))
    assert plan.nbytes <= 1.1 * plan_branches(tasks, sizes, 1).nbytes + 32 * MB


def test_the_check_sees_a_missing_wait_and_an_unsafe_reuse(monkeypatch):
    tasks, sizes = drawn(0, 200)
    plan = plan_branches(tasks, sizes, 4)
    assert races(tasks, sizes, plan._replace(turns=[x._replace(waits=[]) for x in plan.turns]))
    monkeypatch.setattr(branches, "_order_reuse", lambda *arguments: None)
    assert races(tasks, sizes, plan_branches(tasks, sizes, 4))


def backward_pass(layers, weight_seconds):
    """Each layer's gradient gives the one before, and that of a weight outside the arena."""
    tasks = [Task(1, [], [0])]
    for at in range(layers):
        tasks += [Task(weight_seconds, [at], [~at]), Task(1, [at], [at + 1])]
    return tasks


def test_reuse_does_not_keep_the_weights_gradients_from_running_beside_the_rest():
    tasks, sizes = backward_pass(50, 1), dict.fromkeys(range(51), MB)
    plan = plan_branches(tasks, sizes, 4)
    assert not races(tasks, sizes, plan)
    assert (plan.seconds, plan.nbytes) == (51, 2 * MB)
    assert plan_branches(tasks, sizes, 1).seconds == 101


@pytest.mark.parametrize(
    ("size", "most_buffers", "most_seconds"), [(MB, 34, 500 / 2), (1 << 30, 2, 501)]
)
def test_a_branch_that_falls_behind_holds_only_so_much_memory(size, most_buffers, most_seconds):
    tasks, sizes = backward_pass(50, 10), dict.fromkeys(range(51), size)
    plan = plan_branches(tasks, sizes, 4)
    assert not races(tasks, sizes, plan)
    assert plan.nbytes <= most_buffers * size and plan.seconds <= most_seconds


def test_no_tasks():
    assert plan_branches([], {0: 8}, 4) == ([], {}, 0, 0)


def check_networks():
    """This replaces the GPU's driver, so it needs a process of its own."""
    from benchmarks.cases import gpu_model, networks
    from hotgrad.devices import _cuda_replay

    for name in networks.HEADLINE | networks.LARGE:
        with mock.patch.object(_cuda_replay, "plan_branches", wraps=plan_branches) as spy:
            assert gpu_model.planned_step(name).streams > 1
        tasks, sizes, streams = spy.call_args.args
        assert not races(tasks, sizes, plan_branches(tasks, sizes, streams)), name


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda-checks extra")
def test_so_are_the_stages_of_the_benchmark_s_networks():
    folder = Path(__file__).parent
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "HOTGRAD_POISON": "0"}
    script = f"import runpy; runpy.run_path({__file__!r})['check_networks']()"
    subprocess.run([sys.executable, "-c", script], cwd=folder.parents[1], env=variables, check=True)
