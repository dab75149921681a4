"""Packing a product's b once, for all the tasks and all the products that read it.

This works on a plan's launches, since only their layouts tell whether a product would pack b.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from ..kernels.arrays.array import Array
from ..kernels.arrays.buffers import Storage
from ..kernels.arrays.launch import Launch
from ..kernels.arrays.planning import Planning, planned
from ..kernels.launchers.products import give_packed, is_product, pack_into, packed_size
from .lowering import Commit, HostCall, Lowered, Weight

# A product of fewer rows is shared out by columns, so that no two tasks pack the same ones.
_LEAST_ROWS = 512
# A larger copy would go out to memory and back, which costs more than packing a block in cache.
_MOST_BYTES = 8 << 20
# Small matrices are packed in one launch, to save barriers, while they fit in a cache together.
_BYTES_TOGETHER = 1 << 20


@dataclass
class _Operand:
    """A matrix that some products read as their b, and that does not change in between."""

    matrix: Array
    microkernel: int
    nbytes: int
    ready: int  # the number of steps after which it has its values
    first: int  # the place of the first product
    products: list[Launch] = field(default_factory=list)

    def repays_packing(self) -> bool:
        out = self.products[0].operands[0]
        assert out is not None
        is_reread = len(self.products) > 1 or out.size >= _LEAST_ROWS * out.shape[-1]
        return is_reread and self.nbytes <= _MOST_BYTES


def _find_operands(steps: list[Any]) -> list[_Operand]:
    """In the order of their first products."""
    found: dict[Hashable, _Operand] = {}
    written: dict[Storage, int] = {}  # the number of steps after which each was last written
    called_back = 0  # a callback may write to memory that is shared with NumPy
    for place, step in enumerate(steps):
        if type(step) is HostCall:
            called_back = place + 1
        elif is_product(step):
            if nbytes := packed_size(step):
                b, microkernel = step.operands[2], step.settings.microkernel
                ready = max(written.get(b.storage, 0), called_back)
                key = b.storage, b.offset, b.shape, b.strides, microkernel, ready
                new = _Operand(b, microkernel, nbytes, ready, place)
                found.setdefault(key, new).products.append(step)
            written[step.operands[0].storage] = place + 1
        elif type(step) is not Commit:  # it may write to any of its operands
            written.update({x.storage: place + 1 for x in step.operands if x is not None})
    return list(found.values())


@dataclass
class _Group:
    """What one launch packs, just before the step at `place`."""

    place: int
    microkernel: int
    nbytes: int = 0
    operands: tuple[Array | None, ...] = ()

    def can_take(self, b: _Operand) -> bool:
        fits = self.nbytes + b.nbytes <= _BYTES_TOGETHER
        return fits and b.ready <= self.place and b.microkernel == self.microkernel


def share_packing(lowered: Lowered) -> Lowered:
    """Add launches that pack, and list the `weights` whose packed copies may outlast a replay."""
    if not any(map(packed_size, filter(is_product, lowered.steps))):
        return lowered
    changed = lowered.written | {step.variable for step in lowered.steps if type(step) is Commit}
    unchanged = {x.storage: each for each, x in lowered.variables.items() if each not in changed}
    groups: list[_Group] = []
    weights: list[Weight] = []
    for b in _find_operands(lowered.steps):
        room = kept = None
        storage = b.matrix.storage
        if storage in unchanged or not storage.planned:
            kept = planned((b.nbytes,), "uint8")
            weights.append(Weight(unchanged.get(storage), b.matrix, b.microkernel, kept))
        if b.repays_packing():
            if not (groups and groups[-1].can_take(b)):
                groups.append(_Group(b.first, b.microkernel))
            room = planned((b.nbytes,), "uint8")
            groups[-1].nbytes += b.nbytes
            groups[-1].operands += room, b.matrix, kept
        for product in b.products:
            give_packed(product, room, kept)
    steps = list(lowered.steps)
    for group in reversed(groups):
        with Planning() as launches:
            pack_into(group.operands, group.microkernel)
        steps[group.place : group.place] = launches
    return replace(lowered, steps=steps, weights=weights)
