"""The matrix product in Numba: tiles in shared memory, and a square of sums for each thread."""

from __future__ import annotations

import numpy as np

from ..language import (
    Program,
    block,
    device_function,
    divide,
    load4,
    registers,
    shared,
    specialised,
    sync_block,
    thread,
)
from .aliases import DeviceFunction, Pointer, Sizes, Strides

_DEPTH = 8  # of a tile
# A block's side, and that of a thread's square.
TILES = {"float32": ((128, 8), (64, 4), (32, 4)), "float64": ((64, 4), (32, 4))}


@specialised
def tiled_product(dtype: str, side: int, span: int, a_by_depth: bool, b_by_depth: bool) -> Program:
    """Steps are (outer batch, inner batch, row, column). The flags say how operands lie in memory.

    The next tiles are fetched into registers while the present ones are multiplied.
    """
    real, across = np.dtype(dtype).type, side // span
    zero, count, pitch = real(0), across * across, side + 4  # the padding spreads the banks
    loads, stage, quads = side * _DEPTH // count, _DEPTH * pitch, span // 4
    both_stages, square, apart = 2 * stage, span * span, side // quads

    def loader(by_depth: bool) -> tuple[DeviceFunction, DeviceFunction]:
        @device_function
        def place(number: int) -> tuple[int, int]:
            """Neighbouring threads read neighbouring elements."""
            quotient, rest = divide(thread() + number * count, _DEPTH if by_depth else side)
            return (quotient, rest) if by_depth else (rest, quotient)

        @device_function
        def fetch(
            held: Pointer, x: Pointer, first: int, steps: Strides, lines: int, depth: int
        ) -> None:
            for number in range(loads):
                line, k = place(number)
                inside = line < lines and k < depth
                held[number] = x[first + line * steps[0] + k * steps[1]] if inside else zero

        @device_function
        def put(tile: Pointer, start: int, held: Pointer) -> None:
            for number in range(loads):
                line, k = place(number)
                tile[start + k * pitch + line] = held[number]

        return fetch, put

    (fetch_a, put_a), (fetch_b, put_b) = loader(a_by_depth), loader(b_by_depth)

    @device_function
    def read_line(line: Pointer, tile: Pointer, start: int) -> None:
        for quad in range(quads):
            four = load4(tile, start + quad * apart)
            line[4 * quad], line[4 * quad + 1] = four[0], four[1]
            line[4 * quad + 2], line[4 * quad + 3] = four[2], four[3]

    def kernel(
        out: Pointer, a: Pointer, b: Pointer, sizes: Sizes, to: Strides, sa: Strides, sb: Strides
    ) -> None:
        rows, columns, depth, inner_batch, adding = sizes
        a_tiles, b_tiles = shared(real, both_stages), shared(real, both_stages)
        next_a, next_b = registers(real, loads), registers(real, loads)
        left, right, sums = registers(real, span), registers(real, span), registers(real, square)
        rest, tile_column = divide(block(), divide(columns + side - 1, side)[0])
        matrix, tile_row = divide(rest, divide(rows + side - 1, side)[0])
        outer, inner = divide(matrix, inner_batch)
        top, edge = tile_row * side, tile_column * side
        down, over = divide(thread(), across)
        at_a = outer * sa[0] + inner * sa[1] + top * sa[2]
        at_b = outer * sb[0] + inner * sb[1] + edge * sb[3]
        for number in range(square):
            sums[number] = zero
        fetch_a(next_a, a, at_a, (sa[2], sa[3]), rows - top, depth)
        fetch_b(next_b, b, at_b, (sb[3], sb[2]), columns - edge, depth)
        start = 0
        for remaining in range(depth - _DEPTH, -_DEPTH, -_DEPTH):
            put_a(a_tiles, start, next_a)
            put_b(b_tiles, start, next_b)
            sync_block()
            at_a, at_b = at_a + _DEPTH * sa[3], at_b + _DEPTH * sb[2]
            fetch_a(next_a, a, at_a, (sa[2], sa[3]), rows - top, remaining)
            fetch_b(next_b, b, at_b, (sb[3], sb[2]), columns - edge, remaining)
            for k in range(_DEPTH):
                read_line(left, a_tiles, start + k * pitch + 4 * down)
                read_line(right, b_tiles, start + k * pitch + 4 * over)
                for i in range(span):
                    for j in range(span):
                        sums[i * span + j] += left[i] * right[j]
            start = stage - start
        for i in range(span):
            row = top + (i >> 2) * apart + 4 * down + (i & 3)
            for j in range(span):
                column = edge + (j >> 2) * apart + 4 * over + (j & 3)
                if row < rows and column < columns:
                    at = outer * to[0] + inner * to[1] + row * to[2] + column * to[3]
                    out[at] = out[at] + sums[i * span + j] if adding else sums[i * span + j]

    return Program(kernel, f"*{dtype} " * 3, "int64[5]", "int64[4] " * 3)
