"""Doing without a plan's copies: those that repeat another, and those next to an optimiser."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..arrays.array import Array, is_bfloat16
from ..arrays.buffers import Storage
from .common.links import Link, along
from .kernels import optimizers
from .stages import Stage, is_temporary, is_whole, stage_of

# Given a copy of values that the plan starts with, an array that will already hold its result.
Keep = Callable[[Link], Array | None]
_MOST_REORDERED = 1 << 16  # elements of a copy that costs a launch, but hardly any memory


def layout_of(link: Link) -> Hashable:
    """What two copies from one storage have in common if their results are the same bytes."""
    out, x = link.arrays
    return x.start, x.shape, x.strides, out.strides, out.dtype.itemsize, out.storage.nbytes


def _is_worth_sharing(link: Link) -> bool:
    """Whether it rounds to bfloat16, or only reorders a small array such as a depthwise filter."""
    out, x, *_ = link.arrays
    reorders = link.is_copy and x.dtype == out.dtype and x.dense and x.strides != out.strides
    return link.is_rounding or (reorders and x.size <= _MOST_REORDERED)


def _reading(stage: Stage, twins: dict[Storage, Array]) -> Stage:
    """The stage, reading each storage's twin in its place."""
    if not (found := [storage for storage in stage.storages if storage in twins]):
        return stage

    def moved(x: Array) -> Array:
        twin = twins.get(x.storage)
        return x if twin is None else twin.view(x.shape, x.strides, x.start // x.dtype.itemsize)

    if stage.chains:
        return stage_of([link.with_arrays(moved) for link in stage.links])
    aliases = {storage: twins[storage].storage for storage in found}
    return replace(stage, read=list(map(moved, stage.read)), aliases=aliases)


def share_copies(
    stages: list[Stage], results: Collection[Storage], keep: Keep | None
) -> list[Stage]:
    """Make the same copy only once. What `keep` gives is up to date again at the end."""
    writers = Counter(storage for stage in stages for storage in {x.storage for x in stage.written})
    current = defaultdict[Storage, dict[Hashable, Array]](dict)  # the copies of each source
    twins, changed, kept, left = dict[Storage, Array](), set[Storage](), list[Link](), []
    for stage in stages:
        for link in (stage := _reading(stage, twins)).links:
            out, source = link.out, link.inputs[0].storage
            is_final = writers[out.storage] == 1 and is_temporary(out.storage, results)
            if not (_is_worth_sharing(link) and is_final) or out.start:
                continue
            copies, layout = current[source], layout_of(link)
            if layout not in copies and keep and source not in changed and (home := keep(link)):
                copies[layout] = home
                kept.append(link._replace(out=home))
            if (twin := copies.setdefault(layout, out)) is not out:
                twins[out.storage] = twin
                break
        else:
            left.append(stage)
            for x in stage.written:
                changed.add(x.storage)
                current.pop(x.storage, None)
    stale = [link for link in kept if link.inputs[0].storage in changed]
    return left + [replace(stage_of([link]), renews=True) for link in stale]


class _Uses:
    """The numbers of the stages that use each storage, and of those that write it."""

    def __init__(self, stages: list[Stage], results: Collection[Storage]) -> None:
        self._stages, self._results = stages, results
        self._users = defaultdict[Storage, list[int]](list)
        self._writers = defaultdict[Storage, list[int]](list)
        for number, stage in enumerate(stages):
            for storage in stage.storages:
                self._users[storage].append(number)
            for storage in {x.storage for x in stage.written}:
                self._writers[storage].append(number)

    def _copy_at(self, number: int) -> Link | None:
        return next((link for link in self._stages[number].links if link.is_copy), None)

    def sources(self, grad: Array, reader: int) -> Iterator[tuple[int, Array]]:
        """Going back through the copies that made a gradient: each one's number, and its source.

        A source's row-major order is the order of the gradient's memory.
        """
        x = grad.view((grad.size,), (1,))
        while is_whole(x) and is_temporary(x.storage, self._results):
            number, *others = self._users[x.storage]
            if others != [reader] or not (link := self._copy_at(number)) or not is_whole(link.out):
                return
            source = link.inputs[0]
            is_exact = source.dtype == x.dtype or (
                is_bfloat16(source.dtype) and x.dtype == np.float32
            )
            is_changed = max(self._writers[source.storage], default=-1) >= number
            if not (is_exact and source.storage.planned) or is_changed:
                return
            if source.strides == (1,):
                source = source.view(x.shape, x.strides)
            elif x.ndim > 1:
                return
            if not optimizers.can_follow(source):
                return
            yield number, source
            x, reader = source, number

    def rounding(self, weight: Array, writer: int) -> tuple[int, Array] | None:
        """The number of the stage that renews a weight's copy, and the copy in its order."""
        # The optimiser may leave elements out, so only a copy that is current until then will do.
        if self._writers[weight.storage] != [writer] or not is_whole(weight):
            return None
        for number in self._users[weight.storage]:
            if self._stages[number].renews and self._stages[number].links[0].is_rounding:
                (link,) = along(self._stages[number].links, self._stages[number].read[0])
                is_read = any(writer <= x < number for x in self._users[link.out.storage])
                if not is_read and is_whole(link.inputs[0]) and optimizers.can_follow(link.out):
                    return number, link.out
        return None


def leave_to_optimizers(stages: list[Stage], results: Collection[Storage]) -> list[Stage]:
    """An optimiser reads a gradient from where it was copied, and writes a weight's kept copy."""
    steps = [
        (number, stage.launch)
        for number, stage in enumerate(stages)
        if stage.launch and stage.launch.kernel.name == "step"
    ]
    if not steps:
        return stages
    uses, left = _Uses(stages, results), dict(enumerate(stages))
    for number, launch in steps:
        grads, copies = dict[Storage, Array](), dict[Storage, Array]()
        stage = stages[number]
        counts = Counter(x.storage for x in stage.read)
        for weight, grad, ids, *_ in optimizers.parameters_of(launch).values():
            if ids is None and grad.size and counts[grad.storage] == 1:
                for copying, source in uses.sources(grad, number):
                    grads[grad.storage] = source
                    del left[copying]
            if found := uses.rounding(weight, number):
                del left[found[0]]
                copies[weight.storage] = found[1]
        left[number] = replace(
            stage,
            read=[grads.get(x.storage, x) for x in stage.read],
            written=[*(x for x in stage.written if x.storage not in grads), *copies.values()],
            run=partial(optimizers.step, launch=launch, grads=grads, copies=copies),
        )
    return list(left.values())
