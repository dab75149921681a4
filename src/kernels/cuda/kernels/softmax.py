"""Softmax and its relatives. Cross-entropy gives the loss and its gradient in one launch.

A row is walked in *vectors*: runs of four elements, or eight of bfloat16, that start at aligned
addresses, so that the first and the last may reach past its ends. What fits in shared memory is
read only once. A few very long rows are cut into pieces, which one launch sums up and a second one
writes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...arrays.array import Array, empty, is_bfloat16, is_float_dtype
from ...arrays.launch import Launch
from ...arrays.planning import planned
from ...launchers import softmax as cpu
from ...launchers.elementwise import copy
from ...launchers.softmax import bad_label
from ...launchers.views import reshape
from ..common.aliases import Pointer, Real, Sizes
from ..common.formulas import larger
from ..common.lanes import lanes
from ..common.rows import LONGEST_FOR_A_WARP, MOST_WARPS, is_long, team
from ..common.tiles import unrolled
from ..language import (
    SIMULATED,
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
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, gpu_call, launcher, results_of, variant

# As the CPU numbers them.
_KINDS = "softmax", "log_softmax", "logsumexp", "classes", "probabilities"
_NAME = "softmax_cross_entropy"
_WHOLE, _SUM_PIECES, _WRITE_PIECES = range(3)
_MOST_THREADS = {"float32": 768, "float64": 512}  # that a processor has registers for
_IN_FLIGHT = 64  # the bytes of registers that a thread fills at once, to hide the memory's latency
_RESERVED_BYTES = 1280  # of shared memory for each block: the driver's, and `scratch`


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
def softmax(
    kind: str, dtype: str, label_dtype: str, whole_block: bool, width: int, biased: bool
) -> Program:
    """The output may be the logits themselves. If they are `biased`, their rows must be aligned.

    Adding `top - top` makes a row NaN if its largest logit is infinite, as on the CPU.
    """
    real, (place, total, largest) = np.dtype(dtype).type, team(whole_block)
    zero, one, lowest, nan = real(0), real(1), real(-math.inf), real(math.nan)
    logarithm, values_only = kind == "log_softmax", kind == "logsumexp"
    by_class, by_chance, item = kind == "classes", kind == "probabilities", np.dtype(dtype).itemsize
    is_loss, last_lane = by_class or by_chance, 7 if width == 8 else 16 // item - 1
    loaded = width * item * (2 if biased and width == 4 else 1)
    batch, quads = _IN_FLIGHT // loaded if whole_block else 1, width // 4
    (load, store, _), write_quad, room = lanes(width), lanes(4).write, batch * width

    @device_function
    def read_whole(held: Pointer, at: int, row: Any, column: int) -> None:
        found = load(row[0], row[1] + column)
        for lane in range(width):
            held[at + lane] = found[lane]
        if biased:
            offsets = load(row[5], column)
            for lane in range(width):
                held[at + lane] += offsets[lane]

    @device_function
    def logit(row: Any, column: int) -> Real:
        return row[0][row[1] + column] + row[5][column] if biased else row[0][row[1] + column]

    @device_function
    def read(held: Pointer, at: int, row: Any, column: int) -> None:
        """A row is the logits, its start, its end, the cache, its turns and the bias."""
        if column >= 0 and column + width <= row[2]:
            read_whole(held, at, row, column)
        else:
            for lane in range(width):
                inside = 0 <= column + lane < row[2]
                held[at + lane] = logit(row, column + lane) if inside else lowest

    @device_function
    def read_one(number: int, given: Any) -> None:
        held, row, column, step = given
        read(held, number * width, row, column + number * step)

    read_each = unrolled(batch, read_one)

    @device_function
    def in_cache(turn: int, quad: int) -> int:
        """Each thread has its own places there, side by side with the others'."""
        return int(4 * ((turn * quads + quad) * threads() + thread()))

    @device_function
    def read_again(held: Pointer, row: Any, column: int, turn: int) -> None:
        if turn < row[4]:
            for quad in range(quads):
                at, four = 4 * quad, load4(row[3], in_cache(turn, quad))
                held[at], held[at + 1], held[at + 2], held[at + 3] = four
        else:
            read(held, 0, row, column)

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
    def scan(held: Pointer, row: Any, walk: Sizes, scratch: Pointer) -> tuple[Real, Real]:
        """The largest logit, and the sum of the exponentials below that."""
        (column, end, step), own_top, own_mass, turn = walk, lowest, zero, 0
        while column < end:
            if batch > 1 and column >= 0 and column + (batch - 1) * step + width <= end:
                for number in range(batch):  # with no branch between them, these overlap
                    read_whole(held, number * width, row, column + number * step)
            else:
                read_each(0, (held, row, column, step))
            for number in range(batch):
                if turn + number < row[4]:
                    for quad in range(quads):
                        at = number * width + 4 * quad
                        write_quad(row[3], in_cache(turn + number, quad), held, at)
            best = own_top
            for lane in range(room):
                best = held[lane] if held[lane] > best else best
            # If nothing is above minus infinity, then that counts as zero, and NaN as itself.
            own_top, own_mass, base = best, rebased(own_mass, own_top, best), best
            if best == lowest:
                base = zero
            if best < -lowest:
                for lane in range(room):
                    own_mass += maths.exp(held[lane] - base)
            else:
                for lane in range(room):
                    own_mass += one if held[lane] == held[lane] else nan
            column, turn = column + batch * step, turn + batch
        top = largest(own_top, scratch)
        return top, total(rebased(own_mass, own_top, top), scratch)

    @device_function
    def weigh(
        held: Pointer, row: Any, walk: Sizes, targets: Any, base: Real, scratch: Pointer
    ) -> tuple[Real, Real]:
        """The sum of the targets, and that of each times its logit's distance from `base`."""
        weight, expected, turn = zero, zero, 0
        for column in range(walk[0], walk[1], walk[2]):
            read_again(held, row, column, turn)
            for lane in range(width):
                wanted = target(targets, column + lane) if 0 <= column + lane < row[2] else zero
                weight += wanted
                expected += zero if wanted == zero else wanted * (held[lane] - base)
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
    def write(out: Pointer, first: int, held: Pointer, column: int, end: int, aligned: int) -> None:
        if aligned and column >= 0 and column + width <= end:
            store(out, first + column, held, 0)
        else:
            for lane in range(width):
                if 0 <= column + lane < end:
                    out[first + column + lane] = held[lane]

    def kernel(
        out: Pointer,
        x: Pointer,
        values: Pointer,
        sums: Pointer,
        bias: Pointer,
        scales: Pointer,
        labels: Pointer,
        status: Pointer,
        smoothing: Real,
        sizes: Sizes,
        method: Sizes,
        options: Sizes,
    ) -> None:
        scratch, cache, held = shared(real, MOST_WARPS), launch_shared(real), registers(real, room)
        rows, classes, row_step, out_step, label_step, column_step = sizes
        stage, pieces, piece_length, cached_turns, x_lane, out_lane, writes, is_scaled = method
        start, stride, member, size = place()
        for unit in range(start, rows * pieces, stride):
            number, piece = divide(unit, pieces)
            low = piece * piece_length - ((x_lane + number * row_step) & last_lane)
            end = min(low + piece_length, classes)
            walk = low + width * member, end, width * size
            row = x, number * row_step, end, cache, cached_turns, bias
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
                has_label = by_class and low <= label < end
                chosen = logit(row, label) if has_label else zero  # before anyone overwrites it
                top, mass = scan(held, row, walk, scratch)
                base = zero if top == lowest else top
                if by_chance or (by_class and smoothing > zero):
                    weight, expected = weigh(held, row, walk, targets, base, scratch)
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
            scale = scales[number] if by_class and is_scaled else one
            turns = divide(max(end - walk[0] + walk[2] - 1, 0), walk[2])[0]
            aligned = (out_lane + number * out_step + low) & last_lane == 0
            # Backwards, while the end of a long row is still in the L2 cache.
            for turn in range(turns - 1 if writes and not values_only else -1, -1, -1):
                column = walk[0] + turn * walk[2]
                if counts:
                    read_again(held, row, column, turn)
                if not counts:
                    for lane in range(width):
                        held[lane] = zero
                elif logarithm:
                    for lane in range(width):
                        held[lane] = held[lane] - top - log_mass + (top - top)
                elif by_chance or (by_class and column <= label < column + width):
                    for lane in range(width):
                        if 0 <= column + lane < end:
                            wanted = target(targets, column + lane)
                            held[lane] = (maths.exp(held[lane] - top) * factor - wanted) * scale
                else:
                    for lane in range(width):
                        wanted = evenly if by_class else zero
                        held[lane] = (maths.exp(held[lane] - top) * factor - wanted) * scale
                write(out, number * out_step, held, column, end, aligned)

    parameters = f"*{dtype} " * 6, f"*{label_dtype} *int64 {dtype} int64[6] int64[8] int64[3]"
    most, least = (_MOST_THREADS[dtype], 1) if whole_block else (256, 2)
    return Program(
        kernel, *parameters, most_threads=most, least_blocks=least, takes_shared_memory=True
    )


@gpu_call(writes=0)
def check_labels(gpu: Gpu, labels: Array, classes: int, ignored: int | None, name: str) -> None:
    """For dense labels of int64."""
    options = ignored is not None, ignored or 0, gpu.fault_code(bad_label, name)
    gpu.launch_over(valid_labels(), labels.size, labels, gpu.status, labels.size, classes, options)


class Task(NamedTuple):
    """One of `_KINDS`, and the options of a loss. `name` is for errors."""

    kind: str
    name: str = ""
    ignored: int | None = None
    smoothing: float = 0.0


def _block_for(gpu: Gpu, dtype: str, vectors: int, vector_bytes: int) -> tuple[int, int]:
    """The threads for a long row, and how many vectors each can keep in shared memory.

    As many blocks share a processor as can hold their rows, so that one reads while others write.
    """
    for sharers in 4, 2, 1:
        size = gpu.block if SIMULATED else _MOST_THREADS[dtype] // sharers
        room = (gpu.shared_bytes - (sharers - 1) * _RESERVED_BYTES) // sharers
        if (turns := room // (size * vector_bytes)) * size >= vectors:
            break
    return size, turns


def _run_rows(
    gpu: Gpu,
    out: Array | None,
    values: Array | None,
    x: Array,
    labels: Array | None,
    bias: Array | None,
    scales: Array | None,
    task: Task,
) -> None:
    """`out` has dense rows, and gets them times the dense `scales`. `values` gets one for each."""
    if not x.size:
        return
    (rows, classes), dtype, kind = x.shape, stored(x.dtype), task.kind
    with gpu.planned():
        if x.strides[1] != 1 and classes > 1:
            x = copy(x, planned(x.shape, x.dtype))
        if bias and (gpu.address(bias) % 16 or not bias.contiguous):
            bias = copy(bias)
    width = 8 if any(is_bfloat16(each.dtype) for each in filter(None, (x, out))) else 4
    vectors, pieces = (classes + 2 * width - 2) // width, 1
    vector_bytes = width * np.dtype(dtype).itemsize
    if is_long(classes):
        if vectors * vector_bytes > gpu.shared_bytes:
            pieces = min(-(-2 * gpu.processors // rows), classes // LONGEST_FOR_A_WARP)
        size, turns = _block_for(gpu, dtype, -(-vectors // pieces), vector_bytes)
        team_size = size
    else:
        team_size, size = WARP, min(rows * WARP, gpu.block)
        turns = gpu.shared_bytes // 2 // (size * vector_bytes)
    reads_twice = kind == "probabilities" or task.smoothing > 0 or out is not None
    turns = min(-(-vectors // team_size), turns) if pieces == 1 and reads_twice else 0
    sums = planned((rows * pieces, 4), dtype) if pieces > 1 else None
    label_steps = (*(labels.strides if labels else ()), 0, 0)[:2]
    sizes = rows, classes, x.strides[0], out.strides[0] if out else 0, *label_steps
    fault = gpu.fault_code(bad_label, task.name) if kind == "classes" else 0
    options = task.ignored is not None, task.ignored or 0, fault
    starts = [gpu.address(each) % 16 // (each or x).dtype.itemsize for each in (x, out)]
    method = pieces, width * -(-vectors // pieces), turns, *starts, bool(out), bool(scales)
    program = softmax(kind, dtype, stored((labels or x).dtype), is_long(classes), width, bool(bias))
    uncached = max(classes - turns * team_size * width, 0) * rows * x.dtype.itemsize
    read = bytes_of(x, labels, bias)
    written = bytes_of(out, values, scales) + (uncached if out else 0)
    stages = (
        {_WHOLE: read + written} if pieces == 1 else {_SUM_PIECES: read, _WRITE_PIECES: written}
    )
    for stage, nbytes in stages.items():
        gpu.launch(
            program,
            min(-(-rows * pieces * team_size // size), gpu.most_blocks),
            size,
            *(out, x, values, sums, bias, scales, labels, gpu.status, task.smoothing, sizes),
            (stage, *method),
            options,
            shared_bytes=turns * size * vector_bytes,
            work=Work(program.name, nbytes),
        )


run_rows = gpu_call(writes=2)(_run_rows)


@variant("softmax", "softmax")
def _as_on_cpu(gpu: Gpu, launch: Launch) -> None:
    (out, x, values, labels), settings = map(gpu.resident, launch.operands), launch.settings
    kind = _KINDS[settings.kind]
    ignored = settings.ignore_index if kind == "classes" and settings.has_ignore_index else None
    task = Task(kind, launch.op_name, ignored, settings.label_smoothing)
    _run_rows(gpu, out and out.view(x.shape, (x.shape[1], 1)), values, x, labels, None, None, task)


# The CPU has no kernel for bfloat16, so that has launchers of its own.


def _as_matrix(x: Array) -> Array:
    return reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _output_for(x: Array, dtype: DTypeLike | None) -> Array:
    fresh = empty(x.shape, x.dtype if dtype is None else dtype)
    return x if x.donated and x.contiguous and x.dtype == fresh.dtype else fresh


@launcher("softmax")
def _softmax(x: Array, logarithm: bool, dtype: DTypeLike | None = None) -> Array:
    if dtype is None and not is_bfloat16(x.dtype):
        return cpu.softmax(x, logarithm)
    out, task = _output_for(x, dtype), Task("log_softmax" if logarithm else "softmax")
    run_rows(_as_matrix(out), None, _as_matrix(x), None, None, None, task)
    return out


@launcher("cross_entropy_of_probabilities")
def _with_probabilities(
    logits: Array, labels: Array, ignored: int | None, smoothing: float
) -> tuple[Array, ...]:
    """Only the CPU has a kernel for classes that are an outer axis in memory."""
    return cpu.cross_entropy(logits, labels, ignored, smoothing)


@launcher(_NAME)
def cross_entropy(
    logits: Array,
    labels: Array,
    ignored: int | None,
    smoothing: float,
    dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    """With a `dtype` for the gradient, the losses are float32. Otherwise all have the logits'."""
    if dtype is None and not is_bfloat16(logits.dtype):
        return cpu.cross_entropy(logits, labels, ignored, smoothing)
    is_soft, wide = is_float_dtype(labels.dtype), planned(logits.shape, np.float32)
    given = planned(labels.shape, np.float32) if is_soft else labels
    results_of(cpu.cross_entropy, wide, given, ignored, smoothing)
    losses = empty(logits.shape[:-1], logits.dtype if dtype is None else np.float32)
    out, flat = (
        _output_for(logits, dtype),
        _as_matrix(labels) if is_soft else reshape(labels, (-1,)),
    )
    task = Task("probabilities" if is_soft else "classes", _NAME, ignored, smoothing)
    run_rows(_as_matrix(out), losses, _as_matrix(logits), flat, None, None, task)
    return losses, out
