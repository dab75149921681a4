"""What hotgrad costs the process and the machine around it."""

import statistics
import subprocess
import sys

import pytest

from .cases.kernels import product
from .cases.process import idle_share, import_seconds
from .harness.arena import Entry, Pace
from .harness.worker import call_in_new_process

GROUP = "process"
# One long round and its mean: stalls are the point, and a best round or a median would hide them.
WITH_STALLS = Pace(rounds=1, seconds=0.8, average=statistics.fmean)
SPIN_WHILE_PARENT_LIVES = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


@pytest.fixture
def neighbour():
    with subprocess.Popen([sys.executable, "-c", SPIN_WHILE_PARENT_LIVES]) as process:
        yield
        process.kill()


@pytest.mark.parametrize("side", [128, 512, 1024])
def test_busy(bench, neighbour, side):
    case = product(side, side, side)
    entries = {
        "threaded": Entry("hotgrad", case),
        "single": Entry("hotgrad", case, (("HOTGRAD_NUM_THREADS", "1"),)),
    }
    times = bench.times(entries, WITH_STALLS)
    name = f"{side}x{side} product beside a busy process, over its time on one thread"
    bench.figure(GROUP, name, times["threaded"] / times["single"], "x", at_most=1.3)


def test_idle(bench):
    name = "CPU used in the 100 ms after a product"
    bench.figure(GROUP, name, 100 * call_in_new_process(idle_share), "%", at_most=1)


def test_import(bench):
    name, builds = "import hotgrad, after NumPy", [(), bench.release] if bench.release else [()]
    rounds = [list(map(import_seconds, builds)) for _ in range(7)]
    ours, *released = map(min, zip(*rounds, strict=True))
    bench.figure(GROUP, name, 1e3 * ours, "ms", at_most=50)
    if released:
        bench.row("import", name, ours, {"release": released[0]})
