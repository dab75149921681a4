"""A stable sort of each row, which keeps only the first `count` of every sorted run.

A block sorts a tile by a bitonic network, four stages at a time in registers. Once runs are as long
as `count`, each merge drops the worse half, so a selection costs little more than reading its row.
If few of each tile are kept, those are sorted in turn. Otherwise the tiles are merged in pairs.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...arrays.array import Array, empty
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.elementwise import contiguous
from ...launchers.sorting import select_first
from ...launchers.views import permute, reshape
from ..common.aliases import DeviceFunction, Element, Pointer, Sizes
from ..language import (
    SIMULATED,
    WARP,
    Program,
    block,
    blocks,
    device_function,
    divide,
    float_bits,
    grid_thread,
    grid_threads,
    low_word,
    registers,
    shared,
    specialised,
    stored,
    sync_block,
    thread,
    threads,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, variant

_HELD = 16  # by each thread of a network
_MOST_THREADS = 4 if SIMULATED else 256
_TILE = _HELD * _MOST_THREADS
_ROOM = _TILE + _TILE // _HELD  # a gap after each thread's share spreads the banks
_MERGED = 9  # by each thread of a merge
_LAST = 2**63 - 1


@functools.cache
def _ranking(dtype: str) -> DeviceFunction:
    """Gives integers that are in the elements' order. Both zeros tie, and so does every NaN."""
    if not dtype.startswith("float"):
        return device_function(lambda x: int(x) + 0)
    largest, signed = (_LAST, np.int64) if dtype == "float64" else (2**31 - 1, np.int32)

    @device_function
    def rank(x: Element) -> Any:
        bits = float_bits(x)
        return int(signed(largest) if x != x else signed(~largest - bits) if bits < 0 else bits)

    return rank


@functools.cache
def _network(wide: bool) -> tuple[DeviceFunction, ...]:
    """An item is a rank and a place, so no two tie. Unless the rank is `wide`, one word has both.

    Items are kept in a pair of pointers, of which only wide ones use the second.
    """

    @device_function
    def get(items: Any, at: int) -> Any:
        return items[0][at], items[1][at] + 0 if wide else 0

    @device_function
    def put(items: Any, at: int, item: Any) -> None:
        items[0][at] = item[0]
        if wide:
            items[1][at] = item[1]

    @device_function
    def precedes(a: Any, b: Any) -> Any:
        return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1])) if wide else a[0] < b[0]

    @device_function
    def exchange(own: Any, gap: int, run: int, falls: bool) -> None:
        """One stage. Every other `run` of items goes the other way."""
        for pair in range(_HELD // 2):
            at = 2 * pair - (pair & (gap - 1))
            a, b = get(own, at), get(own, at + gap)
            swaps = precedes(b, a) != (falls != (at & run != 0))
            put(own, at, b if swaps else a)
            put(own, at + gap, a if swaps else b)

    @device_function
    def last_stages(own: Any, stages: int, falls: bool) -> None:
        if stages > 3:
            exchange(own, 8, 0, falls)
        if stages > 2:
            exchange(own, 4, 0, falls)
        if stages > 1:
            exchange(own, 2, 0, falls)
        exchange(own, 1, 0, falls)

    @device_function
    def sort_own(own: Any, falls: bool) -> None:
        exchange(own, 1, 2, False)
        exchange(own, 2, 4, False)
        exchange(own, 1, 4, False)
        exchange(own, 4, 8, False)
        exchange(own, 2, 8, False)
        exchange(own, 1, 8, False)
        last_stages(own, 4, falls)

    @device_function
    def merge(items: Any, own: Any, me: int, level: int, kept: int, top: int) -> None:
        """Join runs, one rising and one falling, into those that stand for `2**level` items.

        Each has only its first `2**kept`. They rise and fall in turn, except at the `top` level.
        """
        run, member = me >> (kept - 4), me & ((1 << (kept - 4)) - 1)
        falls, left = (level < top) & (run & 1 == 1), kept
        while left:
            low = max(left - 4, 0)
            if run << level < _HELD * threads():
                first = (run << level) + (member >> low << (low + 4)) + (member & ((1 << low) - 1))
                first, step = first + (first >> 4), 17 << low
                for at in range(_HELD):
                    put(own, at, get(items, low_word(first + (low_word(at * step) >> 4))))
                if left == kept and kept < level:
                    other = first + (17 << (level - 5))
                    for at in range(_HELD):
                        a = get(own, at)
                        b = get(items, low_word(other + (low_word(at * step) >> 4)))
                        put(own, at, b if precedes(b, a) else a)
                last_stages(own, left - low, falls)
                for at in range(_HELD):
                    put(items, low_word(first + (low_word(at * step) >> 4)), get(own, at))
            sync_block()
            left = low

    return get, put, sort_own, merge


@specialised
def sort_tiles(dtype: str) -> Program:
    """A team takes each tile, as `2**top` items. `origins` may have the places that `x` came from.

    A tile's results follow those of the one before, in rows that are `pitch` long.
    """
    wide, rank = np.dtype(dtype).itemsize == 8, _ranking(dtype)
    (get, put, sort_own, merge), place_room = _network(wide), _ROOM if wide else 1

    def kernel(keys: Pointer, places: Pointer, x: Pointer, origins: Pointer, sizes: Sizes) -> None:
        rows, length, count, pitch, tiles, top, kept, flip, has_keys, has_places, has_origins = (
            sizes
        )
        items = shared(np.int64, _ROOM), shared(np.int16, place_room)
        own = registers(np.int64, _HELD), registers(np.int32, _HELD)
        # A selection ends in one warp. That differs between blocks, to share out the schedulers.
        me, team = (thread() + WARP * block()) & (threads() - 1), 1 << (top - 4)
        slot, member, teams = me >> (top - 4), me & (team - 1), threads() >> (top - 4)
        for unit in range(block() * teams, rows * tiles, blocks() * teams):
            row, tile = divide(unit + slot, tiles)
            start = row * length + tile * _TILE if row < rows else 0
            size = low_word(min(length - tile * _TILE, _TILE) if row < rows else 0)
            for at in range(_HELD):
                place = low_word(member + at * team)
                key = rank(x[start + (place if place < size else low_word(0))]) ^ flip
                word = key if wide else key << 32 | place
                put(own, at, (word if place < size else _LAST, place))
            sort_own(own, (top > 4) & (me & 1 == 1))
            for at in range(_HELD):
                put(items, (_HELD + 1) * me + at, get(own, at))
            sync_block()
            for level in range(5, top + 1):
                merge(items, own, me, level, min(level, kept), top)
            target = row * pitch + tile * min(count, _TILE)
            for at in range(member, min(size, count), team):
                item = get(items, (_HELD + 1) * slot * team + at + (at >> 4))
                source = start + (item[1] if wide else item[0] & (_TILE - 1))
                if has_keys:
                    keys[target + at] = x[source]
                if has_places:
                    places[target + at] = origins[source] if has_origins else source - row * length
            sync_block()

    pointers = f"*{dtype} *int64 " * 2
    return Program(kernel, pointers, "int64[11]", most_threads=_MOST_THREADS, least_blocks=2)


@functools.cache
def _merging(descending: bool) -> DeviceFunction:
    """A thread makes a few neighbouring results, and finds where they start by bisection."""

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
        made, second = min(min(lefts + rights, count) - skipped, _MERGED), first + gap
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
        for item in range(_MERGED):
            if item < made:
                takes_right = j < right_end and (i >= left_end or precedes(right, left))
                at, end = (j, right_end) if takes_right else (i, left_end)
                own_keys[item], own_places[item] = right if takes_right else left, places[at]
                following = keys[min(at + 1, end - 1)]
                i, j = (i, j + 1) if takes_right else (i + 1, j)
                left, right = (left, following) if takes_right else (following, right)
        return made

    return merge


@specialised
def merge_runs(dtype: str, descending: bool) -> Program:
    """`sharers` threads take each pair of runs. The first run of a pair is `gap` long."""
    kind, merge = np.dtype(dtype).type, _merging(descending)

    def kernel(
        out_keys: Pointer, out_places: Pointer, keys: Pointer, places: Pointer, sizes: Sizes
    ) -> None:
        rows, length, count, pitch, gap, pairs, sharers, has_keys, has_places = sizes
        own = registers(kind, _MERGED), registers(np.int64, _MERGED)
        for index in range(grid_thread(), rows * pairs * sharers, grid_threads()):
            rest, member = divide(index, sharers)
            row, pair = divide(rest, pairs)
            first, skipped = 2 * gap * pair, member * _MERGED
            runs = gap, length - first, count
            made = merge(own, (keys, places), row * length + first, runs, skipped)
            target = row * pitch + pair * min(2 * gap, count) + skipped
            for item in range(_MERGED):
                if has_keys and item < made:
                    out_keys[target + item] = own[0][item]
                if has_places and item < made:
                    out_places[target + item] = own[1][item]

    return Program(kernel, f"*{dtype} *int64 *{dtype} *int64 int64[9]")


def _levels(count: int) -> int:
    return (max(count, _HELD) - 1).bit_length()


def _network_work(name: str, items: int, top: int, kept: int, nbytes: int) -> Work:
    """An exchange is six instructions for two items. Each is at half the rate of a multiply-add."""
    stages = kept * (kept + 1) // 2 + (kept + 1) * (top > kept)
    return Work(name, nbytes, 2 * items * (4 * stages + 30))


def _sort_into(
    gpu: Gpu, keys: Array | None, places: Array | None, x: Array, count: int, descending: bool
) -> None:
    """Write the first `count` values of each sorted row, or their places."""
    (rows, _), dtype = x.shape, stored(x.dtype)
    source: tuple[Array, Array | None] = x, None
    gap = 0  # the length of the sorted runs, if they are to be merged
    while True:
        length = source[0].shape[1]
        span = 2 * gap or _TILE
        runs, each = -(-length // span), min(span, count)
        pitch = (runs - 1) * each + min(length - (runs - 1) * span, each)
        room = planned((rows, pitch), x.dtype), planned((rows, pitch), np.int64)
        made = room if runs > 1 else (keys, places)
        wanted, nbytes = [y is not None for y in made], bytes_of(*made, *source)
        if gap:
            sharers = -(-each // _MERGED)
            sizes = rows, length, count, pitch, gap, runs, sharers, *wanted
            program = merge_runs(dtype, descending)
            gpu.launch_over(program, rows * runs * sharers, *made, *source, sizes)
        else:
            program, top = sort_tiles(dtype), _levels(min(length, _TILE))
            kept, team = min(_levels(count), top), 1 << (top - 4)
            teams = min(_MOST_THREADS // team, 1 << (rows * runs - 1).bit_length())
            grid = min(-(-rows * runs // teams), 4 * gpu.most_blocks), teams * team
            sizes = rows, length, count, pitch, runs, top, kept, -descending, *wanted
            work = _network_work(program.name, rows * runs << top, top, kept, nbytes)
            gpu.launch(program, *grid, *made, *source, (*sizes, source[1] is not None), work=work)
        if runs == 1:
            return
        source, gap = room, each if gap or 4 * count > _TILE else 0


@variant("any_dtype_sorting", "select_first")
def _select_first(gpu: Gpu, launch: Launch) -> None:
    out, x = launch.operands
    _sort_into(gpu, None, out, x, out.shape[1], bool(launch.settings.descending))


@gpu_call(writes=1)
def _sort_rows(gpu: Gpu, out: Array, x: Array, descending: bool) -> None:
    _sort_into(gpu, out, None, x, x.shape[1], descending)


def sorted_values(x: Array, axis: int, descending: bool) -> Array:
    """Takes the place of the CPU's, which leaves it to NumPy."""
    if not x.size:
        return empty(x.shape, x.dtype)
    axes = (*range(axis), *range(axis + 1, x.ndim), axis)
    moved = contiguous(permute(x, axes))
    out = empty((x.size // x.shape[axis], x.shape[axis]), x.dtype)
    _sort_rows(out, reshape(moved, out.shape), descending)
    return permute(reshape(out, moved.shape), tuple(map(axes.index, range(x.ndim))))


def sorting_order(x: Array, axis: int, descending: bool, count: int | None) -> Array:
    """Takes the place of the CPU's, which leaves all but a short selection to NumPy."""
    count = x.shape[axis] if count is None else count
    if x.size and count:
        return select_first(x, axis, descending, count)
    return empty((*x.shape[:axis], count, *x.shape[axis + 1 :]), np.int64)
