"""The benchmarks' model of many cores, on steps whose answers can be worked out by hand."""

import mmap
import sys

import numpy as np
import pytest

from benchmarks.cases import scaling
from benchmarks.harness.task_log import Stretch, pretend, record
from benchmarks.harness.worker import call_in_new_process

PAGES = 8  # of each task
SHARE = PAGES * mmap.PAGESIZE


def job(kernel, shares, writes):
    return [
        Stretch(
            kernel, len(shares), 9000, share * SHARE + np.arange(PAGES) * mmap.PAGESIZE + writes
        )
        for share in shares
    ]


@pytest.mark.parametrize(("shares", "crossed"), [(range(16), 0), (range(15, -1, -1), 16 * SHARE)])
def test_only_rows_that_change_threads_are_charged(shares, crossed):
    step = job("write", range(16), True) + job("read", shares, False)
    cost = scaling.play(step, step, 16, 1)["read"]
    assert cost.crossed_bytes == crossed
    moving = crossed / 16 / scaling.CROSSING_BYTES_PER_NS
    assert cost.shared == pytest.approx(9000 * 16 / 12 + moving + 2700)


def test_an_idle_thread_takes_the_tasks_of_a_busy_one():
    assert scaling.job_span(4, 2, lambda task, core: [10, 3, 1, 1][task]) == 10


def bytes_of_each_task():
    import hotgrad as hg

    x, negate = hg.ones(1 << 20), hg.function(lambda x: -x)
    negate(x), negate(x)
    pretend(4)
    tasks = [each for each in record(lambda: negate(x), 1) if each.tasks]
    return np.array([np.bincount(each.touches & 1) for each in tasks]) * mmap.PAGESIZE


def first_rows_of_each_thread():
    """As shares of the output, for a job whose blocks do not divide evenly among its tasks."""
    import hotgrad as hg

    x, negate = hg.ones(288 * 8192), hg.function(lambda x: -x)
    negate(x), negate(x)
    pretend(16)
    tasks = [each.touches for each in record(lambda: negate(x), 1) if each.tasks]
    starts = np.array([np.min(each[each & 1 == 1]) for each in tasks]).reshape(16, -1).min(1)
    return (starts - starts[0]) / (4 * x.size)


def alone(function):
    if sys.platform != "linux":
        pytest.skip("the model watches memory by Linux")
    script = f"__import__('runpy').run_path({__file__!r})[{function.__name__!r}]()"
    return call_in_new_process(eval, script, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.mark.hardware
@pytest.mark.unsanitized  # the model handles page faults itself
def test_each_thread_gets_its_own_sixteenth_of_the_rows():
    np.testing.assert_allclose(alone(first_rows_of_each_thread), np.arange(16) / 16, atol=0.005)


@pytest.mark.hardware
@pytest.mark.unsanitized  # the model handles page faults itself
def test_the_pages_that_tasks_read_and_write_are_seen():
    seen = alone(bytes_of_each_task)
    assert len(seen) >= 4
    np.testing.assert_allclose(seen, (4 << 20) / len(seen), atol=3 * mmap.PAGESIZE)
