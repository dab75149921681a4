"""When a new trace is worth its cost, which is up to twenty plain calls of small ops."""

from collections.abc import Hashable
from time import perf_counter

from ..core.tensor import Tensor
from .places import Call

# What tracing and planning take, from the benchmark of planning. A model, and not a measurement,
# so that the first few decisions are the same on every machine.
_SECONDS_PER_TRACE, _SECONDS_PER_OP = 1e-3, 3e-5
# In the long run, tracing may take this share of the program's time.
_SHARE_OF_TIME = 0.03
# It may borrow ahead: a moment, and a few traces. Where calls come in runs, it may borrow more.
_GRACE_SECONDS, _TRACES_AHEAD, _TRACES_AHEAD_IN_RUNS, _SHORTEST_RUN = 0.01, 2, 12, 3
_MOST_SAVED_SECONDS = 1.0


def _rough_signature(call: Call) -> Hashable:
    return tuple(
        x.shape if isinstance(x, Tensor) else x if isinstance(x, int | float | str) else None
        for x in (*call.args, *call.kwargs.values())
    )


class Budget:
    """A debt in seconds, which each trace adds to and which time pays off."""

    def __init__(self) -> None:
        self._debt = self._last_cost = 0.0
        self._clock = perf_counter()
        self._signature: Hashable = None
        self._run_length = 0
        self.was_replayed_at_once = False  # the newest trace, by the very next call

    def allows_tracing(self, call: Call) -> bool:
        """Asked at each call that no trace fits."""
        earlier, self._clock = self._clock, perf_counter()
        self._debt = max(
            self._debt - _SHARE_OF_TIME * (self._clock - earlier), -_MOST_SAVED_SECONDS
        )
        signature = _rough_signature(call)
        self._run_length = self._run_length + 1 if signature == self._signature else 1
        self._signature = signature
        in_runs = self.was_replayed_at_once or self._run_length >= _SHORTEST_RUN
        ahead = _TRACES_AHEAD_IN_RUNS if in_runs else _TRACES_AHEAD
        return self._debt < _GRACE_SECONDS + ahead * self._last_cost

    def charge(self, ops: int) -> None:
        """Count a trace of so many ops."""
        self._last_cost = _SECONDS_PER_TRACE + _SECONDS_PER_OP * ops
        self._debt += self._last_cost
        self.was_replayed_at_once = False
