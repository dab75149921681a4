"""Running a problem by cuDNN's plan if there is one that can be trusted, or else by our kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

import numpy as np

from ...._public import user_frame
from ...arrays.array import Array
from ...arrays.planning import planned
from ...launchers.elementwise import copy
from ..runtime.commands import LibraryCall
from ..runtime.costs import Work
from ..runtime.gpu import Gpu
from ..runtime.stream import STREAM
from . import checking, library
from .plans import Plan, Problem, build

ALIGNMENT = 16  # of every address, which a plan assumes and does not check

# For each GPU and problem, its plan or why it has none. Queued work and graphs need plans alive.
_plans: dict[tuple[Gpu, Problem], Plan | str] = {}


def _issue(gpu: Gpu, plan: Plan, work: Work, *arrays: Array) -> None:
    handles = library.handles_of(gpu)

    def execute(stream: int, workspace: int, *addresses: int) -> None:
        pointers = dict(zip(plan.tensors, addresses, strict=True))
        plan.graph.execute(pointers, workspace, handle=handles[stream])

    given = planned((max(plan.workspace_bytes, 1),), np.uint8), *arrays
    gpu.issue(LibraryCall(execute, tuple(map(gpu.address, given))), work)


def _checked_plan(gpu: Gpu, problem: Problem, work: Work, own: checking.Reference) -> Plan | str:
    try:
        plan = build(library.frontend(), problem, handle=library.handles_of(gpu)[STREAM])
    except Exception as error:  # the frontend's errors have no other common base
        return f"it has no plan ({str(error).strip()[:300]})"
    fault = checking.fault_of(gpu, problem, functools.partial(_issue, gpu, plan, work), own)
    if not fault:
        return plan
    message = f"cuDNN's plan for {problem} is not used, because {fault}"
    warnings.warn(message, RuntimeWarning, user_frame()[1])
    return fault


def _aligned(gpu: Gpu, x: Array) -> Array:
    if not gpu.address(x) % ALIGNMENT:
        return x
    with gpu.planned():
        return copy(x, planned(x.shape, x.dtype, x.strides))


def run(
    gpu: Gpu, problem: Problem, arrays: Sequence[Array], work: Work, own: checking.Reference
) -> bool:
    """False if the caller must use our kernels. `arrays` are new results, and then the operands."""
    if (gpu, problem) not in _plans:
        _plans[gpu, problem] = _checked_plan(gpu, problem, work, own)
    if isinstance(plan := _plans[gpu, problem], str):
        library.refuse(str(problem), plan)
        return False
    _issue(gpu, plan, work, *[_aligned(gpu, x) for x in arrays])
    return True
