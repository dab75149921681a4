"""What runs inside a worker: preparing a case, sampling its result and timing it."""

import functools
import statistics
from time import perf_counter

import numpy as np

SAMPLE_SIZE = 4096
BATCHES_PER_TURN = 8
WARM_UP_SHARE = 0.25


class Case:
    """One piece of work that several libraries can do. Subclasses are frozen dataclasses."""

    tolerance = 1e-4  # between libraries, relative to the largest value of a result
    flops = 0  # in float32 terms: a float64 operation counts twice
    bytes_moved = 0
    units = 1  # times are reported per unit

    def prepare(self, library):
        """Returns a function without arguments that does the work in `library`."""
        raise NotImplementedError

    def evidence(self, work):
        """Arrays that must agree between libraries."""
        result = work()
        return result if isinstance(result, tuple | list) else [result]


def _sample(array):
    """The shape and dtype, and values from all over, so that large results need not travel."""
    array = np.asarray(array)
    places = np.random.default_rng(0).integers(array.size, size=SAMPLE_SIZE)
    places[:2] = 0, array.size - 1
    return (array.shape, str(array.dtype)), array.flat[places].astype(np.float64)


@functools.lru_cache(maxsize=3)
def _prepared(case, library):
    work = case.prepare(library)
    return work, [_sample(array) for array in case.evidence(work)]


def sampled_results(case, library):
    return _prepared(case, library)[1]


def time_calls(work, count=1, clock=perf_counter):
    """The mean time of `count` calls, with no warm-up."""
    start = clock()
    for _ in range(count):
        work()
    return (clock() - start) / count


def time_per_call(work, seconds, average=statistics.median, clock=perf_counter):
    """Warms up, then averages the time per call over batches that last about `seconds` in all."""
    start, calls = clock(), 0
    while (spent := clock() - start) < seconds * WARM_UP_SHARE or not calls:
        work()
        calls += 1
    estimate = spent / calls
    if estimate > max(seconds, 0.1):
        return estimate  # so long a call warms itself up
    count = max(1, round(seconds / BATCHES_PER_TURN / estimate))
    times = [time_calls(work, count, clock)]
    while clock() - start < seconds:
        times.append(time_calls(work, count, clock))
    return average(times)


def fastest(spellings):
    """The quickest of several functions that do the same work."""
    if len(spellings) == 1:
        return spellings[0]
    for work in spellings:
        work()  # may compile
    return min(spellings, key=lambda work: time_per_call(work, 0.01))


def take_turn(case, library, seconds, average, clock=perf_counter):
    return time_per_call(_prepared(case, library)[0], seconds, average, clock) / case.units
