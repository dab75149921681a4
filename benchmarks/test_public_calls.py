"""Each public function, layer and optimiser beside PyTorch's, on a small and a large input."""

import pytest

from .cases.public_calls import NAMES, cases_of
from .harness.arena import Entry, Pace

CASES = [case for name in NAMES for case in cases_of(name)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_public_call(bench, case):
    peers = [peer for peer in bench.peers if peer == "torch"]
    times = bench.times({x: Entry(x, case) for x in ("hotgrad", "traced", *peers)}, Pace(3, 0.008))
    for mode, ours in [("plain", "hotgrad"), ("traced", "traced")]:
        bench.row(f"public calls, {mode}", case.name, times[ours], {x: times[x] for x in peers})
