"""Joining elementwise stages into chains, and like chains into batches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from ..arrays.buffers import Storage
from .common.links import Link, along, common_shape, place_of, split_to
from .runtime.costs import bytes_of
from .stages import Stage, clashes, stage_of

# A chain has at most so many links, arrays and axes. More would take long to compile, or spill.
_MOST_LINKS, _MOST_PLACES, _MOST_AXES = 32, 24, 6
_MOST_BATCHED_PLACES = 16
# Moving a chain makes some arrays live longer. So a large one moves past only a few stages.
_NEAR, _SMALL_BYTES = 8, 1 << 19
_MOST_BATCHED_COPY_BYTES = 1 << 24
_LONG_SIDE = 64  # of a matrix that is too large to transpose without shared memory


def _is_small(stage: Stage) -> bool:
    return all(bytes_of(x) <= _SMALL_BYTES for x in stage.written)


def _joined(first: Stage, second: Stage) -> Stage | None:
    """One chain, if each thread would then meet only its own elements of what is written."""
    earlier, later = first.links, second.links
    if earlier[0].out.size != later[0].out.size or len(earlier) + len(later) > _MOST_LINKS:
        return None
    if shared := next(clashes(first, second), None):
        later = along(later, shared[1])
    shape = common_shape(earlier[0].out.shape, later[0].out.shape)
    if shape is None or len(shape) > _MOST_AXES:
        return None
    earlier, later = split_to(earlier, shape), split_to(later, shape)
    outputs = [[abs(step) for step in link.out.strides] for link in later]
    if not (_is_small(second) or all(steps[-1] == min(steps) for steps in outputs)):
        return None  # its writes would not be coalesced
    places = {place_of(x) for link in earlier + later for x in link.arrays}
    if len(places) > _MOST_PLACES + len(earlier + later) // 2 or any(
        place_of(a) != place_of(b) for a, b in clashes(stage_of(earlier), stage_of(later))
    ):
        return None
    return stage_of(earlier + later)


def _can_be_chained(stage: Stage) -> bool:
    return bool(stage.chains) and stage.links[0].can_be_chained


class _Order:
    """Stages with their positions, which need not be consecutive."""

    def __init__(self) -> None:
        self.positions = dict[Stage, int]()
        self._users = defaultdict[Storage, set[Stage]](set)

    def put(self, stage: Stage, position: int) -> None:
        self.positions[stage] = position
        for storage in stage.storages:
            self._users[storage].add(stage)

    def _take(self, stage: Stage) -> None:
        del self.positions[stage]
        for storage in stage.storages:
            self._users[storage].remove(stage)

    def _related(self, stage: Stage, low: int, high: int) -> list[Stage]:
        """Those between two positions that share a storage with the stage, the latest first."""
        users = set[Stage]().union(*(self._users[storage] for storage in stage.storages))
        between = [x for x in users if low < self.positions[x] < high]
        return sorted(between, key=self.positions.__getitem__, reverse=True)

    def _may_pass(self, stage: Stage, low: int, high: int) -> bool:
        return not any(any(clashes(x, stage)) for x in self._related(stage, low, high))

    def _meeting(self, first: Stage, second: Stage) -> int | None:
        """The position of either, if the other can be moved there."""
        low, high = self.positions[first], self.positions[second]
        is_near = high - low <= _NEAR
        takes_no_memory = all(x.out.storage.buffer or x.is_rounding for x in second.links)
        if (is_near or takes_no_memory or _is_small(second)) and self._may_pass(second, low, high):
            return low
        return high if (is_near or _is_small(first)) and self._may_pass(first, low, high) else None

    def _partners(self, stage: Stage) -> Iterator[Stage]:
        """The chains that it depends on, and then near ones that read the same large array."""
        position = self.positions[stage]
        chains = list(filter(_can_be_chained, self._related(stage, -1, position)))
        yield from itertools.islice((x for x in chains if any(clashes(x, stage))), _NEAR)
        large = {x.storage for x in stage.read + stage.written if any(x.strides)}
        yield from (
            x for x in chains if position - self.positions[x] <= _NEAR and x.storages & large
        )

    def join(self, stage: Stage) -> Stage | None:
        """Join a chain and an earlier one, if any suits."""
        for earlier in self._partners(stage):
            position = self._meeting(earlier, stage)
            if position is not None and (both := _joined(earlier, stage)):
                self._take(earlier)
                self._take(stage)
                self.put(both, position)
                return both
        return None


def chained(stages: Iterable[Stage]) -> list[Stage]:
    order, position = _Order(), 0
    for stage in stages:
        order.put(stage, position := position + 1)
        growing = stage if _can_be_chained(stage) else None
        while growing and (growing := order.join(growing)):
            position = max(order.positions.values())
    return sorted(order.positions, key=order.positions.__getitem__)


def _is_worth_batching(stage: Stage) -> bool:
    links = stage.links
    if (
        not links
        or len({place_of(x) for link in links for x in link.arrays}) > _MOST_BATCHED_PLACES
    ):
        return False
    if _is_small(stage) or not all(link.is_copy for link in links):
        return _is_small(stage)
    x = links[0].inputs[0]
    sides = [size for size, step in zip(x.shape[:-1], x.strides, strict=False) if step == 1]
    transposes = any(min(size, x.shape[-1]) >= _LONG_SIDE for size in sides)
    return not transposes and bytes_of(x) <= _MOST_BATCHED_COPY_BYTES


def batched(stages: Iterable[Stage]) -> Iterator[Stage]:
    """A small chain waits until it is needed, and is then run with all like it that have come."""
    waiting = defaultdict[Hashable, list[Stage]](list)

    def release(key: Hashable) -> Stage:
        return stage_of(*(x.links for x in waiting.pop(key)))

    def kind_of(link: Link) -> Hashable:
        return link.formula, *(x.dtype for x in link.arrays)

    for stage in stages:
        for key, batch in list(waiting.items()):
            if any(any(clashes(x, stage)) for x in batch):
                yield release(key)
        if _is_worth_batching(stage):
            waiting[tuple(map(kind_of, stage.links))].append(stage)
        else:
            yield stage
    yield from map(release, list(waiting))
