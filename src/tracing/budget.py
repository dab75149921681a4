"""When a new trace is worth its cost, which is that of two or three plain calls."""

from __future__ import annotations

from collections.abc import Hashable

from ..autodiff import Tensor
from .reach import Call

# In traces. A replay saves a fifth of a plain call or more, so sixteen of them pay for one.
# Plain calls earn a little too, to notice when the calls have settled. That costs them under 5%.
_AT_START, _PER_REPLAY, _PER_PLAIN_CALL = 8, 1 / 16, 1 / 64
# A call that comes again at once is likely to come many more times.
_REFUND, _OVERDRAFT, _REPEATS_TO_OVERDRAW = 1 / 2, 2, 3


def _rough_signature(call: Call) -> Hashable:
    return tuple(
        x.shape if isinstance(x, Tensor) else x if isinstance(x, int | float | str) else None
        for x in (*call.args, *call.kwargs.values())
    )


class Budget:
    """Credit that each trace spends, and that calls earn back."""

    def __init__(self) -> None:
        self._credit: float = _AT_START
        self._hits, self._repeats = 0, 0
        self._signature: Hashable = None

    def allows_tracing(self, call: Call, hits: int, cache_is_full: bool) -> bool:
        """Asked at each call that no trace fits. `hits` counts the replays so far."""
        new_hits, self._hits = hits - self._hits, hits
        signature = _rough_signature(call)
        self._repeats = self._repeats + 1 if signature == self._signature else 1
        self._signature = signature
        # In a full cache a new trace only takes the place of another, and replays gain nothing.
        earned = _PER_PLAIN_CALL + new_hits * (_PER_PLAIN_CALL if cache_is_full else _PER_REPLAY)
        self._credit = min(self._credit + earned, _AT_START)
        overdraft = _OVERDRAFT if self._repeats >= _REPEATS_TO_OVERDRAW else 0
        if self._credit + overdraft < 1:
            return False
        self._credit -= 1
        return True

    def refund(self) -> None:
        """The newest trace was replayed by the very next call."""
        self._credit += _REFUND
