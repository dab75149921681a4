"""Sharing tasks among a few streams, and placing their buffers in one arena.

Any order that keeps to the streams and their waits has the same result as the tasks' own order,
which is one of them. Times only guide the choices, so wrong ones cost nothing but speed.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .arena import place_by_lifetime

# Holding buffers for the branches that still use them may grow an arena by a share, and some bytes.
_MOST_GROWTH, _SPARE_BYTES = 0.1, 32 << 20
_SHARES = 1, 0.5, 0, -1  # of that growth, tried in turn until it also has room for the gaps
_Life = tuple[int, int, int]  # a buffer's bytes, and its first and last tasks


class Task(NamedTuple):
    """Its buffers are numbered, and different numbers share no memory."""

    seconds: float
    read: Collection[int]
    written: Collection[int]


class Turn(NamedTuple):
    """A task's stream, and the earlier tasks of other streams that it waits for."""

    stream: int
    waits: list[int]


class Branches(NamedTuple):
    turns: list[Turn]
    offsets: dict[int, int]  # in the arena, of each buffer that a task uses
    nbytes: int
    seconds: float  # if the streams did not slow each other


class _Uses:
    """For each task, the earlier ones that it `needs`. For each buffer, its first and last users.

    The first use of a `fresh` buffer counts as writing, since that is where its life starts.
    """

    def __init__(self, tasks: Sequence[Task], fresh: Collection[int]) -> None:
        self.needs, self.first = list[set[int]](), dict[int, int]()
        self.last = defaultdict[int, list[int]](list)  # the latest writer, and the readers since
        writers = dict[int, int]()
        for at, task in enumerate(tasks):
            needs = set[int]()
            for buffer in sorted({*task.read, *task.written}):
                is_new = buffer in fresh and self.first.setdefault(buffer, at) == at
                if is_new or buffer in task.written:
                    needs.update(self.last.pop(buffer, ()))
                    writers[buffer] = at
                elif buffer in writers:
                    needs.add(writers[buffer])
                self.last[buffer].append(at)
            self.needs.append(needs)


def _critical_path(tasks: Sequence[Task], needs: Sequence[set[int]]) -> set[int]:
    ends, path = list[float](), set[int]()
    for task, earlier in zip(tasks, needs, strict=True):
        ends.append(task.seconds + max((ends[x] for x in earlier), default=0))
    choices: Collection[int] = range(len(tasks))
    while choices:
        path.add(at := max(choices, key=lambda x: (ends[x], x)))
        choices = needs[at]
    return path


def _schedule(
    tasks: Sequence[Task], needs: Sequence[set[int]], streams: int
) -> tuple[list[Turn], list[float]]:
    """Each task's turn, and the time when it ends. The first stream has the critical path."""
    path, turns, ends = _critical_path(tasks, needs), list[Turn](), list[float]()
    # For each task, the latest one of each stream that is certain to have ended when it has.
    known = list[list[int]]()
    tails, free = [-1] * streams, [0.0] * streams
    for at, task in enumerate(tasks):
        ready = max((ends[x] for x in needs[at]), default=0)
        stream = 0
        if at not in path and streams > 1:
            # The earliest start, and if possible behind a task that it must follow anyway.
            ranks = [
                (max(ready, free[x]), tails[x] not in needs[at], free[x], x)
                for x in range(1, streams)
            ]
            stream = min(ranks)[-1]
        ended, waits = [*known[tails[stream]]] if tails[stream] >= 0 else [-1] * streams, []
        for other in sorted(needs[at], reverse=True):
            if other > ended[turns[other].stream]:
                waits.append(other)
                ended = list(map(max, ended, known[other]))
        ended[stream] = tails[stream] = at
        free[stream] = max(ready, free[stream]) + task.seconds
        known.append(ended)
        turns.append(Turn(stream, waits))
        ends.append(free[stream])
    return turns, ends


def _held_longer(lives: list[_Life], wanted: Sequence[int], spare: float) -> list[_Life]:
    """Each life goes on towards the task that is `wanted`, the smallest buffers' first.

    The bytes that are alive together may come to `spare` more than they did.
    """
    held, alive = [*lives], np.zeros(max(wanted) + 1, np.int64)
    for size, first, last in lives:
        alive[first : last + 1] += size
    most = alive.max() + spare
    for at in sorted(range(len(lives)), key=lambda at: lives[at][0]):
        size, first, last = lives[at]
        if (later := alive[last + 1 : wanted[at] + 1]).size:
            count = int(np.append(later + size > most, True).argmax())
            later[:count] += size
            held[at] = size, first, last + count
    return held


def _place(
    tasks: Sequence[Task], uses: _Uses, sizes: Mapping[int, int], ends: Sequence[float]
) -> tuple[list[int], int]:
    """If memory allows, a buffer is not reused by a task that runs beside one of its users."""
    middles = (end - task.seconds / 2 for task, end in zip(tasks, ends, strict=True))
    reached, lives, wanted = list(itertools.accumulate(middles, max)), list[_Life](), []
    for buffer, first in uses.first.items():
        users = uses.last[buffer]
        lives.append((sizes[buffer], first, users[-1]))
        wanted.append(max(users[-1], bisect.bisect_left(reached, max(ends[x] for x in users)) - 1))
    tightest = place_by_lifetime(lives)
    spare = _MOST_GROWTH * tightest[1] + _SPARE_BYTES
    for share in _SHARES if wanted != [last for *_, last in lives] else ():
        placing = place_by_lifetime(_held_longer(lives, wanted, share * spare))
        if placing[1] <= tightest[1] + spare:
            return placing
    return tightest


def _order_reuse(uses: _Uses, sizes: Mapping[int, int], offsets: Mapping[int, int]) -> None:
    """Make each buffer's first task need the last users of whatever lay in its place."""
    starts, users = [0], [list[int]()]  # of each stretch of the arena
    for buffer, first in uses.first.items():
        start, end = offsets[buffer], offsets[buffer] + sizes[buffer]
        low, high = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end)
        uses.needs[first].update(*users[low:high])
        stretches = [(start, uses.last[buffer])]
        if high == len(starts) or starts[high] > end:
            stretches.append((end, users[high - 1]))
        low += starts[low] < start
        starts[low:high], users[low:high] = zip(*stretches, strict=True)


def plan_branches(tasks: Sequence[Task], sizes: Mapping[int, int], streams: int) -> Branches:
    """`sizes` has the bytes, at least one, of each buffer that belongs in the arena."""
    uses = _Uses(tasks, sizes)
    starts, nbytes = _place(tasks, uses, sizes, _schedule(tasks, uses.needs, streams)[1])
    offsets = dict(zip(uses.first, starts, strict=True))
    _order_reuse(uses, sizes, offsets)
    turns, ends = _schedule(tasks, uses.needs, streams)
    return Branches(turns, offsets, nbytes, max(ends, default=0))
