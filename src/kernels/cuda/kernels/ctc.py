"""The CTC loss, in the steps that `launchers/ctc.py` describes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...arrays.launch import Launch
from ...launchers.ctc import (
    BAD_INPUT_LENGTH,
    BAD_LABEL,
    BAD_TARGET_LENGTH,
    BAD_TOTAL,
    BLANK_LABEL,
    MARGIN,
    STATE_ROWS,
)
from ..common.aliases import Pointer, Real, Sizes, Strides
from ..common.rows import MOST_WARPS, team
from ..language import (
    SIMULATED,
    WARP,
    Program,
    atomic_add,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    maths,
    shared,
    specialised,
    sync_block,
)
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, variant

_MOST_THREADS = 256


@device_function
def _report(status: Pointer, code: int, kind: int, value: int, bound: int) -> None:
    if atomic_add(status, FAULTS, 1) == 0:
        status[CODE], status[DETAILS] = code, kind
        status[DETAILS + 1], status[DETAILS + 2] = value, bound


@specialised
def check_alignments() -> Program:
    """A thread takes a sequence. A bad one gets an empty span, so nothing is read for it."""

    def kernel(
        spans: Pointer,
        targets: Pointer,
        input_lengths: Pointer,
        target_lengths: Pointer,
        blank: Pointer,
        status: Pointer,
        sizes: Sizes,
    ) -> None:
        batch, length, classes, room, is_padded, code = sizes
        for item in range(grid_thread(), batch, grid_threads()):
            frames, count, start, fits = (
                input_lengths[item],
                target_lengths[item],
                item * room,
                True,
            )
            if not is_padded:
                total = 0
                for other in range(batch):
                    start = total if other == item else start
                    if 0 <= target_lengths[other] <= room:
                        total += target_lengths[other]
                    else:
                        fits = False
                if fits and total != room:
                    _report(status, code, BAD_TOTAL, total, room)
                    fits = False
            if not 0 <= frames <= length:
                _report(status, code, BAD_INPUT_LENGTH, frames, length)
                fits = False
            if not 0 <= count <= room:
                _report(status, code, BAD_TARGET_LENGTH, count, room)
                fits = False
            for at in range(count if fits else 0):
                label = targets[start + at]
                if not 0 <= label < classes or label == blank[0]:
                    kind = BLANK_LABEL if label == blank[0] else BAD_LABEL
                    _report(status, code, kind, label, classes)
                    fits = False
            spans[3 * item] = start if fits else 0
            spans[3 * item + 1] = count if fits else 0
            spans[3 * item + 2] = frames if fits else 0

    return Program(kernel, "*int64 " * 6, "int64[6]")


@specialised
def sum_alignments(dtype: str) -> Program:
    """A block walks one sequence in one direction. The states take turns in two pairs of rows."""
    real, (place, _, largest) = np.dtype(dtype).type, team(True)
    zero, one, lowest, nan = real(0), real(1), real(-math.inf), real(math.nan)

    @device_function
    def add_logs(a: Real, b: Real) -> Real:
        top, low = (a, b) if a > b else (b, a)
        return top + maths.log(one + maths.exp(low - top)) if low > lowest else top

    def kernel(
        losses: Pointer,
        paths: Pointer,
        log_probs: Pointer,
        targets: Pointer,
        blank: Pointer,
        spans: Pointer,
        sizes: Sizes,
        steps: Strides,
    ) -> None:
        (batch, directions, columns, rows), scratch = sizes, shared(real, MOST_WARPS)
        first, stride, member, members = place()
        for unit in range(first, batch * directions, stride):
            item, backward = divide(unit, directions)
            start, count, frames = spans[3 * item], spans[3 * item + 1], spans[3 * item + 2]
            own, width = (backward * columns + start + item * MARGIN) * rows, count + MARGIN
            order, step = start + backward * (count - 1), 1 - 2 * backward
            for at in range(member, count + 1, members):
                paths[own + at], paths[own + width + at] = zero if at == 0 else lowest, lowest
            sync_block()
            taken_off, lost, top, spoiled = zero, zero, zero, zero
            old, new = own, own + 2 * width
            for turn in range(frames if count <= frames else 0):
                frame = frames - 1 - turn if backward else turn
                row, best = item * steps[0] + frame * steps[1], lowest
                kept = own + (STATE_ROWS + 2 * frame) * width
                by_blank = log_probs[row + blank[0] * steps[2]]
                for at in range(member, count + 1, members):
                    stay, by_label, repeats = paths[old + at], lowest, False
                    if at < count:
                        label = targets[order + at * step]
                        by_label = log_probs[row + label * steps[2]]
                        repeats = at > 0 and label == targets[order + (at - 1) * step]
                    to_blank = add_logs(stay, paths[old + width + at - 1]) if at > 0 else stay
                    to_label = add_logs(paths[old + width + at], stay if repeats else to_blank)
                    to_blank, to_label = to_blank - top, to_label - top
                    at_blank, at_label = to_blank + by_blank, to_label + by_label
                    paths[new + at], paths[new + width + at] = at_blank, at_label
                    if directions == 2:
                        paths[kept + at] = to_blank if backward else at_blank
                        paths[kept + width + at] = to_label if backward else at_label
                    if not (by_blank < -lowest and by_label < -lowest):
                        spoiled = one
                    best = at_blank if at_blank > best else best
                    best = at_label if at_label > best else best
                before, taken_off = taken_off, taken_off + top
                if lowest < taken_off < -lowest:  # what rounding took from that sum
                    lost += top - (taken_off - before)
                top = largest(best, scratch)  # which also waits for the new states
                top, old, new = top if top > lowest else zero, new, old
            spoiled = largest(spoiled, scratch)
            if member == 0 and not backward:
                ending = paths[old + width + count - 1] if count > 0 else lowest
                loss = zero - (taken_off + (lost + add_logs(paths[old + count], ending)))
                losses[item] = nan if spoiled > zero else loss

    parameters = f"*{dtype} " * 3, "*int64 " * 3, "int64[4] int64[3]"
    return Program(kernel, *parameters, most_threads=_MOST_THREADS)


@specialised
def share_alignments(dtype: str) -> Program:
    """A block of one warp takes a frame. One thread adds up the shares, to fix their order."""
    real, (place, total, largest) = np.dtype(dtype).type, team(True)
    zero, lowest, nan = real(0), real(-math.inf), real(math.nan)

    @device_function
    def joined(paths: Pointer, rows: Any, at: int) -> tuple[Real, Real]:
        """The log-probabilities of the alignments through a blank, and through the next label."""
        ahead, behind, width, count = rows
        blank = paths[ahead + at] + paths[behind + count - at]
        if at == count:
            return blank, lowest
        return blank, paths[ahead + width + at] + paths[behind + width + count - 1 - at]

    def kernel(
        grad: Pointer,
        paths: Pointer,
        losses: Pointer,
        upstream: Pointer,
        targets: Pointer,
        blank: Pointer,
        spans: Pointer,
        sizes: Sizes,
    ) -> None:
        (batch, length, classes, columns, rows), scratch = sizes, shared(real, MOST_WARPS)
        first, stride, member, members = place()
        for unit in range(first, batch * length, stride):
            item, frame = divide(unit, length)
            start, count, out = spans[3 * item], spans[3 * item + 1], unit * classes
            is_wanted = frame < spans[3 * item + 2] and upstream[item] != zero
            is_finite = lowest < losses[item] < -lowest
            for at in range(member, classes, members):
                grad[out + at] = nan if is_wanted and not is_finite else zero
            if not (is_wanted and is_finite):
                continue
            width = count + MARGIN
            ahead = (start + item * MARGIN) * rows + (STATE_ROWS + 2 * frame) * width
            both, top = (ahead, ahead + columns * rows, width, count), lowest
            for at in range(member, count + 1, members):
                of_blank, of_label = joined(paths, both, at)
                top = of_blank if of_blank > top else top
                top = of_label if of_label > top else top
            top, of_blanks, of_labels = largest(top, scratch), zero, zero
            for at in range(member, count + 1, members):
                of_blank, of_label = joined(paths, both, at)
                paths[ahead + width + at] = chance = maths.exp(of_label - top)
                of_blanks, of_labels = of_blanks + maths.exp(of_blank - top), of_labels + chance
            of_blanks = total(of_blanks, scratch)
            factor = -upstream[item] / (of_blanks + total(of_labels, scratch))
            if member == 0:
                grad[out + blank[0]] = factor * of_blanks
                for at in range(count):
                    grad[out + targets[start + at]] += factor * paths[ahead + width + at]

    return Program(kernel, f"*{dtype} " * 4, "*int64 " * 3, "int64[5]")


@variant("ctc", "check_alignments")
def _check(gpu: Gpu, launch: Launch) -> None:
    log_probs, targets, frames, counts, blank, spans = launch.operands[:6]
    code = gpu.fault_code(launch.kernel.explain, launch.op_name)
    sizes = *log_probs.shape, targets.shape[-1], targets.ndim - 1, code
    arguments = spans, targets, frames, counts, blank, gpu.status, sizes
    gpu.launch_over(check_alignments(), frames.size, *arguments)


@variant("ctc", "sum_alignments")
def _sum(gpu: Gpu, launch: Launch) -> None:
    log_probs, targets, _, _, blank, spans, paths, losses = map(gpu.resident, launch.operands[:8])
    batch, typical = losses.size, targets.size // losses.size * (2 if targets.ndim == 1 else 1)
    members = WARP if SIMULATED else min((typical // WARP + 1) * WARP, _MOST_THREADS)
    arrays = losses, paths, log_probs, targets, blank, spans
    program, grid = sum_alignments(losses.dtype.name), min(batch * paths.shape[0], gpu.most_blocks)
    gpu.launch(program, grid, members, *arrays, (batch, *paths.shape), log_probs.strides)


@variant("ctc", "share_alignments")
def _share(gpu: Gpu, launch: Launch) -> None:
    _, targets, _, _, blank, spans, paths, losses, upstream, grad = launch.operands
    grid = min(grad.shape[0] * grad.shape[1], gpu.most_blocks * (1 if SIMULATED else 4))
    arrays = grad, paths, losses, upstream, targets, blank, spans
    sizes = *grad.shape, *paths.shape[1:]
    gpu.launch(share_alignments(grad.dtype.name), grid, WARP, *arrays, sizes)
