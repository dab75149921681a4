"""The cost of recording, differentiating and planning, and how it grows."""

import pytest

from .cases import tape
from .harness.arena import STEADY, Pace
from .harness.plugin import needs_proc
from .harness.worker import call_in_new_process

GROUP = "scaling"
FLAT = 1.5  # a cost per item counts as flat if it grows no more than this


def file_growth(bench, what, seconds_by_count):
    for count, seconds in seconds_by_count.items():
        bench.figure(GROUP, f"{what}, of {count:,}", 1e6 * seconds, "µs")
    (few, first), *_, (many, last) = seconds_by_count.items()
    bench.figure(GROUP, f"{what}, {many:,} over {few:,}", last / first, "x", at_most=FLAT)


@pytest.mark.parametrize("operand", ["tensor", "differentiated", "float"])
def test_overhead(bench, operand):
    bench.race_peers("overhead per op", tape.Chain(operand), ["torch"], STEADY)


def test_scaling_ops(bench):
    counts = 10_000, 100_000, 1_000_000
    seconds = bench.own_times("hotgrad", [tape.Chain(units=n) for n in counts], Pace(2, 0.1))
    file_growth(bench, "per recorded op", dict(zip(counts, seconds, strict=True)))


def test_scaling_slices(bench):
    worker = bench.arena.worker("hotgrad")
    seconds = {n: worker.call(tape.backward_seconds_per_slice, n) for n in (1000, 10_000)}
    file_growth(bench, "backward per slice", seconds)


@needs_proc
def test_scaling_aggregation(bench):
    megabytes = call_in_new_process(tape.aggregation_megabytes, 1000, 10)
    bench.figure(GROUP, "1,000 gradients of 10 MB reach one tensor", megabytes, "MB", at_most=50)


def test_planning(bench):
    worker = bench.arena.worker("traced")
    seconds = {n: worker.call(tape.first_call_seconds_per_op, n) for n in (1000, 10_000, 100_000)}
    file_growth(bench, "first traced call per op", seconds)
