"""The bytes that a step writes under autocast with AMX, over those that it writes in float32."""

import pytest

from .cases.traffic import UPDATES, written_bytes, written_with_amx
from .cases.training import Step
from .harness.worker import call_in_new_process

GROUP = "bytes written under autocast, over those in float32"


@pytest.mark.parametrize("name", ["resnet18", "lstm", "llama"])
def test_autocast_writes_fewer_bytes(bench, name):
    """Over the float32 step of the last release with `--release`, and else over today's."""
    narrow = call_in_new_process(written_with_amx, Step(name))
    wide = call_in_new_process(written_bytes, Step(name), "traced", **dict(bench.release))
    bench.figure(GROUP, name, narrow.total() / wide.total(), "x", at_most=0.6)
    del narrow[UPDATES], wide[UPDATES]
    bench.figure(GROUP, f"{name}, without the optimiser's", narrow.total() / wide.total(), "x")
