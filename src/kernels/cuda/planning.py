"""Making a template of an op's commands, for the layouts of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..arrays.array import Array, is_bfloat16
from ..arrays.planning import Planning, planned_like
from ..launchers.elementwise import copy
from .fusion import run_fused
from .kernels import variants  # noqa: F401 (importing registers them)
from .runtime.commands import slot_address
from .runtime.gpu import Gpu, can_run
from .runtime.memory import SlotPool
from .runtime.stream import Buffer
from .runtime.templates import VECTOR_BYTES, Result, Template, Templates


def check_dtypes(gpu: Gpu, *dtypes: Any) -> None:
    if not gpu.has_bfloat16 and any(map(is_bfloat16, dtypes)):
        raise TypeError(
            f"bfloat16 needs a GPU of compute capability 8.0, and cuda:{gpu.index} has "
            f"{gpu.capability[0]}.{gpu.capability[1]}. Use float32 there"
        )


def _template(
    gpu: Gpu, function: Callable[..., Any], arrays: tuple[Array | None, ...], attrs: tuple[Any, ...]
) -> Template | None:
    twins, leads = [array and planned_like(array) for array in arrays], [0] * len(arrays)
    inputs = {twin.storage: (slot, twin.start) for slot, twin in enumerate(twins) if twin}
    for storage, (slot, start) in inputs.items():
        skew = (gpu.address(arrays[slot]) - start) % VECTOR_BYTES
        storage.buffer, leads[slot] = Buffer(slot_address(slot) + skew, None), start + skew
    with Planning() as launches:
        made = function(*twins, *attrs)
        each = made if type(made) is tuple else (made,)
        outputs = [array if array.storage.planned else copy(array) for array in each]
    check_dtypes(gpu, *(array.dtype for array in outputs))
    if not can_run(launches):
        return None
    pool = SlotPool(len(arrays))

    def result_of(array: Array) -> Result:
        if array.storage in inputs:
            slot, start = inputs[array.storage]
            return Result(planned_like(array), slot, array.start - start, 0)
        slot = pool.numbers[gpu.address(array) - array.start]
        return Result(planned_like(array), slot, array.start, array.storage.nbytes)

    with gpu.recording(pool) as recording:
        run_fused(gpu, launches, outputs)
        results = tuple(map(result_of, outputs))
    given = results if type(made) is tuple else results[0]
    return Template(recording.commands, leads, pool.sizes, given, recording.can_fail, pool.kept)


@functools.cache
def templates_of(gpu: Gpu) -> Templates:
    return Templates(gpu, functools.partial(_template, gpu))
