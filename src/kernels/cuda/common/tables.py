"""One launch for many arrays. Each has a row in a table, and some of the blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...arrays.array import Array
from ..language import block, device_function, thread, threads
from ..runtime.gpu import Gpu
from .aliases import Pointer

_FIRST_BLOCK, _BLOCKS, HEADER = range(3)  # the columns before a kernel's own


def table_for(gpu: Gpu, rows: Iterable[tuple[int, Sequence[int]]]) -> tuple[Array, int]:
    """The table and its count of blocks, from the threads that each row wants and its columns."""
    listed, grid = [], 0
    for wanted, row in rows:
        share = min(-(-wanted // gpu.block) or 1, gpu.most_blocks)
        listed.append([grid, share, *row])
        grid += share
    return gpu.table(listed), grid


@device_function
def own_row(table: Pointer, rows: int, width: int) -> tuple[int, int, int]:
    """Where this block's row starts, and this thread's number among how many share the row."""
    low, high = 0, rows
    while high - low > 1:
        middle = (low + high) >> 1
        if table[middle * width + _FIRST_BLOCK] <= block():
            low = middle
        else:
            high = middle
    row = low * width
    first = (block() - table[row + _FIRST_BLOCK]) * threads() + thread()
    return row, first, table[row + _BLOCKS] * threads()
