"""Copying a replay's results to memory whose addresses were not known when it was recorded."""

from __future__ import annotations

import numpy as np

from ..common.aliases import Pointer
from ..language import Program, grid_thread, grid_threads, pointer_at, specialised


@specialised
def deliver() -> Program:
    """`sources` has an address and a count of 32-bit words for each of `targets`."""

    def kernel(targets: Pointer, sources: Pointer, count: int) -> None:
        for number in range(count):
            target = pointer_at(np.int32, targets[number])
            source = pointer_at(np.int32, sources[2 * number])
            for at in range(grid_thread(), sources[2 * number + 1], grid_threads()):
                target[at] = source[at]

    return Program(kernel, "*int64 *int64 int64")
