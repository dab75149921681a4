"""A model of a step on more cores than this machine has. It is not a measurement.

The step is cut into tasks as it would be for that many threads, and the tasks are timed one after
another on one core. The model then plays the pool: it deals each job's tasks into lanes, lets idle
threads take others' tasks, and ends the job with its last task. What lies outside the jobs stays
serial. It knows nothing of shared memory bandwidth or of caches that pass data between cores, which
cost time, nor of the larger sum of caches, which saves some.
"""

import heapq
from collections import deque
from typing import NamedTuple

import numpy as np

from .training import Step

# An assumed cost of handing a job out and learning that it is done, for many cores.
JOB_NS = 3000
REPEATS = 3


class Forecast(NamedTuple):
    efficiency: float  # the time on one core, over the cores times the modelled time
    serial_share: float  # of the modelled time, in which one thread works alone


def job_span(tasks, cores):
    """When a job's last task ends, given each one's duration."""
    if len(tasks) <= 1:
        return sum(tasks)
    lanes = [deque(lane.tolist()) for lane in np.array_split(tasks, min(cores, len(tasks)))]
    free = [(0, thread) for thread in range(len(lanes))]
    for _ in tasks:
        time, thread = heapq.heappop(free)
        lane = next(lane for lane in lanes[thread:] + lanes[:thread] if lane)
        heapq.heappush(free, (time + lane.popleft(), thread))
    return max(free)[0] + JOB_NS


def _timed_step(name, library, threads):
    """The nanoseconds outside all jobs, and those of each job's tasks, each the best of a few."""
    import hotgrad as hg
    from hotgrad.kernels.system.threads import time_tasks

    hg.set_num_threads(threads)
    step = Step(name).prepare(library)
    runs = [time_tasks(step) for _ in range(2 + REPEATS)][2:]
    outside = min(total - sum(map(sum, jobs)) for total, jobs in runs)
    return outside, [np.min(job, 0) for job in zip(*(jobs for _, jobs in runs), strict=True)]


def forecast(name, library, core_counts):
    """A `Forecast` for each count. It changes the thread count, so give it a process of its own."""
    outside, jobs = _timed_step(name, library, 1)
    alone, forecasts = outside + sum(map(sum, jobs)), []
    for cores in core_counts:
        outside, jobs = _timed_step(name, library, cores)
        span = outside + sum(job_span(tasks, cores) for tasks in jobs)
        serial = outside + sum(sum(tasks) for tasks in jobs if len(tasks) == 1)
        forecasts.append(Forecast(float(alone / (cores * span)), float(serial / span)))
    return forecasts
