"""The ops on the random generator's state."""

from __future__ import annotations

from ..core.dispatch import Op
from ..core.tensor import Tensor
from ..kernels.launchers.random_state import advance, restore

# Ops, so that a trace repeats them in their place.
ADVANCE = Op(
    "random_state", advance, "", "draws", on_host=True, can_fail=True, handles_devices=True
)
RESTORE = Op(
    "set_random_state", restore, "state", on_host=True, can_fail=True, ignores_device_block=True
)


def next_draw() -> Tensor:
    """What one random op makes all its numbers from. No two threads get the same."""
    return ADVANCE(1)
