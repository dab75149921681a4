"""One rank of a data-parallel run, which prints the seconds that a step takes."""

import os
import subprocess
import sys

from ..harness.local_mpi import LOCAL_MPI, launcher
from ..harness.timing import time_calls
from ..harness.worker import ROOT, environment
from .models import MODELS

ROUNDS, STEPS = 15, 2


def step_seconds(name, ranks):
    """Each rank has one thread, and the model's usual batch."""
    variables = environment(HOTGRAD_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", **LOCAL_MPI)
    command = [*launcher(ranks), "-m", __name__, name]
    return float(subprocess.check_output(command, cwd=ROOT, env=variables, timeout=300))


if __name__ == "__main__":
    from hotgrad import distributed

    from ..frameworks.hotgrad_side import training_step

    step = training_step(MODELS[sys.argv[1]], traced=True, wrap=distributed.DistributedOptimizer)
    seconds = min(time_calls(step, STEPS) for _ in range(ROUNDS))
    if distributed.rank() == 0:
        os.write(1, b"%g" % seconds)
