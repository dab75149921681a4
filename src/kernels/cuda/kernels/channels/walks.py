"""Going down the columns of a batch image by image, and adding up what the blocks found."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ....arrays.array import Array
from ....arrays.planning import planned
from ....launchers.views import reshape
from ...common.aliases import DeviceFunction, Pointer, Real, Sizes
from ...common.arrivals import arrives_last, new_counters
from ...common.lanes import Walk, fill, lanes, own_columns, walk_for, width_for
from ...common.rows import team
from ...language import block, device_function, divide, stored, thread
from ...runtime.gpu import Gpu

# Where a block's sums for an image go: the result, the partial sums, their counters and a divisor.
ImageSums = tuple[Pointer, Pointer, Pointer, Real]
IMAGE_SUMS = "*{0} *{0} *int64 {0}"
BATCH_WALK = "int64[6] int64[2]"
# A thread's constants take so many registers that few threads fit on a processor. Their loads alone
# would leave the memory idle, so each also prefetches the row that is so many steps ahead.
AHEAD = 2


class BatchWalk(NamedTuple):
    """The `walk` is over one image. Its blocks make a team, and the `teams` share the images."""

    walk: Walk
    images: int
    teams: int

    @property
    def grid(self) -> tuple[int, int]:
        blocks, threads = self.walk.grid
        return blocks * self.teams, threads

    @property
    def splits(self) -> int:
        """How many blocks share a column."""
        return self.walk.splits * self.teams

    @property
    def arguments(self) -> tuple[Sizes, Sizes]:
        return self.walk, (self.images, self.teams)


def batch_walk(gpu: Gpu, images: int, x: Array, *others: Array | None) -> BatchWalk:
    """For arrays of (outer, channels, inner). One image may stand for the whole batch."""
    if not x.size:
        return BatchWalk(Walk(0, 1, 1, 0, 1, 1), 0, 0)
    rows, columns = x.shape[0], x.shape[1] * x.shape[2]
    width = width_for(gpu, *(each and reshape(each, (rows, columns)) for each in (x, *others)))
    walk = walk_for(gpu, rows // images, columns, width)
    blocks, threads = walk.grid
    most = max(gpu.most_blocks // 2, 2) * max(gpu.block // threads, 1) // (blocks // walk.splits)
    splits = max(min(walk.splits, most // images), 1)
    return BatchWalk(walk._replace(splits=splits), images, max(min(images, most // splits), 1))


@device_function
def _groups(walk: Sizes) -> int:
    """How many blocks lie side by side."""
    return int(divide(walk[1] + walk[2] * walk[4] - 1, walk[2] * walk[4])[0])


@device_function
def own_images(walk: Sizes) -> tuple[int, ...]:
    """This thread's first image, and then what `own_columns` gives, with the rows of an image."""
    image = divide(block(), _groups(walk) * walk[3])[0]
    column, first, step, end, split = own_columns(walk)
    return image, column, max(first - image * step, 0), step, end, split


def image_sums(out: Array, over: BatchWalk, divisor: float) -> tuple[object, ...]:
    """The `ImageSums` of a launch."""
    if over.walk.splits == 1:
        return out, None, None, divisor
    partial = planned((over.images, over.walk.splits, over.walk.columns), stored(out.dtype))
    return out, partial, new_counters(over.images * over.grid[0] // over.splits), divisor


@functools.cache
def image_sums_writer(dtype: str, width: int) -> DeviceFunction:
    """A device function that a whole block calls, for an image's sums over its rows.

    The last block of the team to arrive adds up theirs, always in the same order.
    """
    zero, (read, write, add_down) = np.dtype(dtype).type(0), lanes(width)

    @device_function
    def write_sums(to: ImageSums, sums: Pointer, scratch: Pointer, walk: Sizes, image: int) -> None:
        (out, partial, arrivals, divisor), (_, columns, across, splits, _, down) = to, walk
        groups, is_last = _groups(walk), True
        (split, group), (row, over) = divide(block(), groups), divide(thread(), across)
        column = (group * across + over) * width
        add_down(sums, 0, scratch, walk)
        if splits > 1:
            first = image * splits * columns + column
            if row == 0 and column < columns:
                write(partial, first + divide(split, splits)[1] * columns, sums, 0)
            is_last = arrives_last(arrivals, image * groups + group, splits)
            if is_last:
                fill(sums, width, zero)
                for other in range(row, splits if column < columns else 0, down):
                    parts = read(partial, first + other * columns)
                    for lane in range(width):
                        sums[lane] += parts[lane]
                add_down(sums, 0, scratch, walk)
        if is_last and row == 0 and column < columns:
            for lane in range(width):
                sums[lane] /= divisor
            write(out, image * columns + column, sums, 0)

    return write_sums


@functools.cache
def joining(dtype: str) -> DeviceFunction:
    """A device function that a whole block calls, for a channel's two sums."""
    zero, (place, total, _) = np.dtype(dtype).type(0), team(True)

    @device_function
    def join(partial: Pointer, channel: int, sizes: Sizes, scratch: Pointer) -> tuple[Real, Real]:
        (_, channels, inner, splits), (_, _, member, size) = sizes, place()
        first = second = zero
        for number in range(member, splits * inner, size):
            split, within = divide(number, inner)
            at = (2 * split * channels + channel) * inner + within
            first, second = first + partial[at], second + partial[at + channels * inner]
        return total(first, scratch), total(second, scratch)

    return join


def channel_grid(gpu: Gpu, x: Array) -> tuple[int, int]:
    """For a kernel in which a block joins each channel's sums."""
    return min(max(x.shape[1], 1), gpu.most_blocks), gpu.block
