"""A model of a traced step on 16 cores of a Sapphire Rapids Xeon. It is not a measurement.

The step is cut into tasks as it would be for that many threads. The tasks are run one after another
on one core, which shows how long each takes and which pages of memory it reads and writes. The
model then plays the pool: it deals each job's tasks into lanes, lets idle threads take others'
tasks, and ends the job with its last task and a barrier. What lies outside the jobs stays serial.
It follows which pages each core's cache holds, and charges a task for those that it takes from
another core.

It knows no limit to the bandwidth of L3 or of memory, beyond the machine's limit on all work. It
gives no credit for the larger sum of the caches, and it takes bfloat16's arithmetic at this
processor's rate.

`python -m benchmarks.many_cores llama` lists a model's kernels, the worst first.
"""

import functools
import heapq
import mmap
from collections import Counter, deque
from time import thread_time_ns
from typing import NamedTuple

import numpy as np

from .. import frameworks
from ..harness.task_log import pretend, record
from ..harness.worker import call_in_new_process
from .networks import NETWORKS, Gru, ResNet

CORES = 16
# Measured on that machine.
L2_BYTES = 2 << 20
BARRIER_NS = 2700  # of 16 spinning threads
THROUGHPUT = 12  # of 16 independent processes, over that of one
# Where a core does a large product at this rate, 0.2.0's steps take as long as on one core there.
CORE_FLOPS = 77e9
# The rate at which a core takes data from others. This one number is fitted, to MEASURED.
CROSSING_BYTES_PER_NS = 9
# The speed-ups of 0.2.0. Only the widths of the last two and the GRU's batch were recorded, so
# their other sizes are guesses.
MEASURED = {"resnet18": 7.8, "mobile": 7.3, "lstm_tokens": 7.7, "llama": 7.3}
MEASURED_ROUGHLY = {"resnet_narrow": 4.9, "small_gru": 1.3}

REPEATS = 3
LINE_BYTES = 64
MODELS = NETWORKS | {
    "resnet_narrow": ResNet(batch=32, side=32, classes=10, widths=(16, 32, 64), blocks_per_width=3),
    "small_gru": Gru(batch=12, length=50, tokens=100, width=100, layers=2, embeds=True),
}


class Cost(NamedTuple):
    """Of a step, or of all its calls of one kernel. Times are in nanoseconds."""

    alone: float  # on one core
    shared: float  # on all of them
    serial: float  # the part of that outside the jobs
    jobs: int
    crossed_bytes: float

    @property
    def speed_up(self):
        return self.alone / max(self.shared, 1)

    @property
    def lost(self):
        """The time beyond what the machine's limit allows."""
        return self.shared - self.alone / THROUGHPUT


class Caches:
    """Which pages each core holds: those among the last L2_BYTES that it touched."""

    def __init__(self, cores, pages):
        self._clocks = np.zeros((cores, 1))  # the bytes that each has touched
        self._stamps = np.full((cores, pages), -np.inf)

    def touch(self, core, pages, written, sizes):
        """The bytes that come from other cores, or must leave their caches to be written."""
        held = self._clocks - self._stamps[:, pages] < L2_BYTES
        elsewhere = held.sum(0) > held[core]
        self._stamps[:, pages[written]] = -np.inf
        self._stamps[core, pages] = self._clocks[core] + np.cumsum(sizes)
        self._clocks[core] += sizes.sum()
        return sizes[elsewhere & (written | ~held[core])].sum()


def footprints(job, known_pages):
    """For each task, the numbers of its pages, whether it writes each, and its bytes of each.

    Tasks that enter one page at different places are taken to divide it, as columns of a matrix do.
    """
    found = []
    for task in job:
        pages, first, which = np.unique(task.touches // mmap.PAGESIZE, True, True)
        written = np.bincount(which, task.touches & 1, len(pages)) > 0
        found.append((pages, written, task.touches[first] // LINE_BYTES))
    entries = np.unique(np.concatenate([lines for _, _, lines in found]))
    entered, parts = np.unique(entries * LINE_BYTES // mmap.PAGESIZE, return_counts=True)
    return [
        (
            known_pages.searchsorted(pages),
            written,
            mmap.PAGESIZE / parts[entered.searchsorted(pages)],
        )
        for pages, written, _ in found
    ]


def job_span(tasks, cores, duration):
    """When the last of so many tasks ends. `duration(task, core)` is called as each one starts."""
    lanes = [deque(lane.tolist()) for lane in np.array_split(range(tasks), min(cores, tasks))]
    free = [(0, core) for core in range(len(lanes))]
    for _ in range(tasks):
        time, core = heapq.heappop(free)
        lane = next(lane for lane in lanes[core:] + lanes[:core] if lane)
        heapq.heappush(free, (time + duration(lane.popleft(), core), core))
    return max(free)[0]


def _jobs(stretches):
    at = 0
    while at < len(stretches):
        yield stretches[at : (at := at + max(stretches[at].tasks, 1))]


def play(alone, stretches, cores, slowdown):
    """The `Cost` of each kernel, the worst first, from the stretches for 1 and `cores` threads."""
    known_pages = np.unique(np.concatenate([each.touches for each in stretches]) // mmap.PAGESIZE)
    caches, jobs = Caches(cores, len(known_pages)), list(_jobs(stretches))
    touched = [footprints(job, known_pages) for job in jobs]

    def duration(job, prints, task, core):
        nbytes = caches.touch(core, *prints[task])
        crossed[job[0].kernel] += nbytes
        speed = np.interp(min(len(job), cores), (1, CORES), (1, THROUGHPUT / CORES))
        return job[task].nanoseconds * slowdown / speed + nbytes / CROSSING_BYTES_PER_NS

    for _ in range(2):  # the first fills the caches
        one, shared, serial, counts, crossed = (Counter() for _ in range(5))
        for job, prints in zip(jobs, touched, strict=True):
            span = job_span(len(job), cores, functools.partial(duration, job, prints))
            kernel, is_job = job[0].kernel, len(job) > 1
            shared[kernel] += span + is_job * BARRIER_NS
            serial[kernel] += 0 if is_job else span
            counts[kernel] += is_job
    for each in alone:
        one[each.kernel] += each.nanoseconds * slowdown
    costs = {k: Cost(one[k], shared[k], serial[k], counts[k], crossed[k]) for k in shared | one}
    return dict(sorted(costs.items(), key=lambda item: -item[1].lost))


def total(costs):
    return Cost(*map(sum, zip(*costs.values(), strict=True)))


def slowdown():
    """How many times longer a core of that machine takes than one of this, going by a product."""
    import hotgrad as hg

    pretend(1)
    matrix, times = hg.ones((1024, 1024)), []
    for _ in range(REPEATS):
        start = thread_time_ns()
        matrix @ matrix
        times.append(thread_time_ns() - start)
    return 2e9 * 1024**3 / min(times) / CORE_FLOPS


def record_step(name, library, core_counts):
    pretend(1)
    step, records = frameworks.network_step(MODELS[name], library), {}
    step(), step()
    for threads in 1, *core_counts:
        pretend(threads, L2_BYTES if threads > 1 else None)
        records[threads] = record(step, REPEATS, threads > 1)
    return records


def _forecast(name, library, core_counts):
    factor, records = slowdown(), record_step(name, library, core_counts)
    return [play(records[1], records[cores], cores, factor) for cores in core_counts]


def forecast(name, library="traced", core_counts=(CORES,), variables=()):
    """What `play` gives for each count, in a process with these environment variables."""
    variables = dict(variables, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    return call_in_new_process(_forecast, name, library, core_counts, **variables)
