"""The tests of extreme values, on the GPU."""

import pytest
from gpu_arrays import SIMULATED
from test_extreme_values import *  # noqa: F403

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(params=["plain"] if SIMULATED else ["plain", "traced"])
def way(request):
    return request.param


@pytest.fixture
def device():
    return "cuda"
