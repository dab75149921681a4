"""Data-parallel training on MPI. Without a launcher such as `mpiexec`, this is a world of one."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ._public import publish
from .autodiff import Tensor, Variable, ops
from .autodiff._coerce import as_tensor, convert
from .autodiff._context import changed
from .autodiff._dispatch import VARIADIC, Op, apply
from .autodiff._structure import flatten, unflatten
from .autodiff.ops._common import integer
from .kernels._array import Array, empty, scalar
from .kernels._elementwise import Formula, copy
from .kernels._machine import MAX_THREADS, cgroup_cpus, usable_cpus
from .kernels._threads import get_num_threads, set_num_threads
from .kernels._views import narrow, reshape
from .nn._module import Module, variables_of

__all__ = ["DistributedOptimizer", "all_reduce", "broadcast", "rank", "size"]

_LAUNCHER_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "MV2_COMM_WORLD_SIZE"
_BUFFER_BYTES = 1 << 25
_MESSAGE_ELEMENTS = 1 << 28  # MPI counts in an int
_REDUCTIONS = {"mean": "SUM", "sum": "SUM", "max": "MAX", "min": "MIN"}
_DIVIDE = Formula("all_reduce", 2, "divide")


@functools.cache
def _mpi() -> Any:
    """mpi4py's MPI module, or None in a world of one."""
    if "mpi4py.MPI" not in sys.modules and not any(x in os.environ for x in _LAUNCHER_VARIABLES):
        return None
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "hotgrad.distributed: an MPI launcher started this process, but mpi4py cannot be "
            "imported. Install it with: pip install 'hotgrad[mpi]'"
        ) from error
    launched = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
    if MPI.COMM_WORLD.size == 1 and launched > 1:
        raise RuntimeError(
            f"hotgrad.distributed: the launcher started {launched} ranks, but MPI sees one. "
            "Use the mpiexec of the MPI library that mpi4py loads"
        )
    if MPI.COMM_WORLD.size == 1:
        return None
    _end_the_job_on_errors(MPI)
    return MPI


def _end_the_job_on_errors(mpi: Any) -> None:
    """Or a rank that raised would wait to finalise MPI, while the others waited for it."""
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        try:
            report(*exception)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort


@functools.cache
def _world() -> Any:
    """A communicator of our own. Every rank must come here, so only collectives do."""
    mpi = _mpi()
    world = mpi.COMM_WORLD.Dup()
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    neighbours = world.Split_type(mpi.COMM_TYPE_SHARED).allgather(mine)
    rivals = sum(not mine.isdisjoint(theirs) for theirs in neighbours)
    share = min(usable_cpus() // rivals, int(cgroup_cpus() or MAX_THREADS) // len(neighbours))
    asked = any(os.environ.get(x, "").strip() for x in ("HOTGRAD_NUM_THREADS", "OMP_NUM_THREADS"))
    if not asked and get_num_threads() == usable_cpus():
        set_num_threads(max(share, 1))
    atexit.register(_leave, world)
    return world


def rank() -> int:
    """This process's number, from 0."""
    return 0 if _mpi() is None else int(_mpi().COMM_WORLD.rank)


def size() -> int:
    """How many processes there are."""
    return 1 if _mpi() is None else int(_mpi().COMM_WORLD.size)


def _agree(world: Any, description: object) -> int:
    """The largest less the smallest of the ranks' checksums of what each is about to do."""
    checksum = zlib.crc32(repr(description).encode()) + 1 if description else 0
    extremes = np.array([checksum, -checksum], np.int64)
    world.Allreduce(_mpi().IN_PLACE, extremes, _mpi().MAX)
    return -1 if extremes[1] == 0 and checksum else int(extremes.sum())


def _leave(world: Any) -> None:
    """A last check, so that a rank that still waits for this one raises instead."""
    if not _mpi().Is_finalized():
        _agree(world, None)


def _batches(arrays: Sequence[Array]) -> Iterator[list[int]]:
    """The places of arrays that share a buffer: of one dtype, and of a bounded size together."""
    for dtype in dict.fromkeys(array.dtype for array in arrays):
        batch, nbytes = list[int](), 0
        for place, array in enumerate(arrays):
            if array.dtype == dtype:
                if batch and nbytes + array.size * dtype.itemsize > _BUFFER_BYTES:
                    yield batch
                    batch, nbytes = [], 0
                batch.append(place)
                nbytes += array.size * dtype.itemsize
        yield batch


def _exchange(*arguments: Any) -> tuple[Array, ...]:
    """Arrays, then "broadcast" or a reduction, the root, and which of the caller's were None."""
    (*arrays, how, root, absent), mpi, world = arguments, _mpi(), _world()
    name = "broadcast" if how == "broadcast" else "all_reduce"
    if spread := _agree(world, (how, root, absent, [(x.shape, x.dtype) for x in arrays])):
        raise RuntimeError(
            f"{name}: another rank has exited. Every rank must take the same number of steps"
            if spread < 0
            else f"{name}: the ranks disagree on the call, or on its tensors' shapes, dtypes or "
            "which of them are None"
        )
    results = list(arrays)
    for batch in _batches(arrays):
        buffer, start = empty((sum(arrays[at].size for at in batch),), arrays[batch[0]].dtype), 0
        ranks = scalar(world.size, buffer.dtype) if how == "mean" else None
        for at in batch:
            part = narrow(buffer, 0, start, start := start + arrays[at].size)
            results[at] = part = reshape(part, arrays[at].shape)
            if ranks is not None:  # on the way in, which saves a pass
                _DIVIDE(arrays[at], ranks, out=part)
            else:
                copy(arrays[at], part)
        values = buffer.numpy(writable=True)
        for start in range(0, values.size, _MESSAGE_ELEMENTS):
            message = values[start : start + _MESSAGE_ELEMENTS]
            message = message.view(np.uint8) if message.dtype == bool else message
            if how == "broadcast":
                world.Bcast(message, root)
            else:
                world.Allreduce(mpi.IN_PLACE, message, getattr(mpi, _REDUCTIONS[how]))
    return tuple(results)


def _exchange_back(needs: Any, g: Any, _out: Any, _inputs: Any, how: str, *_: Any) -> Any:
    if how not in ("sum", "mean"):
        raise TypeError(f"all_reduce: {how!r} has no gradient; use hotgrad.stop_gradient")
    return all_reduce(
        [ops.zeros_like(y) if x is None else x for x, y in zip(g, _out, strict=True)], how
    )


_EXCHANGE = Op(
    "all_reduce",
    _exchange,
    VARIADIC,
    attributes=3,
    backward=_exchange_back,
    on_host=True,
    keeps_inputs=False,
    can_fail=True,
)


def _exchanged(tensors: Sequence[Tensor | None], how: str, root: int = 0) -> list[Tensor | None]:
    """Tensors on other devices travel through the host."""
    present = [x for x in tensors if x is not None]
    if size() > 1:
        absent = tuple(x is None for x in tensors)
        made = apply(_EXCHANGE, tuple(x.to("cpu") for x in present), (how, root, absent))
    else:
        made = present
    results = iter(made)
    return [x if x is None else next(results).to(x.device) for x in tensors]


def all_reduce(tensors: Any, op: str = "mean") -> Any:
    """The "mean", "sum", "max" or "min" over the ranks, of a tensor or a nested structure of them.

    Every rank must make the call, with the same shapes and with None in the same places.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"all_reduce: op must be one of {list(_REDUCTIONS)}, not {op!r}")
    leaves, structure = flatten("all_reduce", tensors)
    with changed(device=None):
        given = [x if x is None else as_tensor("all_reduce", x) for x in leaves]
        for place, x in enumerate(given):
            if x is not None and x.dtype.kind != "f" and op in ("mean", "sum"):
                given[place] = convert("all_reduce", x, np.float32 if op == "mean" else np.int64)
        return unflatten(structure, _exchanged(given, op))


def broadcast(variables: Any, root: int = 0) -> None:
    """Give Variables the values that they have on rank `root`.

    It takes a nested structure of Variables, or a module, whose buffers are sent too.
    """
    if not 0 <= (root := integer("broadcast: root", root)) < size():
        raise ValueError(f"broadcast: root {root} is not one of {size()} ranks")
    held = variables_of(variables) if isinstance(variables, Module) else variables
    leaves = list({id(each): each for each in flatten("broadcast", held)[0]}.values())
    for leaf in leaves:
        if not isinstance(leaf, Variable):
            raise TypeError(f"broadcast: expected Variables, not {type(leaf).__name__}")
    with changed(recorders=(), device=None):
        values = _exchanged(leaves, "broadcast", root)
    for variable, value in zip(leaves, values, strict=True):
        variable.assign(value)


class DistributedOptimizer:
    """An optimiser whose `step` first averages the gradients over the ranks.

    Making it gives every rank the first one's parameters. All else is the wrapped optimiser's.
    """

    def __init__(self, optimizer: Any) -> None:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "params")):
            raise TypeError(f"DistributedOptimizer: expected an optimiser, not {optimizer!r}")
        vars(self)["optimizer"] = optimizer
        broadcast(optimizer.params)

    def step(self, grads: Sequence[Any]) -> None:
        """Update the parameters from the mean of each gradient. A sparse one becomes dense."""
        if size() > 1 and isinstance(grads, list | tuple):
            grads = all_reduce([x if x is None else as_tensor("step", x) for x in grads])
        self.optimizer.step(grads)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)


publish(globals())
