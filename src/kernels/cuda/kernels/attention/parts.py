"""The device functions that attention's forward and backward kernels share."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...common.aliases import DeviceFunction, Pointer, Real, Sizes, Strides
from ...common.lanes import lanes
from ...common.tiles import (
    Matrix,
    Tiling,
    corner_of,
    for_each_quad,
    matrix_reader,
    multiplier,
    outer_products,
    pitch_of,
    stager,
    store_quad,
)
from ...language import (
    SIMULATED,
    block,
    device_function,
    divide,
    load4,
    load8,
    low_word,
    maths,
    registers,
    shared,
    sync_block,
    thread,
)
from ..random import word_at

SQUARE = 16  # a thread's sums
STEPS = "int64[5] "  # an array's four, and whether its features go by fours
# Beyond these, a log-sum-exp has lost the digits of its sum, or a rounded mask may have moved it.
_LARGEST_LOG_SUM, _LARGEST_MASKED_LOG_SUM = np.float32(32768), np.float32(128)


def tiling_for(dtype: str) -> Tiling:
    """At this depth, a product's stages take just the room of its result."""
    side = 16 if SIMULATED else 256 // np.dtype(dtype).itemsize
    return Tiling(dtype, side, side, 4, side // 4)


@device_function
def head_of(x: Pointer, steps: Strides, sample: int, head: int, lines: int) -> Matrix:
    return x, sample * steps[0] + head * steps[1], steps[2], steps[3], lines, steps[4]


@device_function
def share_of(sizes: Sizes, length: int, side: int) -> Sizes:
    """The block's head among all, its sample, head and key head, its first line and its chunk."""
    rest, chunk = divide(block(), sizes[6])
    number, own = divide(rest, divide(length + side - 1, side)[0])
    sample, head = divide(number, sizes[0])
    heads = low_word(number), low_word(sample), low_word(head), low_word(divide(head, sizes[1])[0])
    return heads[0], heads[1], heads[2], heads[3], low_word(own) * side, low_word(chunk)


@device_function
def diagonal_of(offset: Pointer, queries: int, keys: int, flags: Sizes) -> int:
    """How many keys further than its own place a query sees."""
    causal, has_offset = flags[0], flags[1]
    given = min(max(offset[0], -queries), keys) if has_offset else 0
    return given if causal else keys


class _Parts(NamedTuple):
    """Device functions. The whole block must call the first two."""

    inner_products: DeviceFunction
    weigh: DeviceFunction
    store: DeviceFunction
    bias_of: DeviceFunction
    kept: DeviceFunction


@functools.cache
def parts_of(tiling: Tiling) -> _Parts:
    real, (dtype, side, _, _, depth) = np.dtype(tiling.dtype).type, tiling
    corner, pitch = corner_of(tiling), pitch_of(side)
    add, write = outer_products(tiling), lanes(4).write
    zero, one, lowest, half = real(0), real(1), real(-math.inf), side // 2
    multiply = multiplier(tiling, matrix_reader(dtype, True), matrix_reader(dtype, True))
    begin, fetch, put = stager(matrix_reader(dtype, False), side, half, tiling.threads)
    loads, store_all = side * half // tiling.threads, for_each_quad(tiling, store_quad)

    @device_function
    def inner_products(
        tile: Pointer, a: Matrix, top: int, b: Matrix, edge: int, features: int
    ) -> None:
        sums, (row, column) = registers(real, SQUARE), corner()
        multiply(sums, tile, a, top, b, edge, 0, features)
        sync_block()
        for at in range(4):
            write(tile, (row + at) * pitch + column, sums, 4 * at)
        sync_block()

    @device_function
    def add_unless_hidden(
        sums: Pointer, tile: Pointer, first: int, staging: Pointer, count: int
    ) -> None:
        row, column = corner()
        for k in range(count):
            weights = load4(tile, first + k * pitch + row)
            values = load4(staging, k * pitch + column)
            for at in range(SQUARE):
                weight = weights[at >> 2]
                if weight != zero or maths.copysign(one, weight) > zero:
                    sums[at] += weight * values[at & 3]

    @device_function
    def weigh(
        sums: Pointer, room: Any, tile: Pointer, x: Matrix, first: int, features: Sizes
    ) -> None:
        """Add the lines of `x` from `first` on, times their weights. `features` is a range.

        The room is for half a tile, and for a flag that is set once a value is not finite.
        """
        (staging, doubtful), turned = room, (x[0], x[1], x[3], x[2], features[1], x[5])
        held, left = registers(real, loads), min(side, x[4] - first)
        cursor, start = fetch(held, turned, begin(turned, features[0], first), left), 0
        while left > 0:
            put(staging, 0, held)
            probe = zero
            for at in range(loads):
                probe += held[at] * zero
            if probe != zero:
                doubtful[0] = one
            sync_block()
            left -= half
            cursor = fetch(held, turned, cursor, left)
            if doubtful[0] == zero:
                add(sums, tile, start, staging, 0)
                add(sums, tile, start + depth * pitch, staging, depth * pitch)
            else:
                add_unless_hidden(sums, tile, start, staging, min(left + half, half))
            start += half * pitch
            sync_block()

    @device_function
    def store(x: Matrix, sums: Pointer, top: int, features: Sizes) -> None:
        target = x[0], x[1] + top * x[2] + features[0] * x[3], x[2], x[3], x[4] - top, x[5]
        store_all(0, (sums, (target, features[1] - features[0], 0)))

    @device_function
    def bias_of(mask: Matrix, has_mask: int, query: int, key: int, limits: Sizes) -> Real:
        """What is added to a pair's score. It is -inf if the pair is masked, or does not exist."""
        queries, keys, diagonal = limits
        if query >= queries or key >= keys or key - query > diagonal:
            return lowest
        return mask[0][mask[1] + query * mask[2] + key * mask[3]] if has_mask else zero

    @device_function
    def kept(dropout: Any, number: int) -> Real:
        """Dropout's factor for a weight, which are numbered by head, key and query."""
        drops, key, threshold, scale = dropout
        if not drops:
            return one
        return scale if real(word_at(key, number) >> 8) >= threshold else zero

    return _Parts(inner_products, weigh, store, bias_of, kept)


@functools.cache
def doubts_of(tiling: Tiling) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions about cuDNN's results. The first two are one thread's share of a block's."""
    real, side, count = np.float32, tiling.width, tiling.threads
    zero, one, endless, eights = real(0), real(1), real(math.inf), side // 8

    @device_function
    def is_not_finite(x: Matrix, top: int, features: Sizes) -> bool:
        probe = zero
        for at in range(thread(), side * eights, count):
            row, part = divide(at, eights)
            if top + row < x[4] and features[0] + 8 * part < features[1]:
                values = load8(x[0], x[1] + (top + row) * x[2] + features[0] + 8 * part)
                for lane in range(8):
                    probe += values[lane] * zero
        return bool(probe != zero)

    @device_function
    def is_too_large(log_sums: Pointer, first: int, length: int, has_mask: int) -> bool:
        """Infinity is how we write that a query sees no key."""
        limit, found = _LARGEST_MASKED_LOG_SUM if has_mask else _LARGEST_LOG_SUM, False
        for at in range(first + thread(), first + length, count):
            found = found or not (abs(log_sums[at]) < limit or log_sums[at] == endless)
        return found

    @device_function
    def in_any_thread(found: bool) -> bool:
        flag = shared(real, 1)
        flag[0] = zero
        sync_block()
        if found:
            flag[0] = one
        sync_block()
        return bool(flag[0] != zero)

    return is_not_finite, is_too_large, in_any_thread
