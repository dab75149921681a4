"""What the times of a step's tasks foretell for many cores. See `cases/scaling.py`."""

import pytest

from .cases.networks import HEADLINE
from .cases.scaling import forecast
from .harness.worker import call_in_new_process

CORES = 16, 64
GROUP = "traced steps on many cores: a model from the critical path, not a measurement"


@pytest.mark.parametrize("name", HEADLINE)
def test_many_cores(bench, name):
    forecasts = call_in_new_process(forecast, name, "traced", CORES)
    for cores, (efficiency, serial_share) in zip(CORES, forecasts, strict=True):
        bench.figure(GROUP, f"{name}, {cores} cores, efficiency", 100 * efficiency, "%")
        bench.figure(GROUP, f"{name}, {cores} cores, time on one thread", 100 * serial_share, "%")
