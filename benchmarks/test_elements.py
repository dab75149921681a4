"""Each op that touches every element, beside the faster of NumPy and PyTorch."""

import pytest

from .cases.ops import OPS, Op
from .harness.arena import BRISK


@pytest.mark.parametrize("name", OPS)
def test_million(bench, name):
    case = Op(name)
    bench.race_peers("ops on a million elements", case, case.peers, BRISK._replace(seconds=0.015))
