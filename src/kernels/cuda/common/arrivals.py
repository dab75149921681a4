"""Letting the last of some blocks finish their common work, which saves a launch."""

from __future__ import annotations

import numpy as np

from ...arrays.array import Array, from_numpy
from ..language import atomic_add, device_function, fence, shared, sync_block, thread
from .aliases import Pointer

_COUNT = np.int64


def new_counters(count: int) -> Array:
    """For one command alone. It is uploaded when that is recorded, and each run leaves it zero."""
    return from_numpy(np.zeros(count, _COUNT))


@device_function
def arrives_last(counters: Pointer, at: int, expected: int) -> bool:
    """A whole block calls this. The last one to do so sees all that the others wrote before."""
    earlier = shared(_COUNT, 1)
    fence()
    sync_block()
    if thread() == 0:
        earlier[0] = atomic_add(counters, at, 1)
        if earlier[0] == expected - 1:
            counters[at] = 0
        fence()
    sync_block()
    return bool(earlier[0] == expected - 1)
