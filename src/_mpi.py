"""Joining an MPI job, sharing its hosts' cores, and leaving it without stranding the others."""

from __future__ import annotations

import array
import atexit
import functools
import os
import sys
import time
import warnings
import zlib
from types import ModuleType
from typing import Any, TypeAlias

from ._imports import import_late
from .kernels.system.linux import cgroup_cpus
from .kernels.system.machine import MAX_THREADS, usable_cpus
from .kernels.system.threads import get_num_threads, set_num_threads

# mpi4py is optional, so its types cannot be named.
Communicator: TypeAlias = Any

_LAUNCHER_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "MV2_COMM_WORLD_SIZE"
_HOW_TO_LAUNCH = (
    "Start them with the mpiexec of the MPI library that mpi4py loads, or under SLURM with "
    "'srun --mpi=pmix'"
)
_PATIENCE_SECONDS = 1  # of a rank that exits, for others that may not use this module at all
_another_rank_left = False
_world: Communicator = None  # one of our own, once the ranks have met


def _ranks_launched() -> int:
    """How many processes the launcher says that it started."""
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"]
    if os.environ.get("ENVIRONMENT") != "BATCH":  # an sbatch script itself runs only once
        names.append("SLURM_NTASKS")
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), 1)


@functools.cache
def library() -> Any:
    """mpi4py's MPI module, or None in a world of one."""
    launched = _ranks_launched()
    if "mpi4py.MPI" not in sys.modules and not any(x in os.environ for x in _LAUNCHER_VARIABLES):
        if launched > 1:
            raise RuntimeError(
                f"hotgrad.distributed: SLURM has {launched} tasks, but did not connect them by "
                f"MPI. {_HOW_TO_LAUNCH}. To run alone, ask SLURM for one task"
            )
        return None
    try:
        mpi = import_late("mpi4py.MPI")
    except ImportError as error:
        raise ImportError(
            "hotgrad.distributed: an MPI launcher started this process, but mpi4py cannot be "
            "imported. Install it with: pip install 'hotgrad[mpi]'"
        ) from error
    if mpi.COMM_WORLD.size == 1 and launched > 1:
        raise RuntimeError(
            f"hotgrad.distributed: the launcher started {launched} ranks, but MPI sees one. "
            f"{_HOW_TO_LAUNCH}"
        )
    if mpi.COMM_WORLD.size == 1:
        return None
    _end_the_job_on_errors(mpi)
    return mpi


def _end_the_job_on_errors(mpi: ModuleType) -> None:
    """Otherwise a rank that raised would deadlock: it waits to finalise, and the others for it."""
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        try:
            report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort


def agreed_world(name: str, description: object) -> Communicator:
    """The communicator, once every rank has given the same description of what it will do."""
    global _another_rank_left, _world
    if not _another_rank_left:
        extremes, request = _compare(library(), zlib.crc32(repr(description).encode()) + 1)
        if request is not None:
            request.Wait()
        least, most = -extremes[0], extremes[1]
        _another_rank_left = least == 0
    if _another_rank_left:
        raise RuntimeError(
            f"{name}: another rank has exited. Every rank must take the same number of steps"
        )
    if _world is None:
        _world = library().COMM_WORLD.Dup()
    if least != most:
        raise RuntimeError(
            f"{name}: the ranks disagree on the call, or on its tensors' shapes, dtypes or "
            "which of them are None"
        )
    _share_the_cores()
    return _world


def _compare(mpi: ModuleType, checksum: int) -> tuple[memoryview, Any]:
    """`[-min, max]` of the ranks' checksums, and a request that must finish first, or None.

    A rank that is exiting sends 0. Before the first exchange, other ranks may never get here. So
    that call does not block, and uses memory from MPI, which outlives Python's.
    """
    if _world is not None:
        extremes = memoryview(array.array("q", [-checksum, checksum]))
        _world.Allreduce(mpi.IN_PLACE, extremes, mpi.MAX)
        return extremes, None
    extremes = memoryview(mpi.Alloc_mem(16)).cast("q")
    extremes[0], extremes[1] = -checksum, checksum
    return extremes, mpi.COMM_WORLD.Iallreduce(mpi.IN_PLACE, extremes, mpi.MAX)


def _cores_of(process: int) -> set[int]:
    return os.sched_getaffinity(process) if hasattr(os, "sched_getaffinity") else {0}


@functools.cache
def _share_the_cores() -> None:
    """Divide a host's cores among its ranks, unless the user has chosen a thread count."""
    host, mine = _world.Split_type(library().COMM_TYPE_SHARED), _cores_of(0)
    neighbours = host.allgather(mine)
    asked = any(os.environ.get(x, "").strip() for x in ("HOTGRAD_NUM_THREADS", "OMP_NUM_THREADS"))
    if asked or get_num_threads() != usable_cpus():
        return
    rivals, quota = sum(not mine.isdisjoint(x) for x in neighbours), cgroup_cpus() or MAX_THREADS
    set_num_threads(max(min(usable_cpus() // rivals, int(quota) // len(neighbours)), 1))
    used, offered = len(set().union(*neighbours)), int(min(len(_cores_of(os.getppid())), quota))
    if "OMPI_COMM_WORLD_SIZE" in os.environ and host.rank == 0 and 2 * used <= offered:
        warnings.warn(
            f"hotgrad.distributed: mpiexec bound the ranks to {used} of {offered} cores. Pass it "
            "'--bind-to none' to use them all, or set HOTGRAD_NUM_THREADS if this is meant",
            stacklevel=1,
        )


def _leave(process: int) -> None:
    """Tell the other ranks that this one is exiting, so that they raise instead of waiting."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or _another_rank_left or os.getpid() != process:
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        (_, request), end = _compare(mpi, 0), time.monotonic() + _PATIENCE_SECONDS
        # After that, MPI carries the request on while it waits to finalise.
        while request is not None and not request.Test() and time.monotonic() < end:
            time.sleep(0.001)


atexit.register(_leave, os.getpid())
