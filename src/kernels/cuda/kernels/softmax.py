"""Softmax and its relatives. Cross-entropy gives the loss and its gradient in one launch.

A row is walked in *quads*: runs of four elements that start at aligned addresses, so that the
first and the last may reach past its ends. What fits in half of the shared memory is read only
once, and the other half lets a second block read while this one writes. A few very long rows are
cut into pieces, which one launch sums up and a second one writes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...arrays.array import Array
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers.elementwise import copy
from ...launchers.softmax import bad_label
from ..common.aliases import Pointer, Real, Sizes
from ..common.formulas import larger
from ..common.rows import LONGEST_FOR_A_WARP, MOST_WARPS, is_long, team
from ..language import (
    WARP,
    Program,
    atomic_add,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    launch_shared,
    load4,
    maths,
    registers,
    shared,
    specialised,
    store_vector,
    stored,
    thread,
    threads,
)
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, gpu_call, variant

# As the CPU numbers them.
_KINDS = "softmax", "log_softmax", "logsumexp", "classes", "probabilities"
_WHOLE, _SUM_PIECES, _WRITE_PIECES = range(3)
_MOST_THREADS = 512
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


@device_function
def _is_ignored(label: int, options: Sizes) -> bool:
    return options[0] != 0 and label == options[1]


@device_function
def _report_first_bad_label(
    status: Pointer, labels: Pointer, rows: int, classes: int, step: int, options: Sizes
) -> None:
    if atomic_add(status, FAULTS, 1) == 0:
        for row in range(rows):
            label = int(labels[row * step]) + 0
            if not (0 <= label < classes or _is_ignored(label, options)):
                status[CODE], status[DETAILS] = options[2], label
                status[DETAILS + 1], status[DETAILS + 2] = row, classes
                break


@specialised
def valid_labels() -> Program:
    def kernel(labels: Pointer, status: Pointer, rows: int, classes: int, options: Sizes) -> None:
        for row in range(grid_thread(), rows, grid_threads()):
            if not (0 <= labels[row] < classes or _is_ignored(labels[row], options)):
                _report_first_bad_label(status, labels, rows, classes, 1, options)

    return Program(kernel, "*int64 *int64 int64 int64 int64[3]")


@specialised
def softmax(kind: str, dtype: str, label_dtype: str, whole_block: bool) -> Program:
    """The output's rows are dense, and may be the logits' own.

    Adding `top - top` makes a row NaN if its largest logit is infinite, as on the CPU.
    """
    real, (place, total, largest) = np.dtype(dtype).type, team(whole_block)
    zero, one, lowest, nan = real(0), real(1), real(-math.inf), real(math.nan)
    logarithm, values_only = kind == "log_softmax", kind == "logsumexp"
    by_class, by_chance = kind == "classes", kind == "probabilities"
    is_loss, last_lane = by_class or by_chance, 16 // np.dtype(dtype).itemsize - 1

    @device_function
    def read(four: Pointer, x: Pointer, first: int, column: int, classes: int) -> None:
        if column >= 0 and column + 4 <= classes:
            four[0], four[1], four[2], four[3] = load4(x, first + column)
        else:
            for lane in range(4):
                inside = 0 <= column + lane < classes
                four[lane] = x[first + column + lane] if inside else lowest

    @device_function
    def read_again(four: Pointer, row: Any, column: int, turn: int) -> None:
        """Each thread has its own places in the cache, side by side with the others'."""
        x, first, classes, cache, cached_turns = row
        if turn < cached_turns:
            four[0], four[1], four[2], four[3] = load4(cache, 4 * (turn * threads() + thread()))
        else:
            read(four, x, first, column, classes)

    @device_function
    def target(targets: Any, column: int) -> Real:
        """The probability that a column should have."""
        labels, first, step, label, share, evenly = targets
        if by_chance:
            return real(labels[first + column * step]) * share + evenly
        return evenly + share if column == label else evenly

    @device_function
    def rebased(mass: Real, old_top: Real, top: Real) -> Real:
        return mass if old_top == top else mass * maths.exp(old_top - top)

    @device_function
    def scan(four: Pointer, row: Any, walk: Sizes, scratch: Pointer) -> tuple[Real, Real]:
        """The largest logit, and the sum of the exponentials below that."""
        x, first, classes, cache, cached_turns = row
        own_top, own_mass, turn, ahead = lowest, zero, 0, registers(real, 4)
        read(ahead, x, first, walk[0], classes)
        for column in range(walk[0], walk[1], walk[2]):
            four[0], four[1], four[2], four[3] = ahead[0], ahead[1], ahead[2], ahead[3]
            if column + walk[2] < walk[1]:  # it arrives while this quad is worked on
                read(ahead, x, first, column + walk[2], classes)
            if turn < cached_turns:
                store_vector(
                    cache, 4 * (turn * threads() + thread()), (four[0], four[1], four[2], four[3])
                )
            best = own_top
            for lane in range(4):
                best = four[lane] if four[lane] > best else best
            own_top, own_mass, turn = best, rebased(own_mass, own_top, best), turn + 1
            if maths.isfinite(best):
                for lane in range(4):
                    own_mass += maths.exp(four[lane] - best)
                continue
            for lane in range(4):
                own_mass += zero if four[lane] == lowest else rebased(one, four[lane], best)
        top = largest(own_top, scratch)
        return top, total(rebased(own_mass, own_top, top), scratch)

    @device_function
    def weigh(
        four: Pointer, row: Any, walk: Sizes, targets: Any, base: Real, scratch: Pointer
    ) -> tuple[Real, Real]:
        """The sum of the targets, and that of each times its logit's distance from `base`."""
        weight, expected, turn = zero, zero, 0
        for column in range(walk[0], walk[1], walk[2]):
            read_again(four, row, column, turn)
            for lane in range(4):
                wanted = target(targets, column + lane) if 0 <= column + lane < row[2] else zero
                weight += wanted
                expected += zero if wanted == zero else wanted * (four[lane] - base)
            turn += 1  # noqa: SIM113 (a plain counter compiles to less)
        return total(weight, scratch), total(expected, scratch)

    @device_function
    def join_pieces(sums: Pointer, start: int, end: int, scratch: Pointer) -> tuple[Real, ...]:
        _, _, member, size = place()
        top, mass, weight, expected = lowest, zero, zero, zero
        for piece in range(start + member, end, size):
            top = larger(top, sums[4 * piece])
        top = largest(top, scratch)
        for piece in range(start + member, end, size):
            own_top, own_mass, own_weight, own_expected = load4(sums, 4 * piece)
            base = zero if own_top == lowest else own_top
            mass, weight = mass + rebased(own_mass, own_top, top), weight + own_weight
            expected += zero if own_weight == zero else own_expected + own_weight * (base - top)
        return top, total(mass, scratch), total(weight, scratch), total(expected, scratch)

    @device_function
    def write(
        out: Pointer, first: int, four: Pointer, column: int, classes: int, aligned: int
    ) -> None:
        if aligned and column >= 0 and column + 4 <= classes:
            store_vector(out, first + column, (four[0], four[1], four[2], four[3]))
        else:
            for lane in range(4):
                if 0 <= column + lane < classes:
                    out[first + column + lane] = four[lane]

    def kernel(
        out: Pointer,
        x: Pointer,
        values: Pointer,
        sums: Pointer,
        labels: Pointer,
        status: Pointer,
        smoothing: Real,
        sizes: Sizes,
        method: Sizes,
        options: Sizes,
    ) -> None:
        scratch, cache, four = shared(real, MOST_WARPS), launch_shared(real), registers(real, 4)
        rows, classes, row_step, label_step, column_step = sizes
        stage, pieces, piece_length, cached_turns, x_lane, out_lane = method
        start, stride, member, size = place()
        for unit in range(start, rows * pieces, stride):
            number, piece = divide(unit, pieces)
            low = piece * piece_length - ((x_lane + number * row_step) & last_lane)
            walk = low + 4 * member, min(low + piece_length, classes), 4 * size
            row = x, number * row_step, classes, cache, cached_turns
            label = int(labels[number * label_step]) + 0 if by_class else -1
            share, evenly = one - smoothing, smoothing / real(classes)
            targets = labels, number * label_step, column_step, label, share, evenly
            counts = not by_class or (0 <= label < classes and not _is_ignored(label, options))
            top, mass, weight, expected = zero, one, zero, zero
            if counts and stage == _WRITE_PIECES:
                top, mass, weight, expected = join_pieces(
                    sums, unit - piece, unit - piece + pieces, scratch
                )
            elif counts:
                has_label = by_class and low <= label < walk[1]
                chosen = x[row[1] + label] if has_label else zero  # before anyone overwrites it
                top, mass = scan(four, row, walk, scratch)
                base = zero if top == lowest else top
                if by_chance or (by_class and smoothing > zero):
                    weight, expected = weigh(four, row, walk, targets, base, scratch)
                elif has_label:
                    weight, expected = one, chosen - base
            if stage == _SUM_PIECES:
                if member == 0:
                    store_vector(sums, 4 * unit, (top, mass, weight, expected))
                continue
            weight, log_mass = weight if by_chance else one, maths.log(mass)
            if member == 0 and piece == 0 and (is_loss or values_only):
                found = (
                    top + log_mass if values_only else weight * log_mass - expected + (top - top)
                )
                values[number] = found if counts else zero if _is_ignored(label, options) else nan
                if not (counts or _is_ignored(label, options)):
                    _report_first_bad_label(status, labels, rows, classes, label_step, options)
            factor = weight / mass + (top - top)
            turns = divide(max(walk[1] - walk[0] + walk[2] - 1, 0), walk[2])[0]
            aligned = (out_lane + number * classes + low) & last_lane == 0
            # Backwards, while the end of a long row is still in the L2 cache.
            for turn in range(-1 if values_only else turns - 1, -1, -1):
                column = walk[0] + turn * walk[2]
                if counts:
                    read_again(four, row, column, turn)
                if not counts:
                    four[0] = four[1] = four[2] = four[3] = zero
                elif logarithm:
                    for lane in range(4):
                        four[lane] = four[lane] - top - log_mass + (top - top)
                elif by_chance or (by_class and column <= label < column + 4):
                    for lane in range(4):
                        if 0 <= column + lane < classes:
                            wanted = target(targets, column + lane)
                            four[lane] = maths.exp(four[lane] - top) * factor - wanted
                else:
                    for lane in range(4):
                        wanted = targets[5] if by_class else zero
                        four[lane] = maths.exp(four[lane] - top) * factor - wanted
                write(out, number * classes, four, column, classes, aligned)

    parameters = f"*{dtype} " * 4, f"*{label_dtype} *int64 {dtype} int64[5] int64[6] int64[3]"
    most, least = (_MOST_THREADS, 2 if dtype == "float32" else 1) if whole_block else (None, None)
    return Program(
        kernel, *parameters, most_threads=most, least_blocks=least, takes_shared_memory=True
    )


@gpu_call(writes=0)
def check_labels(gpu: Gpu, labels: Array, classes: int, ignored: int | None, name: str) -> None:
    """For dense labels of int64."""
    options = ignored is not None, ignored or 0, gpu.fault_code(bad_label, name)
    gpu.launch_over(valid_labels(), labels.size, labels, gpu.status, labels.size, classes, options)


@variant("softmax", "softmax")
def _softmax(gpu: Gpu, launch: Launch) -> None:
    out, x, values, labels = map(gpu.resident, launch.operands)
    kind, (rows, classes), item = _KINDS[launch.settings.kind], x.shape, x.dtype.itemsize
    if not x.size:
        return
    if x.strides[1] != 1 and classes > 1:
        with gpu.planned():
            x = copy(x, planned(x.shape, x.dtype))
    quads, pieces, room = (classes + 6) // 4, 1, gpu.shared_bytes // 2 - _RESERVED_BYTES
    if not is_long(classes):
        team_size, size = WARP, min(rows * WARP, gpu.block)
    else:
        team_size = size = gpu.block * (2 if 2 * classes * item > room else 1)
    if is_long(classes) and classes * item > gpu.shared_bytes:
        pieces = min(-(-2 * gpu.processors // rows), classes // LONGEST_FOR_A_WARP)
    reads_twice = pieces == 1 and kind != "logsumexp"
    turns = min(-(-quads // team_size), room // (4 * size * item)) if reads_twice else 0
    sums = planned((rows * pieces, 4), x.dtype) if pieces > 1 else None
    sizes = rows, classes, x.strides[0], *(*(labels.strides if labels else ()), 0, 0)[:2]
    fault = gpu.fault_code(bad_label, launch.op_name) if kind == "classes" else 0
    ignoring = (launch.settings.has_ignore_index, launch.settings.ignore_index)
    options = (*ignoring, fault) if kind == "classes" else (0, 0, 0)
    lanes = [gpu.address(array) % 16 // item for array in (x, out)]
    for stage in [_WHOLE] if sums is None else [_SUM_PIECES, _WRITE_PIECES]:
        gpu.launch(
            softmax(kind, x.dtype.name, stored((labels or x).dtype), is_long(classes)),
            min(-(-rows * pieces * team_size // size), gpu.most_blocks),
            size,
            *(out, x, values, sums, labels, gpu.status, launch.settings.label_smoothing, sizes),
            (stage, pieces, 4 * -(-quads // pieces), turns, *lanes),
            options,
            shared_bytes=turns * 4 * size * item,
        )
