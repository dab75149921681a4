"""What checking a checkpoint's checksums costs, beside the last release."""

import pytest

from .cases.checkpoints import Loading
from .harness.arena import Entry, Pace


@pytest.mark.parametrize("case", [Loading(32, 1024), Loading(500, 32)], ids=lambda x: x.name)
def test_loading(bench, case):
    entries = {"ours": Entry("hotgrad", case)}
    if bench.release:
        entries["release"] = Entry("hotgrad", case, bench.release)
    times = bench.times(entries, Pace(5, 0.1))
    bench.figure("checkpoints", case.name, 1e3 * times["ours"], "ms")
    if bench.release:
        ratio = times["ours"] / times["release"]
        bench.figure("checkpoints", f"{case.name}, over the release", ratio, "x", at_most=1.5)
