"""The copies between two steps of a loop, all in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...arrays.array import Array
from ...arrays.buffers import Storage
from ..common.aliases import Pointer
from ..language import (
    Program,
    divide,
    grid_thread,
    grid_threads,
    load4,
    pointer_at,
    specialised,
    store_vector,
)
from ..runtime.costs import Work
from ..runtime.gpu import Gpu

_CHUNK = 16  # bytes
_COLUMNS = 6


class Move(NamedTuple):
    """A copy between row-major arrays. One of them may have a first axis more, for the steps.

    Moves that name the same `slot` take effect in their order. No others may depend on each other.
    """

    target: Array
    source: Array
    slot: Storage


@specialised
def move_all() -> Program:
    """A row of `table` has a target and a source, each with its step, the bytes, and a shift.

    The shift decides which thread takes which chunk. It is the same for all the moves of a slot, so
    those cannot race, while small moves of other slots go to other threads.
    """

    def kernel(table: Pointer, first: int, end: int, target_at: int, source_at: int) -> None:
        for row in range(first * _COLUMNS, end * _COLUMNS, _COLUMNS):
            to, of = (
                table[row] + target_at * table[row + 1],
                table[row + 2] + source_at * table[row + 3],
            )
            nbytes, own = table[row + 4], divide(grid_thread() + table[row + 5], grid_threads())[1]
            for at in range(own * _CHUNK, nbytes, grid_threads() * _CHUNK):
                if (to | of | nbytes) & (_CHUNK - 1) == 0:
                    store_vector(
                        pointer_at(np.int32, to + at), 0, load4(pointer_at(np.int32, of + at), 0)
                    )
                elif (to | of | nbytes) & 3 == 0:
                    for word in range(at >> 2, min(at + _CHUNK, nbytes) >> 2):
                        pointer_at(np.int32, to)[word] = pointer_at(np.int32, of)[word]
                else:
                    for byte in range(at, min(at + _CHUNK, nbytes)):
                        pointer_at(np.uint8, to)[byte] = pointer_at(np.uint8, of)[byte]

    return Program(kernel, "*int64 int64 int64 int64 int64")


def mover(gpu: Gpu, moves: Sequence[Move]) -> Callable[[range, int, int], None]:
    """A function that launches a range of the moves, given the targets' step and the sources'."""
    rows, shifts, chunks = list[tuple[int, ...]](), dict[Storage, int](), 0
    for target, source, slot in moves:
        nbytes = min(target.size, source.size) * target.dtype.itemsize
        if slot not in shifts:
            shifts[slot] = chunks = chunks + -(-nbytes // _CHUNK)
        to = gpu.address(target), nbytes * (target.ndim > source.ndim)
        of = gpu.address(source), nbytes * (source.ndim > target.ndim)
        rows.append((*to, *of, nbytes, shifts[slot]))
    table, program = gpu.table(rows) if rows else None, move_all()

    def launch(chosen: range, target_at: int, source_at: int) -> None:
        if nbytes := sum(rows[at][4] for at in chosen):
            arguments = table, chosen.start, chosen.stop, target_at, source_at
            gpu.launch_over(
                program, max(chunks, 1), *arguments, work=Work(program.name, 2 * nbytes)
            )

    return launch
