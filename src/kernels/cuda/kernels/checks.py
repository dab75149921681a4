"""Checks of values. A bad one is noted in the status, and raised at the next read."""

from __future__ import annotations

from ...arrays.launch import Launch
from ..common.aliases import Pointer
from ..language import Program, atomic_add, grid_thread, grid_threads, specialised
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, variant


@specialised
def within() -> Program:
    """`bits` is the values' own memory."""

    def kernel(
        values: Pointer,
        bits: Pointer,
        status: Pointer,
        low: float,
        high: float,
        count: int,
        code: int,
    ) -> None:
        for at in range(grid_thread(), count, grid_threads()):
            if not low <= values[at] <= high and atomic_add(status, FAULTS, 1) == 0:
                status[CODE], status[DETAILS] = code, bits[at]

    return Program(kernel, "*float64 *int64 *int64 float64 float64 int64 int64")


@variant("any_dtype_checks", "within")
def _within(gpu: Gpu, launch: Launch) -> None:
    (values,), low, high = launch.operands, launch.settings.low, launch.settings.high
    fault = gpu.fault_code(launch.kernel.explain, launch.op_name)
    arguments = values, values, gpu.status, low, high, values.size, fault
    gpu.launch_over(within(), values.size, *arguments)
