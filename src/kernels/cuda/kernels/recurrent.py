"""An LSTM or a GRU: one product and one kernel for each step, each way.

All sequences are at the same place at each step. One that is shorter keeps its state meanwhile.
Each step's kernel also writes the `factor` of the next product, in the dtype which that reads.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...arrays.array import Array, empty, is_bfloat16, matrix_transpose
from ...launchers.elementwise import contiguous, copy
from ...launchers.recurrent import recur, recur_grad
from ...launchers.views import subscript
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes
from ..common.formulas import formulas_for
from ..common.lanes import fill, lanes, width_for
from ..common.tiles import unrolled
from ..language import (
    SIMULATED,
    WARP,
    Program,
    device_function,
    divide,
    grid_thread,
    maths,
    registers,
    specialised,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, gpu_call, launcher
from .products import as_factor, fused_product, multiply
from .reductions import sum_into

_THREADS = 2 * WARP  # a step has little work, which small blocks spread over more processors


@device_function
def _length_of(lengths: Pointer, row: int, sizes: Sizes) -> int:
    """`sizes` are the batch, the length, the units, and whether there are lengths."""
    return min(lengths[row], sizes[1]) if sizes[3] else sizes[1]


@functools.cache
def _movers(count: int, width: int) -> tuple[DeviceFunction, DeviceFunction, DeviceFunction]:
    """Device functions that get, add or put `width` neighbours of each of `count` gates."""
    read, write, _ = lanes(width)

    @device_function
    def get(values: Pointer, x: Pointer, at: int, units: int) -> None:
        for gate in range(count):
            found = read(x, at + gate * units)
            for lane in range(width):
                values[gate * width + lane] = found[lane]

    @device_function
    def add(values: Pointer, x: Pointer, at: int, units: int) -> None:
        for gate in range(count):
            found = read(x, at + gate * units)
            for lane in range(width):
                values[gate * width + lane] += found[lane]

    @device_function
    def put(values: Pointer, x: Pointer, at: int, units: int) -> None:
        for gate in range(count):
            write(x, at + gate * units, values, gate * width)

    return get, add, put


def _program(kernel: Any, dtype: str, pointers: int) -> Program:
    parameters = f"*{dtype} " * pointers, "*int64 int64[4] int64[2] int64 int64"
    return Program(kernel, *parameters, most_threads=_THREADS, least_blocks=1)


@specialised
def recurrent_step(dtype: str, count: int, width: int, narrow_gates: bool) -> Program:
    """`gates` has the input's `count` projections, and gets the gates. `sums` are the state's.

    `toward` is the way to the next step.
    """
    real, logistic = np.dtype(dtype).type, formulas_for(dtype)["sigmoid"]
    zero, half, one, room = real(0), real(0.5), real(1), count * width
    sigmoid: DeviceFunction = device_function(lambda x: logistic(x, x, x, x))
    (get_all, add_all, put_all), (get, _, put) = _movers(count, width), _movers(1, width)

    @device_function
    def saved(gate: Real) -> Real:
        """In bfloat16, a gate that is nearly open keeps its slope as its distance below one."""
        return gate - one if narrow_gates and half < gate < one else gate

    @device_function
    def take_step(lane: int, given: Any) -> None:
        """`kept` has the state that the step starts from, and gets its memory."""
        own, recalled, kept, result = given
        second, third, last = width + lane, 2 * width + lane, room - width + lane
        opening = sigmoid(own[lane] + recalled[lane])
        keeping = sigmoid(own[second] + recalled[second])
        if count == 4:
            candidate = maths.tanh(own[third] + recalled[third])
            emitting = sigmoid(own[last] + recalled[last])
            kept[lane] = keeping * kept[lane] + opening * candidate
            result[lane], own[last] = emitting * maths.tanh(kept[lane]), saved(emitting)
        else:
            candidate = maths.tanh(own[third] + opening * recalled[third])
            result[lane] = candidate + keeping * (kept[lane] - candidate)
            kept[lane] = recalled[third]
        own[lane], own[second], own[third] = saved(opening), saved(keeping), candidate

    take_steps = unrolled(width, take_step)

    def kernel(
        gates: Pointer,
        memories: Pointer,
        out: Pointer,
        hidden: Pointer,
        cell: Pointer,
        factor: Pointer,
        sums: Pointer,
        input_bias: Pointer,
        bias: Pointer,
        lengths: Pointer,
        sizes: Sizes,
        has_biases: Sizes,
        toward: int,
        step: int,
    ) -> None:
        (batch, length, units, _), index = sizes, width * grid_thread()
        own, recalled = registers(real, room), registers(real, room)
        kept, result = registers(real, width), registers(real, width)
        if index >= batch * units:
            return
        row, unit = divide(index, units)
        end, at = _length_of(lengths, row, sizes), row * length + step
        here, place = at * units + unit, at * count * units + unit
        if step < end:
            get_all(own, gates, place, units)
            get_all(recalled, sums, row * count * units + unit, units)
            if has_biases[0]:
                add_all(own, input_bias, unit, units)
            if has_biases[1]:
                add_all(recalled, bias, unit, units)
            if count == 3:
                get(kept, hidden, index, 0)
            elif 0 <= step - toward < end:
                get(kept, memories, here - toward * units, 0)
            else:
                get(kept, cell, index, 0)
            take_steps(0, (own, recalled, kept, result))
            put(result, factor, index, 0)
            if count == 3 or not 0 <= step + toward < end:
                put(result, hidden, index, 0)
                if count == 4:
                    put(kept, cell, index, 0)
        else:
            fill(own, room, zero)
            fill(kept, width, zero)
            fill(result, width, zero)
        put_all(own, gates, place, units)
        put(kept, memories, here, 0)
        put(result, out, here, 0)

    return _program(kernel, dtype, 9)


@specialised
def recurrent_step_grad(dtype: str, count: int, width: int) -> Program:
    """`sums` is what the next step gave the hidden state by its product. `slopes` may be `gates`.

    Beyond the first step, this only takes in `sums`. `has` is for `upstream` and for `factor`.
    """
    real = np.dtype(dtype).type
    zero, one, room = real(0), real(1), count * width
    (get_all, _, put_all), (get, add, put) = _movers(count, width), _movers(1, width)
    opened: DeviceFunction = device_function(lambda saved: saved + one if saved < zero else saved)

    @device_function
    def go_back(lane: int, given: Any) -> None:
        """The gates become their slopes. `carried` is an LSTM's by its cell, or a GRU's reset."""
        own, g, memory, kept, carried = given
        second, third, last = width + lane, 2 * width + lane, room - width + lane
        opening, keeping, candidate = opened(own[lane]), opened(own[second]), own[third]
        if count == 4:
            emitting, squashed = opened(own[last]), maths.tanh(memory[lane])
            by_memory = carried[lane] + g[lane] * emitting * (one - squashed * squashed)
            own[lane] = by_memory * candidate * opening * (one - opening)
            own[second] = by_memory * kept[lane] * keeping * (one - keeping)
            own[third] = by_memory * opening * (one - candidate * candidate)
            own[last] = g[lane] * squashed * emitting * (one - emitting)
            carried[lane] = by_memory * keeping
        else:
            own[third] = g[lane] * (one - keeping) * (one - candidate * candidate)
            own[second] = g[lane] * (kept[lane] - candidate) * keeping * (one - keeping)
            own[lane] = own[third] * memory[lane] * opening * (one - opening)
            g[lane], carried[lane] = g[lane] * keeping, opening

    all_go_back = unrolled(width, go_back)

    def kernel(
        slopes: Pointer,
        hidden_slopes: Pointer,
        previous: Pointer,
        by_hidden: Pointer,
        by_cell: Pointer,
        factor: Pointer,
        sums: Pointer,
        gates: Pointer,
        memories: Pointer,
        out: Pointer,
        upstream: Pointer,
        first_hidden: Pointer,
        first_cell: Pointer,
        lengths: Pointer,
        sizes: Sizes,
        has: Sizes,
        toward: int,
        step: int,
    ) -> None:
        (batch, length, units, _), index = sizes, width * grid_thread()
        own, g, state = registers(real, room), registers(real, width), registers(real, width)
        memory, kept = registers(real, width), registers(real, width)
        carried = registers(real, width)
        if index >= batch * units:
            return
        row, unit = divide(index, units)
        end, at = _length_of(lengths, row, sizes), row * length + step
        here, place = at * units + unit, at * count * units + unit
        runs, next_ran = 0 <= step < end, 0 <= step + toward < end
        fill(g, width, zero)
        if count == 3 or not next_ran:  # an LSTM's hidden state leads only to the product
            get(g, by_hidden, index, 0)
        if next_ran:
            add(g, sums, index, 0)
        if runs:
            is_first, before = not 0 <= step - toward < end, here - toward * units
            if has[0]:
                add(g, upstream, here, 0)
            if is_first:
                get(state, first_hidden, index, 0)
            else:
                get(state, out, before, 0)
            get_all(own, gates, place, units)
            get(memory, memories, here, 0)
            if count == 4:
                get(kept, first_cell if is_first else memories, index if is_first else before, 0)
                get(carried, by_cell, index, 0)
                all_go_back(0, (own, g, memory, kept, carried))
                put(carried, by_cell, index, 0)
            else:
                all_go_back(0, (own, g, memory, state, carried))
        else:
            fill(own, room, zero)
            fill(state, width, zero)
            fill(carried, width, zero)
        if count == 3 or not runs:
            put(g, by_hidden, index, 0)
        if 0 <= step < length:
            put(state, previous, here, 0)
            put_all(own, slopes, place, units)
            if count == 3:
                for lane in range(width):
                    own[2 * width + lane] *= carried[lane]
                put_all(own, hidden_slopes, place, units)
            if has[1]:
                put_all(own, factor, row * count * units + unit, units)

    return _program(kernel, dtype, 13)


def _width_and_threads(gpu: Gpu, hidden: Array, *arrays: Array | None) -> tuple[int, int]:
    """A small step waits on its threads' arithmetic and not on memory, so they take less."""
    fills_gpu = SIMULATED or hidden.size >= 8 * _THREADS * gpu.processors
    width = width_for(gpu, hidden, *arrays, most=8 if fills_gpu else 4)
    return width, hidden.size // width


def _launch_step(gpu: Gpu, program: Program, count: int, nbytes: int, *arguments: Any) -> None:
    grid = -(-count // _THREADS), min(count, _THREADS)
    gpu.launch(program, *grid, *arguments, work=Work(program.name, nbytes))


@gpu_call(writes=7)
def _take_steps(gpu: Gpu, *arrays: Any, reverse: bool, precision: str) -> None:
    *pointers, lengths, weight = arrays
    gates, memory, out, hidden, cell, factor, sums, *biases = pointers
    (width, count), length = _width_and_threads(gpu, hidden, *pointers), out.shape[1]
    program = recurrent_step(hidden.dtype.name, 4 if cell else 3, width, is_bfloat16(gates.dtype))
    arguments = *pointers, lengths, (*out.shape, bool(lengths)), [x is not None for x in biases]
    # An LSTM reads its last memory, and writes its states once. A GRU updates its state each time.
    in_all = bytes_of(gates, gates, memory, out, *([memory, hidden, cell] if cell else []))
    each_time = bytes_of(factor, sums, *biases, *([] if cell else [hidden, hidden]))
    nbytes = each_time + in_all // max(length, 1)
    toward = -1 if reverse else 1
    for step in range(length)[::toward]:
        multiply(gpu, sums, factor, matrix_transpose(weight), False, precision)
        _launch_step(gpu, program, count, nbytes, *arguments, toward, step)


@gpu_call(writes=7)
def _take_steps_back(gpu: Gpu, *arrays: Any, reverse: bool, precision: str) -> None:
    *pointers, lengths, weight = arrays
    slopes, hidden_slopes, previous, by_hidden, by_cell, factor, sums, *saved = pointers
    gates, memory, out, g, hidden, cell = saved
    (width, count), length = _width_and_threads(gpu, hidden, *pointers), out.shape[1]
    program = recurrent_step_grad(hidden.dtype.name, 4 if cell else 3, width)
    arguments = *pointers, lengths, (*out.shape, bool(lengths)), (g is not None, bool(factor))
    sequences = slopes, hidden_slopes, previous, gates, memory, cell and memory, out, g
    carried = by_cell or by_hidden
    nbytes = bytes_of(*sequences) // max(length, 1) + bytes_of(factor, sums, carried, carried)
    for step in range(length + 1) if reverse else range(length - 1, -2, -1):
        _launch_step(gpu, program, count, nbytes, *arguments, -1 if reverse else 1, step)
        if 0 <= step < length:
            rows = factor or subscript(hidden_slopes or slopes, (slice(None), step))
            multiply(gpu, sums, rows, weight, False, precision)


@launcher("recurrent")
def _recur(x: Array, *inputs: Any, **options: Any) -> tuple[Array, ...]:
    """The steps add the input's bias too, which saves a pass over all the projections."""
    weight_ih, weight_hh, bias_ih, *rest = inputs
    input_bias = weight_ih and bias_ih and contiguous(bias_ih)

    def run_steps(*arrays: Any, reverse: bool, precision: str) -> None:
        *results, weight, bias, lengths = arrays
        hidden, weight = results[3], as_factor(weight, precision)
        factor = copy(hidden, empty(hidden.shape, weight.dtype))
        sums = empty((hidden.shape[0], weight.shape[0]), hidden.dtype)
        read = input_bias, bias, lengths, weight
        _take_steps(*results, factor, sums, *read, reverse=reverse, precision=precision)

    options |= {"product": fused_product, "run_steps": run_steps}
    return recur(x, weight_ih, weight_hh, None, *rest, **options)


def _run_back_and_sum(*arrays: Any, reverse: bool, precision: str) -> list[Array]:
    results, (*saved, weight) = arrays[:5], arrays[5:]
    slopes, by_hidden, weight = results[0], results[3], as_factor(weight, precision)
    shape, sums = (by_hidden.shape[0], weight.shape[0]), empty(by_hidden.shape, by_hidden.dtype)
    factor = None if slopes.dtype == weight.dtype else empty(shape, weight.dtype)
    _take_steps_back(*results, factor, sums, *saved, weight, reverse=reverse, precision=precision)
    totals = []
    for each in filter(None, results[:2]):
        totals.append(empty(shape[1:], by_hidden.dtype))
        sum_into(totals[-1], each, (0, 1), 1)
    return totals


launcher("recurrent_grad")(functools.partial(recur_grad, run_steps=_run_back_and_sum))
