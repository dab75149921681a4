"""Gathers and scatters. A bad index is noted in the status, and never followed."""

from __future__ import annotations

import math

import numpy as np

from ...arrays.array import Array, scalar
from ...arrays.launch import Launch
from ...launchers.elementwise import cast, copy
from ...launchers.indexing import REFUSED, SKIPPED
from ..common.aliases import Element, Pointer, Sizes, Strides
from ..common.lanes import fill, lanes, width_for
from ..language import (
    Program,
    atomic_add,
    compare_and_swap,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    registers,
    specialised,
    stored,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, variant

_PIECES, _SHORTEST_PIECE = 4, 16
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio, which spreads evenly spaced ids


@device_function
def _report_first_bad_index(
    status: Pointer, indices: Pointer, shape: Sizes, steps: Strides, limits: Sizes
) -> None:
    lowest, length, _, code = limits
    if atomic_add(status, FAULTS, 1) != 0:
        return
    # A broadcast axis is looked at once.
    for outer in range(shape[0] if steps[0] else 1):
        for middle in range(shape[1] if steps[1] else 1):
            for inner in range(shape[2] if steps[2] else 1):
                index = indices[outer * steps[0] + middle * steps[1] + inner * steps[2]]
                if not lowest <= index < length:
                    status[CODE], status[DETAILS], status[DETAILS + 1] = code, index, length
                    return


@specialised
def indexed(action: str, dtype: str, width: int, pieces: int) -> Program:
    """Operands have three axes: (outer, indexed, inner). "wrap" only makes indices positive.

    A gather may move `width` elements at a time, which the inner axis then counts as one. With
    several `pieces`, that axis is so many times as long, and a thread has its loads from each of
    them in flight at once.
    """
    zero = np.dtype(dtype).type(0) if dtype.startswith("float") else 0
    kind, (read, write, _), held = np.dtype(dtype).type, lanes(width), width * pieces

    def gather(picked: Pointer, at: Sizes, table: Pointer, place: Sizes, index: int) -> None:
        found = registers(kind, held)
        fill(found, held, zero)
        if index >= 0:
            for piece in range(pieces):
                values = read(table, place[0] + piece * place[1])
                for lane in range(width):
                    found[piece * width + lane] = values[lane]
        for piece in range(pieces):
            write(picked, at[0] + piece * at[1], found, piece * width)

    def scatter(picked: Pointer, at: Sizes, table: Pointer, place: Sizes, index: int) -> None:
        if index >= 0:
            found = registers(kind, pieces)
            for piece in range(pieces):
                found[piece] = picked[at[0] + piece * at[1]]
            for piece in range(pieces):
                atomic_add(table, place[0] + piece * place[1], found[piece])

    def wrap(picked: Pointer, at: Sizes, table: Pointer, place: Sizes, index: int) -> None:
        picked[at[0]] = max(index, 0)

    act = device_function({"gather": gather, "scatter": scatter, "wrap": wrap}[action])

    def kernel(
        picked: Pointer,
        table: Pointer,
        indices: Pointer,
        status: Pointer,
        shape: Sizes,
        p: Strides,
        t: Strides,
        i: Strides,
        limits: Sizes,
    ) -> None:
        lowest, length, skips, _ = limits
        for number in range(grid_thread(), shape[0] * shape[1] * shape[2], grid_threads()):
            rest, inner = divide(number, shape[2])
            outer, middle = divide(rest, shape[1])
            index = indices[outer * i[0] + middle * i[1] + inner * i[2]]
            if not lowest <= index < length:
                _report_first_bad_index(status, indices, shape, i, limits)
                index = -1
            elif index < 0 and not skips:
                index += length
            at = outer * p[0] + middle * p[1] + inner * p[2], shape[2] * p[2]
            place = outer * t[0] + index * t[1] + inner * t[2], shape[2] * t[2]
            act(picked, at, table, place, index)

    return Program(kernel, f"*{dtype} *{dtype} *int64 *int64", "int64[3] " * 4, "int64[4]")


@specialised
def first_places(filling: bool) -> Program:
    """`table` is a hash table of places, whose size is a power of two. It starts as all -1."""

    def kernel(out: Pointer, ids: Pointer, table: Pointer, count: int, size: int) -> None:
        for at in range(grid_thread(), count, grid_threads()):
            slot = (((ids[at] ^ ids[at] >> 31) & 0x7FFFFFFF) * _GOLDEN >> 16) & (size - 1)
            while True:
                held = compare_and_swap(table, slot, -1, at) if filling else table[slot]
                if held < 0 or ids[held] == ids[at]:
                    break
                slot = (slot + 1) & (size - 1)
            while filling and held > at:
                seen = compare_and_swap(table, slot, held, at)
                held = at if seen == held else seen
            if not filling:
                out[at] = held

    return Program(kernel, "*int64 *int64 *int64 int64 int64")


@specialised
def count_up(dtype: str) -> Program:
    def kernel(out: Pointer, count: int, start: Element, step: Element) -> None:
        for at in range(grid_thread(), count, grid_threads()):
            out[at] = start + at * step

    return Program(
        kernel, f"*{dtype} int64", "int64 int64" if dtype == "int64" else "float64 float64"
    )


def _launch(gpu: Gpu, action: str, launch: Launch, *arrays: Array) -> None:
    picked, table, indices = map(gpu.resident, arrays)
    negatives = launch.settings.negatives
    length = launch.settings.length if action == "wrap" else table.shape[1]
    lowest = {REFUSED: 0, SKIPPED: -1}.get(negatives, -length)
    fault = gpu.fault_code(launch.kernel.explain, launch.op_name)
    limits = lowest, length, negatives == SKIPPED, fault
    width = width_for(gpu, picked, table) if action == "gather" and not indices.strides[2] else 1
    steps = [
        (0, 0, 1) if action == "wrap" else (*x.strides[:2], width * x.strides[2])
        for x in (picked, table)
    ]
    runs = indices.shape[2] // width
    is_long = action != "wrap" and not indices.strides[2] and runs >= _PIECES * _SHORTEST_PIECE
    pieces = _PIECES if is_long and not runs % _PIECES else 1
    shape = *indices.shape[:2], runs // pieces
    operands = picked, table, indices, gpu.status, shape, *steps, indices.strides, limits
    program = indexed(action, stored(picked.dtype), width, pieces)
    # Only the picked elements of the table are touched. A scatter both reads and writes them.
    touched = {"gather": 1, "scatter": 2, "wrap": 0}[action] * indices.size * table.dtype.itemsize
    work = Work(program.name, bytes_of(picked, indices) + touched)
    gpu.launch_over(program, math.prod(shape), *operands, work=work)


@variant("any_dtype_indexing", "gather")
def _gather(gpu: Gpu, launch: Launch) -> None:
    _launch(gpu, "gather", launch, *launch.operands)


@variant("any_dtype_indexing", "scatter_add")
def _scatter_add(gpu: Gpu, launch: Launch) -> None:
    picked, table, indices = launch.operands
    if table.dtype.itemsize > 1:
        return _launch(gpu, "scatter", launch, picked, table, indices)
    with gpu.planned():  # bytes have no atomic addition
        picked, wide = cast(picked, np.int32), cast(table, np.int32)
    _launch(gpu, "scatter", launch, picked, wide, indices)
    with gpu.planned():
        copy(wide, table)


@variant("any_dtype_indexing", "wrap_indices")
def _wrap(gpu: Gpu, launch: Launch) -> None:
    out, indices = launch.operands
    _launch(gpu, "wrap", launch, out, out, indices)


@variant("any_dtype_indexing", "first_places")
def _first_places(gpu: Gpu, launch: Launch) -> None:
    out, ids, table = launch.operands
    with gpu.planned():
        copy(scalar(-1, table.dtype), table)
    for filling in (True, False):
        gpu.launch_over(first_places(filling), ids.size, out, ids, table, ids.size, table.size)


@variant("any_dtype_indexing", "count_up")
def _count_up(gpu: Gpu, launch: Launch) -> None:
    (out,) = launch.operands
    settings = launch.settings
    if out.dtype.kind == "f":
        start, step = settings.start, settings.step
    else:
        start, step = settings.integer_start, settings.integer_step
    gpu.launch_over(count_up(out.dtype.name), out.size, out, out.size, start, step)
