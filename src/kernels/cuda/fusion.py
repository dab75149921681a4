"""Running a plan in as few launches as its order allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from ..arrays.array import Array
from ..arrays.buffers import Storage
from ..arrays.launch import Launch
from .chaining import batched, chained
from .common.links import Link
from .copies import Keep, leave_to_optimizers, share_copies
from .kernels.mapping import run_chains
from .runtime.gpu import Gpu, GpuCall
from .stages import OnlyRead, is_temporary, stages_of


def run_fused(
    gpu: Gpu,
    launches: Iterable[Launch | GpuCall | Link],
    results: Collection[Array],
    only_read: OnlyRead | None = None,
    *,
    keep: Keep | None = None,
    batches: bool = False,
) -> None:
    """New arrays other than `results` hold memory only until their last use.

    `batches` lets like chains share a launch. That takes a table of addresses, which a template
    cannot have.
    """
    stages, seen = list(stages_of(launches, only_read or {})), {x.storage for x in results}
    if any(stage.chains for stage in stages):
        stages = chained(leave_to_optimizers(share_copies(stages, seen, keep), seen))
        stages = list(batched(stages)) if batches else stages
    last_uses = {storage: stage for stage in stages for storage in stage.storages}
    dying = defaultdict[object, set[Storage]](set)
    for storage, stage in last_uses.items():
        if is_temporary(storage, seen):
            dying[stage].add(storage)
    for stage in stages:
        for alias, storage in stage.aliases.items():
            alias.buffer = storage.buffer
        with gpu.stage(stage.read, stage.written):
            if stage.run is None:
                run_chains(gpu, stage.chains, dying[stage])
            else:
                stage.run(gpu)
        for storage in *dying[stage], *stage.aliases:
            storage.buffer = None
