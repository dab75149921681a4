"""Bringing strided arrays to as few axes as their layouts allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...arrays.array import Array

Axis = tuple[int, tuple[int, ...]]  # a size, and a step for each operand
_RANKS = 1, 2, 3, 4, 6, 17  # that kernels are compiled for


def steps_in(array: Array | None, shape: Sequence[int]) -> tuple[int, ...]:
    """An array's steps along the axes of a shape that it broadcasts to."""
    if array is None:
        return (0,) * len(shape)
    own = (step if size > 1 else 0 for size, step in zip(array.shape, array.strides, strict=True))
    return (*[0] * (len(shape) - array.ndim), *own)


def merged(axes: Iterable[Axis], operands: int, least: int = 1) -> list[Axis]:
    """Join each axis to the one before it where every operand allows, and pad to a usual rank."""
    found: list[Axis] = []
    for size, steps in axes:
        if size == 1:
            continue
        if found and found[-1][1] == tuple(step * size for step in steps):
            size *= found.pop()[0]
        found.append((size, steps))
    rank = next(rank for rank in _RANKS if rank >= max(len(found), least))
    return [(1, (0,) * operands)] * (rank - len(found)) + found


def kept_and_reduced(x: Array, axes: int) -> tuple[list[Axis], list[Axis]]:
    """`axes` has a bit for each reduced axis. Those come with the longest steps first."""
    listed = list(enumerate(zip(x.shape, x.strides, strict=True)))
    kept = merged(((size, (step,)) for at, (size, step) in listed if not axes >> at & 1), 1)
    chosen = [(size, (step,)) for at, (size, step) in listed if axes >> at & 1]
    return kept, merged(sorted(chosen, key=lambda axis: -abs(axis[1][0])), 1)


def columns(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """The shape, and then each operand's steps."""
    sizes, steps = zip(*axes, strict=True)
    return [sizes, *zip(*steps, strict=True)]
