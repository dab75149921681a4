"""Softmax and its relatives. Cross-entropy gives the loss and its gradient in one launch."""

from __future__ import annotations

import math

import numpy as np

from ...arrays.launch import Launch
from ..language import Program, atomic_add, device_function, maths, shared, specialised, stored
from ..runtime.gpu import CODE, DETAILS, FAULTS, Gpu, variant
from .aliases import Pointer, Real, Sizes
from .rows import MOST_WARPS, is_long, launch_rows, team

# As the CPU numbers them.
_KINDS = "softmax", "log_softmax", "logsumexp", "classes", "probabilities"


@device_function
def _report_first_bad_label(status: Pointer, labels: Pointer, sizes: Sizes, options: Sizes) -> None:
    rows, classes, _, step, _ = sizes
    ignores, ignored, code = options
    if atomic_add(status, FAULTS, 1) == 0:
        for row in range(rows):
            label = int(labels[row * step]) + 0
            if not (0 <= label < classes or (ignores and label == ignored)):
                status[CODE], status[DETAILS] = code, label
                status[DETAILS + 1], status[DETAILS + 2] = row, classes
                break


@specialised
def softmax(kind: str, dtype: str, label_dtype: str, whole_block: bool) -> Program:
    """The output's rows are dense, and may be the logits' own.

    Adding `top - top` makes a row NaN if its largest logit is infinite, as on the CPU.
    """
    real, (place, total, largest) = np.dtype(dtype).type, team(whole_block)
    zero, one, lowest, nan = real(0), real(1), real(-math.inf), real(math.nan)
    logarithm, values_only = kind == "log_softmax", kind == "logsumexp"

    @device_function
    def scan(x: Pointer, first: int, classes: int, scratch: Pointer) -> tuple[Real, Real]:
        """A row's largest logit, and its sum of exponentials below that, in one reading."""
        _, _, member, size = place()
        own_top, own_sum = lowest, zero
        for column in range(member, classes, size):
            value = x[first + column]
            if value > own_top:
                own_top, own_sum = value, own_sum * maths.exp(own_top - value) + one
            elif value != lowest:
                own_sum += one if value == own_top else maths.exp(value - own_top)
        top = largest(own_top, scratch)
        own_sum = own_sum if own_top == top else own_sum * maths.exp(own_top - top)
        return top, total(own_sum, scratch)

    def without_labels(
        out: Pointer,
        x: Pointer,
        values: Pointer,
        labels: Pointer,
        status: Pointer,
        smoothing: Real,
        sizes: Sizes,
        options: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, classes, row_step, _, _ = sizes
        for row in range(start, rows, stride):
            top, mass = scan(x, row * row_step, classes, scratch)
            log_mass, inverse = maths.log(mass), one / mass + (top - top)
            if values_only:
                if member == 0:
                    values[row] = top + log_mass
                continue
            for column in range(member, classes, size):
                shifted = x[row * row_step + column] - top
                result = (
                    shifted - log_mass + (top - top) if logarithm else maths.exp(shifted) * inverse
                )
                out[row * classes + column] = result

    def with_classes(
        out: Pointer,
        x: Pointer,
        values: Pointer,
        labels: Pointer,
        status: Pointer,
        smoothing: Real,
        sizes: Sizes,
        options: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, classes, row_step, label_step, _ = sizes
        evenly = smoothing / real(classes)
        for row in range(start, rows, stride):
            label, first = int(labels[row * label_step]) + 0, row * row_step
            ignored = options[0] != 0 and label == options[1]
            if ignored or not 0 <= label < classes:
                for column in range(member, classes, size):
                    out[row * classes + column] = zero
                if member == 0:
                    values[row] = zero if ignored else nan
                    if not ignored:
                        _report_first_bad_label(status, labels, sizes, options)
                continue
            chosen = x[first + label]  # before any member overwrites it
            top, mass = scan(x, first, classes, scratch)
            inverse, spread = one / mass + (top - top), zero
            for column in range(member, classes, size):
                shifted = x[first + column] - top
                spread += shifted
                wanted = evenly + (one - smoothing) if column == label else evenly
                out[row * classes + column] = maths.exp(shifted) * inverse - wanted
            expected = chosen - top
            if smoothing > zero:
                expected = evenly * total(spread, scratch) + (
                    zero if smoothing == one else (one - smoothing) * expected
                )
            if member == 0:
                values[row] = maths.log(mass) - expected + (top - top)

    def with_probabilities(
        out: Pointer,
        x: Pointer,
        values: Pointer,
        labels: Pointer,
        status: Pointer,
        smoothing: Real,
        sizes: Sizes,
        options: Sizes,
    ) -> None:
        scratch, (start, stride, member, size) = shared(real, MOST_WARPS), place()
        rows, classes, row_step, label_step, column_step = sizes
        evenly = smoothing / real(classes)
        for row in range(start, rows, stride):
            first, weight, expected = row * row_step, zero, zero
            top, mass = scan(x, first, classes, scratch)
            for column in range(member, classes, size):
                wanted = (
                    labels[row * label_step + column * column_step] * (one - smoothing) + evenly
                )
                weight += wanted
                expected += zero if wanted == zero else wanted * (x[first + column] - top)
            weight, expected = total(weight, scratch), total(expected, scratch)
            scale = weight / mass + (top - top)
            for column in range(member, classes, size):
                wanted = (
                    labels[row * label_step + column * column_step] * (one - smoothing) + evenly
                )
                out[row * classes + column] = maths.exp(x[first + column] - top) * scale - wanted
            if member == 0:
                values[row] = weight * maths.log(mass) - expected + (top - top)

    kernel = {"classes": with_classes, "probabilities": with_probabilities}.get(
        kind, without_labels
    )
    return Program(kernel, f"*{dtype} " * 3, f"*{label_dtype} *int64 {dtype} int64[5] int64[3]")


@variant("softmax", "softmax")
def _softmax(gpu: Gpu, launch: Launch) -> None:
    (out, x, values, labels), settings = launch.operands, launch.settings
    kind, (rows, classes) = _KINDS[settings.kind], x.shape
    options = 0, 0, 0
    if kind == "classes":
        options = settings.has_ignore_index, settings.ignore_index, gpu.fault_code(launch)
    sizes = rows, classes, x.strides[0], *(*(labels.strides if labels else ()), 0, 0)[:2]
    program = softmax(kind, x.dtype.name, stored((labels or x).dtype), is_long(classes))
    operands = out, x, values, labels, gpu.status
    launch_rows(gpu, program, rows, classes, *operands, settings.label_smoothing, sizes, options)
