"""Calls that fall off a library's fast paths, beside the faster of NumPy and PyTorch."""

import pytest

from .cases.cliffs import CLIFFS, Cliff, FrozenConvolution
from .cases.training import Step
from .harness.arena import BRISK, STEADY


@pytest.mark.parametrize("case", [*map(Cliff, CLIFFS), FrozenConvolution()], ids=lambda x: x.name)
def test_cliffs(bench, case):
    bench.race_peers("cliffs", case, case.peers, BRISK._replace(seconds=0.02))


def test_cliffs_lstm_batch1(bench):
    bench.race_peers("cliffs", Step("lstm_batch1"), ["torch"], STEADY)
