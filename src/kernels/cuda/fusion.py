"""Joining elementwise launches into fewer kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np

from ..arrays.array import Array
from ..arrays.buffers import Storage
from ..arrays.launch import Launch
from .kernels.chains import place_of, run_chain
from .kernels.mapping import Link, link_of
from .runtime.gpu import Gpu, GpuCall

# A chain has at most so many links and arrays. More would take long to compile, or spill registers.
_MOST_LINKS, _MOST_PLACES = 32, 24
_LOOK_BACK = 8  # the steps that a link may move up past, to join a chain
_WRITE_ONLY_THE_FIRST = "reduce", "widen", "map"
# For some launches, storages that they are certain not to write.
_OnlyRead = Mapping[Launch, Collection[Storage]]


@dataclass(eq=False)
class _Stage:
    """A chain if it has links, and otherwise whatever `run` launches."""

    read: list[Array]
    written: list[Array]
    run: Callable[[Gpu], None] | None = None
    links: list[Link] = field(default_factory=list)


def _step_of(link: Link) -> _Stage:
    return _Stage(list(link.inputs), [link.out], links=[link])


def _steps_of(launches: Iterable[Launch | GpuCall], only_read: _OnlyRead) -> Iterator[_Stage]:
    for launch in launches:
        if isinstance(launch, GpuCall):
            yield _Stage(launch.read, launch.written, launch.run)
        elif launch.kernel.name == "map" and (link := link_of(launch)).can_be_chained:
            yield _step_of(link)
        else:
            arrays = [x for x in launch.operands if x is not None]
            written = arrays[:1] if launch.kernel.name in _WRITE_ONLY_THE_FIRST else arrays
            written = [x for x in written if x.storage not in only_read.get(launch, ())]
            yield _Stage(arrays, written, partial(Gpu.run, launch=launch))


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
    if a.storage is not b.storage:
        return False
    first, second = _without_values(a), _without_values(b)
    return np.may_share_memory(first, second, max_work=1000)  # type: ignore[arg-type]


def _clashes(earlier: _Stage, later: _Stage) -> Iterator[tuple[Array, Array]]:
    """The pairs of arrays that fix the order of two steps."""
    pairs = [(a, b) for a in earlier.written for b in later.read + later.written]
    pairs += [(a, b) for a in earlier.read for b in later.written]
    return (pair for pair in pairs if _overlap(*pair))


def _fitted(link: Link, shape: tuple[int, ...]) -> Link | None:
    """The link over another shape, if that takes only views."""
    if link.out.shape == shape:
        return link
    if link.out.size != np.prod(shape) or not link.out.contiguous:
        return None
    steps = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    if not all(x.size == 1 or (x.contiguous and x.size == link.out.size) for x in link.inputs):
        return None
    inputs = tuple(x.view((), ()) if x.size == 1 else x.view(shape, steps) for x in link.inputs)
    return link._replace(out=link.out.view(shape, steps), inputs=inputs)


def _joins(chain: _Stage, link: Link) -> bool:
    """Add the link, if each thread would then meet only its own elements of what is written."""
    shape = chain.links[0].out.shape
    if (fitted := _fitted(link, shape)) is None or len(chain.links) == _MOST_LINKS:
        return False
    step = _step_of(fitted)
    places = {place_of(x, shape) for x in chain.read + chain.written + step.read + step.written}
    if len(places) > _MOST_PLACES + len(chain.links) // 2 or any(
        place_of(a, shape) != place_of(b, shape) for a, b in _clashes(chain, step)
    ):
        return False
    chain.links += step.links
    chain.read += step.read
    chain.written += step.written
    return True


def _joins_an_earlier(placed: list[_Stage], step: _Stage) -> bool:
    for earlier in reversed(placed):
        if earlier.links and _joins(earlier, step.links[0]):
            return True
        if any(_clashes(earlier, step)):
            break
    return False


def run_fused(
    gpu: Gpu,
    launches: Iterable[Launch | GpuCall],
    results: Collection[Array],
    only_read: _OnlyRead | None = None,
) -> None:
    """Run a plan. New arrays other than `results` hold memory only until their last use."""
    steps: list[_Stage] = []
    for step in _steps_of(launches, only_read or {}):
        if not (step.links and _joins_an_earlier(steps[-_LOOK_BACK:], step)):
            steps.append(step)
    last_uses = {x.storage: at for at, step in enumerate(steps) for x in step.read + step.written}
    kept = {array.storage for array in results}
    dying: dict[int, set[Storage]] = {}
    for storage, number in last_uses.items():
        if storage.planned and storage.buffer is None and storage not in kept:
            dying.setdefault(number, set()).add(storage)
    for number, step in enumerate(steps):
        with gpu.stage(step.read, step.written):
            if step.run is None:
                run_chain(gpu, step.links, dying.get(number, ()))
            else:
                step.run(gpu)
        for storage in dying.get(number, ()):
            storage.buffer = None
