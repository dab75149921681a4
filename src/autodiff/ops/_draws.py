"""The state of the random generator: a seed, and how many draws have been made from it."""

from __future__ import annotations

import os
import threading

import numpy as np

from ...kernels._array import Array, from_numpy
from .._context import context
from .._dispatch import Op
from .._tensor import Tensor


class _Stream:
    def __init__(self) -> None:
        self._state = int.from_bytes(os.urandom(8), signed=True), 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def advance(self, draws: int) -> Array:
        with self._lock:
            state = self._state
            self._state = state[0], (state[1] + draws) % 2**63
        return from_numpy(np.array(state, np.int64))

    def restore(self, state: Array) -> Array:
        with self._lock:
            self._state = tuple(state.numpy().tolist())
        return state


_stream = _Stream()
os.register_at_fork(after_in_child=_stream.renew_lock)

# Ops, so that a trace repeats them in their place.
ADVANCE = Op("random_state", _stream.advance, 0, on_host=True, can_fail=True, places_itself=True)
RESTORE = Op("set_random_state", _stream.restore, on_host=True, can_fail=True, stays=True)


def next_draw() -> Tensor:
    """What one random op makes all its numbers from. No two threads get the same."""
    source = context().draws
    draw: Tensor = ADVANCE(1) if source is None else source()
    return draw
