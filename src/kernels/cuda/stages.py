"""The stages of a plan, and the arrays that fix their order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np

from ..arrays.array import Array
from ..arrays.buffers import Storage
from ..arrays.launch import Launch
from .common.links import Link, along, link_of
from .runtime.gpu import Gpu, GpuCall

_WRITE_ONLY_THE_FIRST = "reduce", "widen"
# For some launches, storages that they are certain not to write.
OnlyRead = Mapping[Launch, Collection[Storage]]


@dataclass(eq=False)
class Stage:
    """Chains that may run in any order, or else whatever `run` launches. It is never changed.

    While it runs, each storage among the keys of `aliases` has the memory of the value.
    """

    read: list[Array]
    written: list[Array]
    run: Callable[[Gpu], None] | None = None
    chains: list[list[Link]] = field(default_factory=list)
    launch: Launch | None = None  # the CPU's, which `run` stands for
    aliases: dict[Storage, Storage] = field(default_factory=dict)
    renews: bool = False  # whether it brings a copy that outlives the plan up to date

    @cached_property
    def storages(self) -> set[Storage]:
        return {x.storage for x in self.read + self.written}

    @property
    def links(self) -> list[Link]:
        return [link for chain in self.chains for link in chain]


def stage_of(*chains: list[Link]) -> Stage:
    links = [link for chain in chains for link in chain]
    read = [x for link in links for x in link.inputs]
    return Stage(read, [link.out for link in links], chains=list(chains))


def stages_of(launches: Iterable[Launch | GpuCall | Link], only_read: OnlyRead) -> Iterator[Stage]:
    for launch in launches:
        if isinstance(launch, GpuCall):
            yield Stage(launch.read, launch.written, launch.run)
        elif isinstance(launch, Link) or launch.kernel.name == "map":
            link = launch if isinstance(launch, Link) else link_of(launch)
            if link.out.size:
                yield stage_of(along([link], link.out))
        else:
            arrays = [x for x in launch.operands if x is not None]
            written = arrays[:1] if launch.kernel.name in _WRITE_ONLY_THE_FIRST else arrays
            written = [x for x in written if x.storage not in only_read.get(launch, ())]
            yield Stage(arrays, written, partial(Gpu.run, launch=launch), launch=launch)


def is_whole(array: Array) -> bool:
    """Whether it has each element of its storage once, from the first on."""
    fills = array.size * array.dtype.itemsize == array.storage.nbytes
    return fills and array.dense and not array.start


def is_temporary(storage: Storage, results: Collection[Storage]) -> bool:
    """Before the plan runs: whether nothing else will see the storage."""
    return storage.planned and storage.buffer is None and storage not in results


def _without_values(array: Array) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
    """A NumPy array with the same layout at a made-up address, only for testing overlap."""
    size = array.dtype.itemsize
    described = {
        "version": 3,
        "data": (4096 + array.start, True),
        "typestr": f"|V{size}",
        "shape": array.shape,
        "strides": tuple(size * step for step in array.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=described))


def _overlap(a: Array, b: Array) -> bool:
    """For two arrays of one storage."""
    if a.start == b.start or is_whole(a) or is_whole(b):
        return True
    first, second = _without_values(a), _without_values(b)
    return np.may_share_memory(first, second, max_work=1000)  # type: ignore[arg-type]


def clashes(first: Stage, second: Stage) -> Iterator[tuple[Array, Array]]:
    """The pairs of arrays that fix the order of two stages."""
    if shared := first.storages & second.storages:
        sides = (first.written, second.read + second.written), (first.read, second.written)
        for own, others in sides:
            for a in own:
                if a.storage in shared:
                    yield from ((a, b) for b in others if b.storage is a.storage and _overlap(a, b))
