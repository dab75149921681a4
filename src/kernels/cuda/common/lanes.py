"""Kernels whose threads each take `width` neighbouring elements: one, four or eight."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...arrays.array import Array, is_bfloat16
from ..language import (
    block,
    device_function,
    divide,
    load4,
    load8,
    store_vector,
    sync_block,
    thread,
    threads,
)
from ..runtime.gpu import Gpu
from .aliases import DeviceFunction, Element, Pointer, Sizes

FOLDING_ROOM = 8 * 256  # the elements of shared memory that `add_down` needs
_MOST_ACROSS = 32
_FEWEST_ROWS = 4  # that repay a thread for finding its columns


class Lanes(NamedTuple):
    """Device functions."""

    read: DeviceFunction  # (x, at) -> a tuple
    write: DeviceFunction  # (out, at, registers, the first of those)
    # (registers, the first of those, scratch, walk): the top row of a block's threads gets the sums
    # of their columns. The whole block must call it.
    add_down: DeviceFunction


@device_function
def _four(values: Pointer, first: int) -> tuple[Element, ...]:
    return values[first], values[first + 1], values[first + 2], values[first + 3]


@functools.cache
def lanes(width: int) -> Lanes:
    def write_one(out: Pointer, at: int, values: Pointer, first: int) -> None:
        out[at] = values[first]

    def write_four(out: Pointer, at: int, values: Pointer, first: int) -> None:
        store_vector(out, at, _four(values, first))

    def write_eight(out: Pointer, at: int, values: Pointer, first: int) -> None:
        store_vector(out, at, _four(values, first) + _four(values, first + 4))

    load = load4 if width == 4 else load8
    read = device_function((lambda x, at: load(x, at)) if width > 1 else lambda x, at: (x[at],))
    write = device_function({1: write_one, 4: write_four, 8: write_eight}[width])

    @device_function
    def add_down(values: Pointer, first: int, scratch: Pointer, walk: Sizes) -> None:
        gap = threads() >> 1
        while gap >= walk[2]:
            if gap <= thread() < 2 * gap:
                write(scratch, width * thread(), values, first)
            sync_block()
            if thread() < gap:
                below = read(scratch, width * (thread() + gap))
                for lane in range(width):
                    values[first + lane] += below[lane]
            gap >>= 1
        sync_block()

    return Lanes(read, write, add_down)


@functools.cache
def sums_writer(width: int) -> DeviceFunction:
    """A device function that a whole block calls, to write two sums as (splits, 2, columns)."""
    _, write, add_down = lanes(width)

    @device_function
    def write_sums(
        out: Pointer, sums: Pointer, scratch: Pointer, walk: Sizes, column: int, split: int
    ) -> None:
        add_down(sums, 0, scratch, walk)
        add_down(sums, width, scratch, walk)
        if split >= 0:
            write(out, 2 * split * walk[1] + column, sums, 0)
            write(out, (2 * split + 1) * walk[1] + column, sums, width)

    return write_sums


def is_aligned(gpu: Gpu, array: Array, width: int = 4) -> bool:
    return not gpu.address(array) % min(16, width * array.dtype.itemsize)


def _is_made_of(gpu: Gpu, x: Array, width: int) -> bool:
    outer = [step for size, step in zip(x.shape, x.strides, strict=True) if size > 1][:-1]
    is_whole = x.strides[-1] == 1 and not any(n % width for n in (x.shape[-1], *outer))
    return is_whole and is_aligned(gpu, x, width)


def width_for(gpu: Gpu, *arrays: Array | None, most: int = 8) -> int:
    """How many neighbours along the last axis a thread takes. The arrays must be resident.

    That is 16 bytes of bfloat16 or of float32 if the layouts allow.
    """
    given = list(filter(None, arrays))
    widths = (8, 4) if most == 8 and any(is_bfloat16(x.dtype) for x in given) else (4,)
    return next((n for n in widths if all(_is_made_of(gpu, x, n) for x in given)), 1)


@device_function
def fill(values: Pointer, count: int, value: Element) -> None:
    for at in range(count):
        values[at] = value


class Walk(NamedTuple):
    """How threads go down the columns of a matrix. Each keeps to `width` of them.

    A block has `across` threads side by side, and `splits` blocks share the rows.
    """

    rows: int
    columns: int
    across: int
    splits: int
    width: int
    down: int

    @property
    def grid(self) -> tuple[int, int]:
        """The blocks, and the threads of each."""
        return self.splits * -(-self.columns // (self.across * self.width)), self.across * self.down


def walk_for(gpu: Gpu, rows: int, columns: int, width: int, fewest: int = _FEWEST_ROWS) -> Walk:
    """`fewest` is how many rows a thread should have."""
    groups = -(-columns // _MOST_ACROSS // width)
    across = -(-columns // (groups * width))
    down = 1 << (max(min(gpu.block // across, rows), 1).bit_length() - 1)
    splits = max(min(max(gpu.most_blocks // 2, 2) // groups, -(-rows // (down * fewest))), 1)
    return Walk(rows, columns, across, splits, width, down)


@device_function
def own_columns(walk: Sizes) -> tuple[int, int, int, int, int]:
    """This thread's first column, its first row, the step between its rows, and their end.

    The last is the number of its block's split if the thread is to write sums, and otherwise -1.
    """
    rows, columns, across, splits, width, down = walk
    split, group = divide(block(), divide(columns + across * width - 1, across * width)[0])
    row, over = divide(thread(), across)
    column = (group * across + over) * width
    if column >= columns:
        return 0, 0, 1, 0, -1
    return column, split * down + row, splits * down, rows, -1 if row else split
