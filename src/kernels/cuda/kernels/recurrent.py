"""An LSTM or a GRU: one product and one kernel for each step, each way.

All sequences are at the same place at each step. One that is shorter keeps its state meanwhile.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...arrays.array import Array, matrix_transpose
from ...arrays.planning import planned
from ...launchers.recurrent import recur, recur_grad
from ...launchers.reductions import total
from ...launchers.views import subscript
from ..common.aliases import DeviceFunction, Pointer, Sizes
from ..common.formulas import formulas_for
from ..common.lanes import fill
from ..language import (
    Program,
    device_function,
    divide,
    grid_thread,
    grid_threads,
    maths,
    registers,
    specialised,
)
from ..runtime.gpu import Gpu, gpu_call, launcher
from .products import linear, multiply


@device_function
def _length_of(lengths: Pointer, row: int, sizes: Sizes) -> int:
    """`sizes` are the batch, the length, the units, and whether there are lengths."""
    return min(lengths[row], sizes[1]) if sizes[3] else sizes[1]


@specialised
def recurrent_step(dtype: str, count: int) -> Program:
    """`gates` has the input's `count` projections, and gets the gates. `sums` are the state's."""
    real, logistic = np.dtype(dtype).type, formulas_for(dtype)["sigmoid"]
    zero = real(0)
    sigmoid: DeviceFunction = device_function(lambda x: logistic(x, x, x, x))

    def kernel(
        gates: Pointer,
        memories: Pointer,
        out: Pointer,
        hidden: Pointer,
        cell: Pointer,
        sums: Pointer,
        bias: Pointer,
        lengths: Pointer,
        sizes: Sizes,
        has_bias: int,
        step: int,
    ) -> None:
        (batch, length, units, _), own, recalled = sizes, registers(real, 4), registers(real, 4)
        for index in range(grid_thread(), batch * units, grid_threads()):
            row, unit = divide(index, units)
            at, memory, result = row * length + step, zero, zero
            fill(own, count, zero)
            if step < _length_of(lengths, row, sizes):
                for gate in range(count):
                    own[gate] = gates[(at * count + gate) * units + unit]
                    recalled[gate] = sums[(row * count + gate) * units + unit]
                    recalled[gate] += bias[gate * units + unit] if has_bias else zero
                own[0], own[1] = sigmoid(own[0] + recalled[0]), sigmoid(own[1] + recalled[1])
                if count == 4:
                    own[2], own[3] = maths.tanh(own[2] + recalled[2]), sigmoid(own[3] + recalled[3])
                    cell[index] = memory = own[1] * cell[index] + own[0] * own[2]
                    result = own[3] * maths.tanh(memory)
                else:
                    own[2], memory = maths.tanh(own[2] + own[0] * recalled[2]), recalled[2]
                    result = own[2] + own[1] * (hidden[index] - own[2])
                hidden[index] = result
            for gate in range(count):
                gates[(at * count + gate) * units + unit] = own[gate]
            memories[at * units + unit], out[at * units + unit] = memory, result

    return Program(kernel, f"*{dtype} " * 7, "*int64 int64[4] int64 int64")


@specialised
def recurrent_step_grad(dtype: str, count: int) -> Program:
    """`sums` is what the step after gave the hidden state by its product. `slopes` may be `gates`.

    `toward` is the way to that step. Beyond the first step, this only takes in `sums`.
    """
    real = np.dtype(dtype).type
    zero, one = real(0), real(1)

    def kernel(
        slopes: Pointer,
        hidden_slopes: Pointer,
        previous: Pointer,
        by_hidden: Pointer,
        by_cell: Pointer,
        sums: Pointer,
        gates: Pointer,
        memories: Pointer,
        out: Pointer,
        upstream: Pointer,
        first_hidden: Pointer,
        first_cell: Pointer,
        lengths: Pointer,
        sizes: Sizes,
        has_upstream: int,
        toward: int,
        step: int,
    ) -> None:
        (batch, length, units, _), own, found = sizes, registers(real, 4), registers(real, 4)
        for index in range(grid_thread(), batch * units, grid_threads()):
            row, unit = divide(index, units)
            end, at = _length_of(lengths, row, sizes), row * length + step
            here, g, state, reset = at * units + unit, by_hidden[index], zero, zero
            if 0 <= step + toward < end:
                g += sums[index]
            fill(found, count, zero)
            if 0 <= step < end:
                g += upstream[here] if has_upstream else zero
                is_first, before = not 0 <= step - toward < end, here - toward * units
                state = first_hidden[index] if is_first else out[before]
                for gate in range(count):
                    own[gate] = gates[(at * count + gate) * units + unit]
                if count == 4:
                    squashed = maths.tanh(memories[here])
                    kept = first_cell[index] if is_first else memories[before]
                    by_memory = by_cell[index] + g * own[3] * (one - squashed * squashed)
                    found[0] = by_memory * own[2] * own[0] * (one - own[0])
                    found[1] = by_memory * kept * own[1] * (one - own[1])
                    found[2] = by_memory * own[0] * (one - own[2] * own[2])
                    found[3] = g * squashed * own[3] * (one - own[3])
                    by_cell[index], g = by_memory * own[1], zero
                else:
                    found[2] = g * (one - own[1]) * (one - own[2] * own[2])
                    found[1] = g * (state - own[2]) * own[1] * (one - own[1])
                    found[0] = found[2] * memories[here] * own[0] * (one - own[0])
                    g, reset = g * own[1], own[0]
            by_hidden[index] = g
            if 0 <= step < length:
                previous[here] = state
                for gate in range(count):
                    place = (at * count + gate) * units + unit
                    slopes[place] = found[gate]
                    if count == 3:
                        hidden_slopes[place] = found[gate] * reset if gate == 2 else found[gate]

    return Program(kernel, f"*{dtype} " * 12, "*int64 int64[4] int64 int64 int64")


@gpu_call(writes=5)
def _run_steps(gpu: Gpu, *arrays: Any, reverse: bool, precision: str) -> None:
    gates, memory, out, hidden, cell, weight, bias, lengths = arrays
    program = recurrent_step(out.dtype.name, 4 if cell else 3)
    sums, sizes = planned((out.shape[0], weight.shape[0]), out.dtype), (*out.shape, bool(lengths))
    arguments = gates, memory, out, hidden, cell, sums, bias, lengths, sizes, bias is not None
    for step in range(out.shape[1])[:: -1 if reverse else 1]:
        multiply(
            gpu,
            sums,
            hidden,
            matrix_transpose(weight),
            False,
            precision.replace("bfloat16", "tf32"),
        )
        gpu.launch_over(program, hidden.size, *arguments, step)


@gpu_call(writes=5)
def _run_steps_back(gpu: Gpu, *arrays: Any, reverse: bool, precision: str) -> None:
    slopes, hidden_slopes, previous, by_hidden, by_cell = arrays[:5]
    gates, memory, out, g, hidden, cell, lengths, weight = arrays[5:]
    program = recurrent_step_grad(out.dtype.name, 4 if cell else 3)
    sums, length, toward = planned(hidden.shape, out.dtype), out.shape[1], -1 if reverse else 1
    arguments = (
        *(slopes, hidden_slopes, previous, by_hidden, by_cell, sums, gates, memory, out, g),
        *(hidden, cell, lengths, (*out.shape, lengths is not None), g is not None, toward),
    )
    for step in range(length + 1) if reverse else range(length - 1, -2, -1):
        gpu.launch_over(program, hidden.size, *arguments, step)
        if 0 <= step < length:
            rows = subscript(hidden_slopes or slopes, (slice(None), step))
            multiply(gpu, sums, rows, weight, False, precision.replace("bfloat16", "tf32"))


def _run_back_and_sum(*arrays: Any, **options: Any) -> list[Array]:
    _run_steps_back(*arrays, **options)
    return [total(slopes, (0, 1), False) for slopes in arrays[:2] if slopes]


launcher("recurrent")(partial(recur, project=linear, run_steps=_run_steps))
launcher("recurrent_grad")(partial(recur_grad, run_steps=_run_back_and_sum))
