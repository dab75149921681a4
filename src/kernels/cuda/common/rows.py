"""Kernels in which a team of threads takes each row: a warp for a short one, a block for a long."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ..language import (
    WARP,
    Program,
    block,
    blocks,
    device_function,
    grid_thread,
    grid_threads,
    shuffle,
    sync_block,
    thread,
    threads,
)
from ..runtime.gpu import Gpu
from .aliases import DeviceFunction, Pointer, Real
from .formulas import larger

LONGEST_FOR_A_WARP = 1024
MOST_WARPS = 32  # a kernel gives `total` and `largest` this much shared memory


class Team(NamedTuple):
    """Device functions. The last two give every member the result, and all must call them."""

    # () -> the first row, the step between rows, the member's number, the team's size
    place: DeviceFunction
    total: DeviceFunction  # (value, scratch)
    largest: DeviceFunction


@functools.cache
def team(whole_block: bool) -> Team:
    def of_warp() -> tuple[int, ...]:
        return grid_thread() >> 5, grid_threads() >> 5, thread() & (WARP - 1), WARP

    def of_block() -> tuple[int, ...]:
        return block(), blocks(), thread(), threads()

    def folding(combine: DeviceFunction) -> DeviceFunction:
        @device_function
        def in_warp(value: Real, scratch: Pointer) -> Real:
            for shift in range(5):
                value = combine(value, shuffle(value, (thread() & (WARP - 1)) ^ (1 << shift)))
            return value

        @device_function
        def in_block(value: Real, scratch: Pointer) -> Real:
            own = in_warp(value, scratch)
            if thread() & (WARP - 1) == 0:
                scratch[thread() >> 5] = own
            sync_block()
            whole = scratch[0]
            for warp in range(1, threads() >> 5):
                whole = combine(whole, scratch[warp])
            sync_block()
            return whole

        return in_block if whole_block else in_warp

    place = device_function(of_block if whole_block else of_warp)
    return Team(place, folding(device_function(lambda a, b: a + b)), folding(larger))


def is_long(count: int) -> bool:
    return count > LONGEST_FOR_A_WARP


def launch_rows(gpu: Gpu, program: Program, rows: int, count: int, *arguments: object) -> None:
    if not (rows and count):
        return
    if is_long(count):
        grid, size = rows, gpu.block * (2 if count > 8 * LONGEST_FOR_A_WARP else 1)
    else:
        grid, size = -(-rows * WARP // gpu.block), min(rows * WARP, gpu.block)
    gpu.launch(program, min(grid, gpu.most_blocks), size, *arguments)
