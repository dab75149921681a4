"""The negative log-likelihood. A bad label is noted in the status, and never followed."""

from __future__ import annotations

from ...arrays.launch import Launch
from ..common.aliases import Pointer, Sizes, Strides
from ..language import Program, atomic_add, divide, grid_thread, grid_threads, specialised
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, variant


@specialised
def pick_labels(dtype: str) -> Program:
    """A thread takes a row."""

    def kernel(
        losses: Pointer,
        kept: Pointer,
        log_probs: Pointer,
        places: Pointer,
        labels: Pointer,
        ignored: Pointer,
        status: Pointer,
        sizes: Sizes,
        steps: Strides,
    ) -> None:
        rows, inner, classes, ignores, code = sizes
        for row in range(grid_thread(), rows, grid_threads()):
            label = labels[row]
            counts = not ignores or label != ignored[0]
            if counts and 0 <= label < classes:
                outer, at = divide(row, inner)
                losses[row] = 0 - log_probs[outer * steps[0] + at * steps[1] + label * steps[2]]
                places[row], kept[row] = label, 1
                continue
            losses[row], places[row], kept[row] = 0, -1, 0
            if counts and atomic_add(status, FAULTS, 1) == 0:
                status[CODE], status[DETAILS], status[DETAILS + 1] = code, label, classes

    return Program(kernel, f"*{dtype} " * 3, "*int64 " * 4, "int64[5] int64[3]")


@variant("nll", "pick_labels")
def _pick(gpu: Gpu, launch: Launch) -> None:
    losses, places, kept, log_probs, labels, ignored = launch.operands
    log_probs, code = gpu.resident(log_probs), gpu.fault_code(launch.kernel.explain, launch.op_name)
    sizes = labels.size, *log_probs.shape[1:], ignored is not None, code
    arrays = losses, kept, log_probs, places, labels, labels if ignored is None else ignored
    program = pick_labels(losses.dtype.name)
    gpu.launch_over(program, labels.size, *arrays, gpu.status, sizes, log_probs.strides)
