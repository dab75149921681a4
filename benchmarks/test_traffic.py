"""The bytes that a step writes under autocast with AMX, over those that it writes in float32."""

import pytest

from .cases.traffic import share_written
from .cases.training import Step
from .harness.worker import call_in_new_process


@pytest.mark.parametrize("name", ["resnet18", "lstm", "llama"])
def test_autocast_writes_fewer_bytes(bench, name):
    share = call_in_new_process(share_written, Step(name))
    bench.figure("bytes written under autocast, over those in float32", name, share, "x", 0.6)
