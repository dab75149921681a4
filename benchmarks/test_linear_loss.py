"""`linear_cross_entropy` beside the two ops that it stands for, and its memory."""

import dataclasses

import pytest

from .cases.linear_loss import LinearLoss, extra_megabytes
from .harness.arena import Entry, Pace
from .harness.plugin import needs_proc
from .harness.worker import call_in_new_process

GROUP = "linear_cross_entropy beside the unfused ops"
LARGE = LinearLoss(4096, 576, 49152)


@pytest.mark.parametrize("case", [LARGE, LinearLoss(1024, 256, 8192)], ids=lambda case: case.name)
def test_linear_loss(bench, case):
    entries = {
        "hotgrad": Entry("hotgrad", case),
        "Unfused": Entry("hotgrad", dataclasses.replace(case, fused=False)),
    }
    bench.race(GROUP, entries, Pace(3, 0.2))


@needs_proc
def test_linear_loss_memory(bench):
    group = "linear_cross_entropy's memory beyond its operands and gradients"
    bench.figure(group, LARGE.name, call_in_new_process(extra_megabytes, LARGE), "MB", at_most=100)
