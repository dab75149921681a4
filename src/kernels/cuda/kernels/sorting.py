"""A stable merge sort of each row, which keeps only the first `count` of every sorted run.

A block sorts a tile in shared memory. The tiles of a longer row are then merged in pairs. In every
merge a thread makes a few neighbouring results, and finds where they start by bisection.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...arrays.array import Array, empty
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.indexing import select_first
from ..common.aliases import DeviceFunction, Element, Pointer, Sizes
from ..language import (
    SIMULATED,
    Program,
    block,
    blocks,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    registers,
    shared,
    specialised,
    stored,
    sync_block,
    thread,
    threads,
)
from ..runtime.gpu import Gpu, variant

_ITEMS = 9  # for each thread. An odd number spreads the banks
_MOST_THREADS = 4 if SIMULATED else 512
_TILE = _ITEMS * _MOST_THREADS


@functools.cache
def _merging(descending: bool) -> tuple[DeviceFunction, DeviceFunction]:
    @device_function
    def precedes(a: Element, b: Element) -> Any:
        """Strictly. NaN counts as the largest."""
        low, high = (b, a) if descending else (a, b)
        return not low >= high and low == low

    @device_function
    def merge(own: Any, source: Any, first: int, runs: Sizes, skipped: int) -> int:
        """Fill registers with what follows `skipped` results, and say how many there are.

        `runs` are the gap between two runs, the elements from `first` on, and how many are kept.
        """
        (own_keys, own_places), (keys, places), (gap, length, count) = own, source, runs
        lefts, rights = min(gap, length, count), max(min(gap, length - gap, count), 0)
        made, second = min(min(lefts + rights, count) - skipped, _ITEMS), first + gap
        if made <= 0:
            return 0
        low, high = max(skipped - rights, 0), min(skipped, lefts)
        while low < high:
            middle = (low + high) >> 1
            if precedes(keys[second + skipped - 1 - middle], keys[first + middle]):
                high = middle
            else:
                low = middle + 1
        i, j = first + low, second + skipped - low
        left_end, right_end = first + lefts, second + rights
        left, right = keys[min(i, left_end - 1)], keys[j if j < right_end else first]
        for item in range(_ITEMS):
            if item < made:
                takes_right = j < right_end and (i >= left_end or precedes(right, left))
                at, end = (j, right_end) if takes_right else (i, left_end)
                own_keys[item], own_places[item] = right if takes_right else left, places[at]
                following = keys[min(at + 1, end - 1)]
                i, j = (i, j + 1) if takes_right else (i + 1, j)
                left, right = (left, following) if takes_right else (following, right)
        return made

    return precedes, merge


@device_function
def _put(target: Any, first: int, own: Any, count: int, with_keys: int) -> None:
    for item in range(_ITEMS):
        if item < count:
            target[1][first + item] = own[1][item]
            if with_keys:
                target[0][first + item] = own[0][item]


@specialised
def sort_tiles(dtype: str, descending: bool) -> Program:
    """A team of threads takes each tile. `pitch` is that of the results' rows."""
    kind, (precedes, merge) = np.dtype(dtype).type, _merging(descending)

    def kernel(out_keys: Pointer, out_places: Pointer, x: Pointer, sizes: Sizes) -> None:
        rows, length, count, pitch, tiles, team = sizes
        keys, places = shared(kind, _TILE), shared(np.int16, _TILE)
        own_keys, own_places = registers(kind, _ITEMS), registers(np.int16, _ITEMS)
        (slot, member), teams = divide(thread(), team), divide(threads(), team)[0]
        base, mine = slot * team * _ITEMS, member * _ITEMS
        for unit in range(block() * teams, rows * tiles, blocks() * teams):
            row, tile = divide(unit + slot, tiles)
            start = tile * _TILE
            size = min(length - start, _TILE) if row < rows else 0
            for item in range(_ITEMS):
                if member + item * team < size:
                    keys[base + member + item * team] = x[
                        row * length + start + member + item * team
                    ]
            sync_block()
            made = min(size - mine, _ITEMS)
            for item in range(_ITEMS):
                own_keys[item] = keys[base + mine + item] if item < made else kind(0)
                own_places[item] = mine + item
            for turn in range(_ITEMS):
                for pair in range(_ITEMS // 2):
                    a = 2 * pair + (turn & 1)
                    if a + 1 < made and precedes(own_keys[a + 1], own_keys[a]):
                        own_keys[a], own_keys[a + 1] = own_keys[a + 1], own_keys[a]
                        own_places[a], own_places[a + 1] = own_places[a + 1], own_places[a]
            own, sharers = (own_keys, own_places), 1
            while True:
                _put((keys, places), base + mine, own, made, 1)
                sync_block()
                if sharers >= team:
                    break
                first = (member & -2 * sharers) * _ITEMS
                runs = sharers * _ITEMS, size - first, count
                made = merge(own, (keys, places), base + first, runs, mine - first)
                sharers *= 2
                sync_block()
            for at in range(member, min(size, count), team):
                out_places[row * pitch + start + at] = start + places[base + at]
                if tiles > 1:
                    out_keys[row * pitch + start + at] = keys[base + at]
            sync_block()

    return Program(
        kernel, f"*{dtype} *int64 *{dtype} int64[6]", most_threads=_MOST_THREADS, least_blocks=1
    )


@specialised
def merge_runs(dtype: str, descending: bool) -> Program:
    """`sharers` threads take each pair of runs. Only the last merge leaves out the keys."""
    kind, (_, merge) = np.dtype(dtype).type, _merging(descending)

    def kernel(
        out_keys: Pointer, out_places: Pointer, keys: Pointer, places: Pointer, sizes: Sizes
    ) -> None:
        rows, length, count, pitch, gap, pairs, sharers = sizes
        own = registers(kind, _ITEMS), registers(np.int64, _ITEMS)
        for index in range(grid_thread(), rows * pairs * sharers, grid_threads()):
            rest, member = divide(index, sharers)
            row, pair = divide(rest, pairs)
            first, skipped = 2 * gap * pair, member * _ITEMS
            runs = gap, length - first, count
            made = merge(own, (keys, places), row * length + first, runs, skipped)
            _put((out_keys, out_places), row * pitch + first + skipped, own, made, pairs - 1)

    return Program(kernel, f"*{dtype} *int64 *{dtype} *int64 int64[7]")


@variant("any_dtype_sorting", "select_first")
def _select_first(gpu: Gpu, launch: Launch) -> None:
    (out, x), descending = launch.operands, bool(launch.settings.descending)
    (rows, length), count, dtype = x.shape, out.shape[1], stored(x.dtype)

    def room_for(runs: int) -> tuple[Array | None, Array]:
        return (planned(x.shape, x.dtype), planned(x.shape, np.int64)) if runs > 1 else (None, out)

    gap, runs = _TILE, -(-length // _TILE)
    team = 1 << (-(-min(length, _TILE) // _ITEMS) - 1).bit_length()
    teams, made = min(_MOST_THREADS // team, rows * runs), room_for(runs)
    grid = min(-(-rows * runs // teams), 4 * gpu.most_blocks), teams * team
    sizes = rows, length, count, made[1].shape[1], runs, team
    gpu.launch(sort_tiles(dtype, descending), *grid, *made, x, sizes)
    while runs > 1:
        runs, sharers = -(-runs // 2), -(-min(2 * gap, count) // _ITEMS)
        source, made = made, room_for(runs)
        arguments = *made, *source, (rows, length, count, made[1].shape[1], gap, runs, sharers)
        gpu.launch_over(merge_runs(dtype, descending), rows * runs * sharers, *arguments)
        gap *= 2


def sorting_order(x: Array, axis: int, descending: bool, count: int | None) -> Array:
    """Takes the place of the CPU's, which leaves all but a short selection to NumPy."""
    count = x.shape[axis] if count is None else count
    if x.size and count:
        return select_first(x, axis, descending, count)
    return empty((*x.shape[:axis], count, *x.shape[axis + 1 :]), np.int64)
