"""Data-parallel training, on real MPI ranks."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import ranks
import small_models

import hotgrad as hg
from benchmarks.harness.local_mpi import LOCAL_MPI, launcher
from hotgrad import distributed
from hotgrad.kernels.system.linux import cgroup_cpus
from hotgrad.kernels.system.machine import usable_cpus

EXAMPLE = Path(__file__).parents[2] / "examples/data_parallel.py"
needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpiexec") and find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)


def on_two_ranks(*arguments, fails=False):
    variables = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")} | LOCAL_MPI
    command = [*launcher(2), *map(str, arguments)]
    job = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=90)
    assert bool(job.returncode) == fails, job.stdout + job.stderr
    return job.stdout + job.stderr


def test_without_a_launcher_it_is_a_world_of_one():
    assert (distributed.rank(), distributed.size()) == (0, 1)
    assert distributed.all_reduce({"x": hg.tensor([2.0])})["x"].tolist() == [2]
    distributed.broadcast([variable := hg.Variable(3.0)])
    assert variable.item() == 3
    assert "mpi4py.MPI" not in sys.modules


def test_bad_arguments():
    with pytest.raises(ValueError, match="'prod'"):
        distributed.all_reduce(1.0, "prod")
    with pytest.raises(ValueError, match="root 1 is not one of 1 ranks"):
        distributed.broadcast([], root=1)
    with pytest.raises(TypeError, match="expected Variables, not Tensor"):
        distributed.broadcast([hg.ones(1)])
    with pytest.raises(TypeError, match="expected an optimiser"):
        distributed.DistributedOptimizer([hg.Variable(1.0)])


@needs_mpi
@pytest.mark.parametrize("mode", ["plain", "traced", "sparse"])
def test_two_ranks_train_as_one_process_on_the_whole_batch(mode, tmp_path):
    ranks.train(tmp_path, mode)
    on_two_ranks(ranks.__file__, "train", tmp_path, mode)
    alone, first, second = (dict(np.load(tmp_path / f"{x}.npz")) for x in ("1-0", "2-0", "2-1"))
    small_models.assert_same(first, alone)
    np.testing.assert_equal(first, second)


@needs_mpi
def test_collectives_and_shared_cores():
    assert "Traceback" not in on_two_ranks(ranks.__file__, "collectives", usable_cpus() // 2 or 1)


@needs_mpi
@pytest.mark.parametrize(
    ("scenario", "says"),
    [
        ("rank_one_leaves error", "rank one's fault"),
        ("rank_one_leaves exit", "another rank has exited"),
        ("rank_one_fails_at_once", "rank one's fault"),
    ],
)
def test_a_rank_that_fails_ends_the_job(scenario, says):
    assert says in on_two_ranks(ranks.__file__, *scenario.split(), fails=True)


@needs_mpi
def test_an_exit_before_the_first_collective_makes_the_others_raise():
    assert "carried on" in on_two_ranks(ranks.__file__, "rank_one_exits_at_once", "started")


@needs_mpi
def test_so_does_an_exit_long_before_it():
    assert "carried on" in on_two_ranks(ranks.__file__, "rank_one_exits_long_before")


@needs_mpi
def test_a_job_ends_cleanly_if_only_one_rank_uses_the_module():
    program = """
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    from hotgrad import distributed
    print("a world of", distributed.size())
MPI.COMM_WORLD.Barrier()
"""
    assert on_two_ranks("-c", program) == "a world of 2\n"


@needs_mpi
def test_an_exit_before_joining_the_job_ends_it():
    on_two_ranks(ranks.__file__, "rank_one_exits_at_once", "unstarted", fails=True)


@needs_mpi
def test_a_job_without_collectives_ends():
    assert "a world of 2" in on_two_ranks(ranks.__file__, "no_collective")


@needs_mpi
def test_weighted_shards_give_the_whole_batch_s_gradient():
    assert "Traceback" not in on_two_ranks(ranks.__file__, "unequal_shards")


@needs_mpi
def test_the_ranks_reach_a_plateau_together():
    assert "Traceback" not in on_two_ranks(ranks.__file__, "plateau")


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function])
@pytest.mark.parametrize("kind", [float, hg.tensor])
def test_a_lone_rank_s_weight_is_checked_and_changes_nothing(kind, wrap):
    opt = distributed.DistributedOptimizer(hg.optim.SGD([w := hg.Variable(0.0)], 1.0))
    step = wrap(lambda weight: opt.step([hg.tensor(-1.0)], weight=weight))
    for weight in (8.0, 8.0, 0.5):
        step(kind(weight))
    for weight in (-1.0, 0.0, np.nan, np.inf):
        with pytest.raises(ValueError, match="weights must be"):
            step(kind(weight))
    with pytest.raises(ValueError, match="one number"):
        step(hg.ones(2))
    with pytest.raises(TypeError, match="weight"):
        step("8")
    assert w.item() == 3


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"SLURM_NTASKS": "4"}, "srun --mpi=pmix"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "ENVIRONMENT": "BATCH"}, "4 tasks"),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, "a world of 1"),
        ({"SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, "a world of 1"),
    ],
)
def test_slurm_s_tasks_are_not_silently_alone(variables, says):
    program = "import hotgrad as hg; print('a world of', hg.distributed.size())"
    job = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True
    )
    assert says in job.stdout + job.stderr


def test_the_documented_command_is_the_one_that_is_tested():
    tested = " ".join(word for word in launcher(2)[:-1] if word != "--oversubscribe")
    for page in (EXAMPLE, EXAMPLE.parents[1] / "docs/devices.md"):
        assert set(re.findall(r"(mpiexec -n .*?) python", page.read_text())) == {tested}


@needs_mpi
def test_ranks_that_are_bound_to_few_cores_warn_once():
    printed = on_two_ranks(ranks.__file__, "bound_to_few_cores")
    assert printed.count("to use them all") == (min(cgroup_cpus() or 8, 8) >= 2)


@needs_mpi
def test_a_remote_device_on_mpi4py_futures():
    printed = on_two_ranks("-m", "mpi4py.futures", ranks.__file__, "remote")
    assert "[[7.0, 10.0], [15.0, 22.0]]" in printed


@needs_mpi
def test_the_example():
    printed = on_two_ranks(EXAMPLE)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert printed.count("Ranks: 2") == 1
