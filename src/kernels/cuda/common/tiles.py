"""Products within a kernel: tiles in shared memory, and a square of sums for each thread.

An operand need not lie in memory as a matrix. A `Reader` gives its elements in *quads*: four
neighbours along the *depth* of the product, which is its K axis, or along the operand's *lines*,
which are the rows of A or the columns of B.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..language import (
    SIMULATED,
    Program,
    device_function,
    divide,
    load4,
    low_word,
    registers,
    store_vector,
    sync_block,
    thread,
)
from .aliases import DeviceFunction, Pointer, Sizes
from .lanes import lanes

# A pointer, the first element, the steps between lines and along the depth, the number of lines,
# and whether every quad is dense, aligned, and wholly inside or outside.
Matrix = tuple[Pointer, int, int, int, int, int]


class Tiling(NamedTuple):
    """A block makes `height` by `width` sums, and a thread `span` by `span` of them."""

    dtype: str
    height: int
    width: int
    span: int
    depth: int  # that is staged in shared memory at a time

    @property
    def threads(self) -> int:
        return self.height * self.width // self.span**2

    @property
    def staging(self) -> int:
        """The elements of shared memory for two stages of both operands."""
        return 2 * self.depth * (pitch_of(self.height) + pitch_of(self.width))

    def program(self, kernel: Callable[..., None], *parameters: str) -> Program:
        least = 2 if self.dtype == "float32" else 1  # float64 needs twice the registers
        return Program(kernel, *parameters, most_threads=self.threads, least_blocks=least)

    def blocks(self, rows: int, columns: int) -> int:
        return -(-rows // self.height) * -(-columns // self.width)


def pitch_of(side: int) -> int:
    """Between the rows of a tile in shared memory. The padding spreads the banks."""
    return side + 4


def tilings(dtype: str) -> list[Tiling]:
    """The largest first. Two blocks of 128 by 128 would not fit a processor's registers."""
    shapes = [(128, 64, 8, 8)] if dtype == "float32" else []
    shapes += [(64, 64, 4, 16), (32, 32, 4, 16)]
    return [Tiling(dtype, *x) for x in ([(64, 64, 8, 4), (16, 16, 4, 4)] if SIMULATED else shapes)]


def tiling_for(dtype: str, rows: int, columns: int, least_blocks: float) -> Tiling:
    """The largest that gives enough blocks, and that wastes little."""
    *larger, smallest = tilings(dtype)
    for tiling in larger:
        blocks = tiling.blocks(rows, columns)
        if blocks >= least_blocks and 0.7 * blocks * tiling.height * tiling.width <= rows * columns:
            return tiling
    return smallest


class Reader(NamedTuple):
    """Device functions, which keep a thread's place in an operand in a cursor of their own."""

    by_depth: bool  # the way that quads lie
    start: DeviceFunction  # (operand, line, k) -> the cursor
    advance: DeviceFunction  # (operand, cursor, distance along the depth) -> the cursor
    read: DeviceFunction  # (registers, the first of those, operand, cursor, the depth that is left)


@functools.cache
def matrix_reader(dtype: str, by_depth: bool) -> Reader:
    zero = np.dtype(dtype).type(0)

    @device_function
    def start(x: Matrix, line: int, k: int) -> Sizes:
        return x[1] + line * x[2] + k * x[3], low_word(min(max(x[4] - line, 0), 4))

    @device_function
    def advance(x: Matrix, cursor: Sizes, distance: int) -> Sizes:
        return cursor[0] + distance * x[3], cursor[1]

    @device_function
    def read(held: Pointer, first: int, x: Matrix, cursor: Sizes, left: int) -> None:
        at, lines = cursor
        held[first] = held[first + 1] = held[first + 2] = held[first + 3] = zero
        if lines > 0 and left > 0:
            if x[5]:
                held[first], held[first + 1], held[first + 2], held[first + 3] = load4(x[0], at)
            else:
                for lane in range(4):
                    if lane < (left if by_depth else lines):
                        held[first + lane] = x[0][at + lane * (x[3] if by_depth else x[2])]

    return Reader(by_depth, start, advance, read)


def stager(
    reader: Reader, side: int, depth: int, threads: int
) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions that bring `side` lines, `depth` at a time, to registers and then a tile."""
    (by_depth, start, advance, read), write = reader, lanes(4).write
    quads, pitch = side * depth // (4 * threads), pitch_of(side)
    apart = depth // quads  # along the depth, between one thread's quads
    sharers = apart // 4 if by_depth else side // 4

    @device_function
    def place() -> tuple[int, int]:
        """This thread's line and depth. Neighbouring threads read neighbouring quads."""
        quotient, rest = divide(thread(), sharers)
        return (quotient, 4 * rest) if by_depth else (4 * rest, quotient)

    @device_function
    def begin(operand: Any, first_line: int, first_k: int) -> Any:
        line, k = place()
        return start(operand, first_line + line, first_k + k)

    @device_function
    def fetch(held: Pointer, operand: Any, cursor: Any, left: int) -> Any:
        for quad in range(quads):
            read(held, 4 * quad, operand, cursor, left - place()[1] - quad * apart)
            cursor = advance(operand, cursor, apart)
        return cursor

    @device_function
    def put(tile: Pointer, first: int, held: Pointer) -> None:
        line, k = place()
        for quad in range(quads):
            at = first + (k + quad * apart) * pitch + line
            if by_depth:
                for lane in range(4):
                    tile[at + lane * pitch] = held[4 * quad + lane]
            else:
                write(tile, at, held, 4 * quad)

    return begin, fetch, put


def unrolled(count: int, body: DeviceFunction) -> DeviceFunction:
    """Calls `body(first + n, given)` for each n below a power of two.

    The compiler would keep a loop with a long body, and the registers that it indexes would spill.
    """
    if count == 1:
        return body
    half, later = unrolled(count // 2, body), count // 2

    @device_function
    def both(first: int, given: Any) -> None:
        half(first, given)
        half(first + later, given)

    return both


@functools.cache
def corner_of(tiling: Tiling) -> DeviceFunction:
    """A device function that gives the first row and column of this thread's square.

    A square of eight has its second four half a tile further on.
    """
    across = tiling.width // tiling.span

    @device_function
    def corner() -> tuple[int, int]:
        down, over = divide(thread(), across)
        return 4 * down, 4 * over

    return corner


def for_each_quad(tiling: Tiling, use: DeviceFunction) -> DeviceFunction:
    """A device function `(0, (sums, target))`.

    It calls `use(target, row, column, sums, first)` for each four sums that lie side by side.
    """
    corner, quads = corner_of(tiling), tiling.span // 4
    lower, further = tiling.height // 2, tiling.width // 2

    @device_function
    def one(number: int, given: Any) -> None:
        (row, column), (i, quad) = corner(), divide(number, quads)
        row, column = row + (i >> 2) * lower + (i & 3), column + quad * further
        use(given[1], row, column, given[0], 4 * number)

    return unrolled(tiling.span * quads, one)


@device_function
def store_quad(target: Any, row: int, column: int, sums: Pointer, first: int) -> None:
    """The target is a `Matrix`, its number of columns, and whether to add to what it holds."""
    (x, start, row_step, column_step, rows, by_fours), columns, adding = target
    at = start + row * row_step + column * column_step
    if row >= rows or column >= columns:
        return
    if by_fours and not adding:
        store_vector(x, at, (sums[first], sums[first + 1], sums[first + 2], sums[first + 3]))
        return
    for lane in range(4):
        if column + lane < columns:
            place = at + lane * column_step
            x[place] = x[place] + sums[first + lane] if adding else sums[first + lane]


@functools.cache
def outer_products(tiling: Tiling) -> DeviceFunction:
    """A device function that adds those of `depth` rows of two tiles in shared memory."""
    real, (_, height, width, span, depth) = np.dtype(tiling.dtype).type, tiling
    corner = corner_of(tiling)
    quads, a_pitch, b_pitch = span // 4, pitch_of(height), pitch_of(width)

    @device_function
    def read_line(line: Pointer, tile: Pointer, start: int, side: int) -> None:
        for quad in range(quads):
            four = load4(tile, start + quad * (side >> 1))
            line[4 * quad], line[4 * quad + 1], line[4 * quad + 2], line[4 * quad + 3] = four

    @device_function
    def add_one(k: int, given: Any) -> None:
        (sums, a, a_first, b, b_first), (row, column) = given, corner()
        left, right = registers(real, span), registers(real, span)
        read_line(left, a, a_first + k * a_pitch + row, height)
        read_line(right, b, b_first + k * b_pitch + column, width)
        for i in range(span):
            for j in range(span):
                sums[i * span + j] += left[i] * right[j]

    add_all = unrolled(depth, add_one)

    @device_function
    def add(sums: Pointer, a: Pointer, a_first: int, b: Pointer, b_first: int) -> None:
        add_all(0, (sums, a, a_first, b, b_first))

    return add


def multiplier(tiling: Tiling, a_reader: Reader, b_reader: Reader) -> DeviceFunction:
    """The next stage is fetched into registers while the present one is multiplied."""
    real, (_, height, width, span, depth) = np.dtype(tiling.dtype).type, tiling
    begin_a, fetch_a, put_a = stager(a_reader, height, depth, tiling.threads)
    begin_b, fetch_b, put_b = stager(b_reader, width, depth, tiling.threads)
    a_loads, b_loads = height * depth // tiling.threads, width * depth // tiling.threads
    zero, square, add = real(0), span * span, outer_products(tiling)
    stage, second = tiling.staging // 2, depth * pitch_of(height)

    @device_function
    def multiply(
        sums: Pointer, staging: Pointer, a: Any, top: int, b: Any, edge: int, start: int, end: int
    ) -> None:
        """a's lines from `top` by b's from `edge`, over a depth. The whole block must call.

        Other threads may still be reading `staging` when this returns.
        """
        next_a, next_b = registers(real, a_loads), registers(real, b_loads)
        for number in range(square):
            sums[number] = zero
        first, left = 0, end - start
        at_a = fetch_a(next_a, a, begin_a(a, top, start), left)
        at_b = fetch_b(next_b, b, begin_b(b, edge, start), left)
        while left > 0:
            put_a(staging, first, next_a)
            put_b(staging, first + second, next_b)
            sync_block()
            left -= depth
            at_a, at_b = fetch_a(next_a, a, at_a, left), fetch_b(next_b, b, at_b, left)
            add(sums, staging, first, staging, first + second)
            first = stage - first

    return multiply
