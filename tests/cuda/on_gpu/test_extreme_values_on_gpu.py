"""The tests of extreme values, on the GPU."""

import pytest
from gpu_arrays import SIMULATED
from test_extreme_results import *  # noqa: F403
from test_extreme_values import *  # noqa: F403
from test_extreme_values import SCALES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(params=["plain"] if SIMULATED else ["plain", "traced"])
def way(request):
    return request.param


@pytest.fixture(params=SCALES[1:3] if SIMULATED else SCALES, ids=str)
def extreme(request):
    return request.param


@pytest.fixture
def device():
    return "cuda"
