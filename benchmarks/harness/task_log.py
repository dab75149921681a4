"""What a traced step's tasks take and touch, when they are run one after another on one core.

It needs Linux and a C compiler, and nothing from hotgrad that 0.2.0 lacks. Watching memory takes
over the handling of faults, so give it a process of its own, with one thread.
"""

import ctypes
import functools
from pathlib import Path
from time import thread_time_ns
from typing import NamedTuple

import numpy as np

from .machine import load_c

OUTSIDE = "outside the plan"


class Stretch(NamedTuple):
    """A task, or the calling thread's work between two jobs."""

    kernel: str
    tasks: int  # in its job, or 0 for the calling thread's work
    nanoseconds: float
    touches: np.ndarray  # the address of its first access to each page, plus 1 for a write


@functools.cache
def _library():
    # Binding a function at its first call would touch watched memory.
    library = load_c(Path(__file__).with_suffix(".c"), "-Wl,-z,now")
    library.start_log.restype = library.logged_touches.restype = ctypes.POINTER(ctypes.c_int64)
    return library


def _machine():
    """The address of the struct through which kernels reach the thread pool."""
    from hotgrad.kernels.system import threads

    capsule, api = ctypes.py_object(threads.__pyx_capi__["this_machine"]), ctypes.pythonapi
    api.PyCapsule_GetName.restype = ctypes.c_char_p
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    function = api.PyCapsule_GetPointer(capsule, api.PyCapsule_GetName(capsule))
    return ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p)(function)())


def pretend(threads, l2_bytes=None):
    """Have kernels cut their work as they would on a machine with these threads and caches."""
    import hotgrad as hg

    hg.set_num_threads(threads)
    if l2_bytes:
        _library().set_l2_bytes(_machine(), ctypes.c_int64(l2_bytes))


def _logged(step, watches_memory=False):
    """For each stretch of one call: its job's tasks, its start, its nanoseconds and its touches."""
    library = _library()
    log = library.start_log(_machine(), watches_memory)
    try:
        step()
    finally:
        library.stop_log()
    rows = np.ctypeslib.as_array(log, (2 + 4 * log[0],))[2:].reshape(-1, 4)
    tasks, starts, lengths, ends = rows.T.copy()
    touches = np.ctypeslib.as_array(library.logged_touches(), (log[1] + 1,)).copy()
    return tasks, starts, lengths, np.split(touches, ends)[:-1]


def _profiled(step, watches_memory=False):
    """The kernel, the job's tasks, the nanoseconds and the touches of each stretch of one call."""
    from hotgrad.core.context import changed
    from hotgrad.tracing.profiling import Profile, Profiler

    library, profiler, launches, clock = _library(), Profiler(Profile()), [], thread_time_ns()

    def report(name, start, end):
        launches.append((name, start, end, library.end_stretch(0), thread_time_ns()))

    profiler.report = report
    with changed(runner=profiler):
        tasks, starts, lengths, touches = _logged(step, watches_memory)
    kernels, times, first = [OUTSIDE], [launches[0][1] - starts[0]], 0
    for name, start, end, last, later_clock in launches:
        own = slice(first, last)
        spans = np.minimum(starts[own] + lengths[own], end) - np.maximum(starts[own], start)
        # No stretch can have taken longer than the thread's own clock allows.
        times += np.minimum(spans, later_clock - clock).tolist()
        kernels += [name] * (last - first)
        first, clock = last, later_clock
    return [*kernels, OUTSIDE], np.r_[0, tasks], [*times, lengths[-1]], [touches[0][:0], *touches]


def record(step, repeats, watches_memory=True):
    """The stretches of a traced step, each with its least time in a few calls."""
    runs = [(_profiled(step), _logged(step)) for _ in range(repeats)]
    # Watching memory breaks up its huge pages, so that comes last.
    kernels, tasks, _, touches = _profiled(step, True) if watches_memory else runs[-1][0]
    # Values can change the tasks, since products skip zeros.
    runs = [(named, plain) for named, plain in runs if np.array_equal(named[1], tasks)]
    times = np.min([named[2] for named, _ in runs], 0).astype(float)
    # Profiling slows the calling thread. A plain call has one stretch from each job to the next.
    joined = np.cumsum(np.r_[0, (tasks[1:] > 0) | (tasks[:-1] > 0)])
    slowed = np.bincount(joined, times)
    least = np.min([slowed, *(plain[2] for _, plain in runs if len(plain[2]) == len(slowed))], 0)
    times *= (least / np.maximum(slowed, 1))[joined]
    rows = zip(kernels, tasks.tolist(), times.tolist(), touches, strict=True)
    return [Stretch(*row) for row in rows]
