"""What a step's tasks foretell for 16 cores. See `cases/scaling.py`."""

import sys
from itertools import islice

import pytest

from .cases.networks import HEADLINE, RESIZED
from .cases.scaling import CORES, MEASURED, MEASURED_ROUGHLY, forecast, total

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the model watches memory by Linux")

GROUP = f"traced steps on {CORES} cores: modelled, not measured"
TARGETS = dict.fromkeys(HEADLINE | RESIZED, 10) | {"resnet_narrow": 8}
WORST_KERNELS = 4


@pytest.mark.parametrize("name", TARGETS)
def test_many_cores(bench, name):
    (costs,) = forecast(name)
    step = total(costs)
    bench.figure(GROUP, f"{name}, over one core", step.speed_up, "x", at_least=TARGETS[name])
    for kernel, cost in islice(costs.items(), WORST_KERNELS):
        case = f"{name}, {kernel}, which loses {cost.lost / step.shared:.0%} of the step"
        bench.figure(f"the worst kernels on {CORES} cores: modelled", case, cost.speed_up, "x")


def test_a_small_recurrence(bench):
    few, many = (total(costs).shared for costs in forecast("small_gru", "traced", (2, CORES)))
    bench.figure(GROUP, "small_gru, time over that on 2 threads", many / few, "x", at_most=1)


@pytest.mark.parametrize(("name", "measured"), (MEASURED | MEASURED_ROUGHLY).items())
def test_the_model_gives_what_the_release_measured(bench, name, measured):
    if not bench.release:
        pytest.skip("needs --release")
    (costs,) = forecast(name, variables=bench.release)
    speed_up = total(costs).speed_up
    case = f"{name}, modelled {speed_up:.1f}x, measured {measured}x"
    error, most = 100 * abs(speed_up / measured - 1), 20 if name in MEASURED else None
    bench.figure(
        "the model's error on 0.2.0, to which it is fitted", case, error, "%", at_most=most
    )
