"""Placing buffers in one block of memory, so that those not alive together share it."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

ALIGNMENT = 64
_GAPS_TRIED = 32  # the most recently freed, which keeps the time linear and the memory warm
_MOST_SORTED = 512  # buffers, for which a tighter and slower placing is tried too
_Lives = Sequence[tuple[int, int, int]]


class _Heap:
    def __init__(self) -> None:
        self.size = 0
        self._ends: dict[int, int] = {}  # of each gap, by its start
        self._starts: dict[int, int] = {}

    def _remove(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end]
        return end

    def take(self, size: int) -> int:
        best, least = None, 0
        for _, (start, end) in zip(range(_GAPS_TRIED), reversed(self._ends.items()), strict=False):
            if end - start >= size and (best is None or end - start < least):
                best, least = start, end - start
        if best is None:  # the gap at the top can grow, and may be one that was not tried
            best = self._starts.get(self.size, self.size)
        if best in self._ends and (end := self._remove(best)) > best + size:
            self._ends[best + size], self._starts[end] = end, best + size
        self.size = max(self.size, best + size)
        return best

    def give_back(self, start: int, end: int) -> None:
        if end in self._ends:
            end = self._remove(end)
        if start in self._starts:
            self._remove(start := self._starts[start])
        self._ends[start], self._starts[end] = end, start


def place_by_lifetime(buffers: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """The offset of each `(bytes, first step, last step)`, and the size of the whole.

    The buffers come in the order of their first steps.
    """
    lives = [(-(-max(n, 1) // ALIGNMENT) * ALIGNMENT, first, last) for n, first, last in buffers]
    placings = [_in_order(lives)]
    if len(lives) <= _MOST_SORTED:
        placings.append(_by_priority(lives, lambda size, first, last: (-size, -last)))
    if len(lives) <= _MOST_SORTED // 2:
        placings.append(_by_priority(lives, lambda size, first, last: (first - last) * size))
    return min(placings, key=lambda placing: placing[1])


def _by_priority(lives: _Lives, rank: Callable[[int, int, int], Any]) -> tuple[list[int], int]:
    """Each in turn takes the lowest place that is free for its whole life. This is quadratic."""
    offsets, placed = [0] * len(lives), list[tuple[int, int, int, int]]()
    for number in sorted(range(len(lives)), key=lambda number: rank(*lives[number])):
        (size, first, last), offset = lives[number], 0
        for start, end, born, dies in placed:
            if start >= offset + size:
                break
            if end > offset and born <= last and first <= dies:
                offset = end
        bisect.insort(placed, (offset, offset + size, first, last))
        offsets[number] = offset
    return offsets, max((end for _, end, _, _ in placed), default=0)


def _in_order(lives: _Lives) -> tuple[list[int], int]:
    heap, offsets, step = _Heap(), [], 0
    ending = defaultdict[int, list[tuple[int, int]]](list)
    for size, first, last in lives:
        while step < first:
            for span in ending.pop(step, ()):
                heap.give_back(*span)
            step += 1
        offsets.append(start := heap.take(size))
        ending[last].append((start, start + size))
    return offsets, heap.size
