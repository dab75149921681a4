"""Run under `mpiexec` with a model's name: prints the seconds per sample, over all the ranks."""

import sys

import hotgrad as hg

from ..frameworks.hotgrad_side import training_step
from ..harness.timing import time_calls
from .models import MODELS

if __name__ == "__main__":
    model = MODELS[sys.argv[1]]
    step = training_step(model, distributed=True)
    # Counted, not timed: every rank must take the same number of steps.
    seconds = min(time_calls(step, 4) for _ in range(8))
    if hg.distributed.rank() == 0:
        print(seconds / (model.batch * hg.distributed.size()))
