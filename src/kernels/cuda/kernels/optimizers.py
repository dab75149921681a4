"""An optimiser's step for all its parameters in one launch. It does nothing after a fault."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...arrays.array import from_numpy
from ...arrays.launch import Launch
from ..language import (
    Program,
    atomic_add,
    block,
    blocks,
    device_function,
    divide,
    fence,
    maths,
    pointer_at,
    shared,
    specialised,
    sync_block,
    thread,
    threads,
)
from ..runtime.gpu import ARRIVALS, FAULTS, Gpu, variant

# As the CPU numbers them.
_RULES = "sgd", "nesterov", "adam", "adamw", "rmsprop"
_OPTION_COUNT = 5
# A row of the table: six addresses as the CPU orders its operands, and then these.
_WEIGHT, _GRAD, _IDS, _MOMENT = 0, 1, 2, 3
_SIZE, _WIDTH, _HEIGHT, _COUNT, _FIRST_BLOCK, _BLOCKS, _ROW = range(6, 13)
_ELEMENTS_PER_THREAD = 8


@specialised
def optimizer_step(rule: str, dtype: str) -> Program:
    real = np.dtype(dtype).type
    zero = real(0)
    adam, decoupled = rule in ("adam", "adamw"), rule == "adamw"
    rmsprop, nesterov = rule == "rmsprop", rule == "nesterov"

    @device_function
    def set_rates(rates: Any, options: Any, at: int, step: int) -> None:
        """Worked out in float64, by one thread of each block."""
        lr, decay, keep, second_keep = (
            options[at],
            options[at + 1],
            options[at + 2],
            options[at + 3],
        )
        shrink = root_scale = take = 1.0
        if decoupled:
            shrink, decay = 1 - lr * decay, 0.0
        if adam:
            take, lr = 1 - keep, lr / (1 - maths.pow(keep, float(step)))
            root_scale = 1 / maths.sqrt(1 - maths.pow(second_keep, float(step)))
        elif step > 1 and not rmsprop:
            take = 1 - second_keep  # SGD dampens all but its first gradient
        rates[0], rates[1], rates[2], rates[3], rates[4] = lr, decay, shrink, keep, take
        rates[5], rates[6], rates[7], rates[8] = (
            second_keep,
            1 - second_keep,
            root_scale,
            options[at + 4],
        )

    @device_function
    def blend(address: int, at: int, keep: Any, value: Any, take: Any) -> Any:
        moment = pointer_at(real, address)
        blended = moment[at] * keep + value * take
        moment[at] = blended
        return blended

    @device_function
    def moved(weight: Any, grad: Any, at: int, moments: Any, rates: Any) -> Any:
        first, second, third = moments
        grad = grad if rates[1] == zero else grad + weight * rates[1]
        move, square = grad, zero
        if adam or rmsprop:
            square = blend(second, at, rates[5], grad * grad, rates[6])
        if adam:
            if third:
                square = max(square, pointer_at(real, third)[at])
                pointer_at(real, third)[at] = square
            move = blend(first, at, rates[3], grad, rates[4]) / (
                maths.sqrt(square) * rates[7] + rates[8]
            )
        else:
            if rmsprop:
                if third:
                    mean = blend(third, at, rates[5], grad, rates[6])
                    square = max(square - mean * mean, zero)
                move = grad / (maths.sqrt(square) + rates[8])
            if first:
                move = blend(first, at, rates[3], move, rates[4])
                move = move * rates[3] + grad if nesterov else move
        return weight * rates[2] - move * rates[0]

    def kernel(table: Any, options: Any, counts: Any, status: Any, sizes: Any) -> None:
        parameters, group, tick = sizes
        rates, low, high = shared(real, 9), 0, parameters
        if status[FAULTS]:
            return
        while high - low > 1:
            middle = (low + high) >> 1
            if table[middle * _ROW + _FIRST_BLOCK] <= block():
                low = middle
            else:
                high = middle
        row = low * _ROW
        if thread() == 0:
            set_rates(rates, options, group * _OPTION_COUNT, counts[table[row + _COUNT]] + 1)
            fence()
            # The last block to have read its count moves them all on.
            if atomic_add(status, ARRIVALS, 1) == blocks() - 1:
                status[ARRIVALS], counts[0] = 0, counts[0] + tick
                for each in range(parameters):
                    counts[table[each * _ROW + _COUNT]] += 1
        sync_block()
        weight, grad = pointer_at(real, table[row + _WEIGHT]), pointer_at(real, table[row + _GRAD])
        moments = table[row + _MOMENT], table[row + _MOMENT + 1], table[row + _MOMENT + 2]
        ids, width, height = table[row + _IDS], table[row + _WIDTH], table[row + _HEIGHT]
        start = (block() - table[row + _FIRST_BLOCK]) * threads() + thread()
        for index in range(start, table[row + _SIZE], table[row + _BLOCKS] * threads()):
            at = index
            if ids:
                line, column = divide(index, width)
                target = pointer_at(np.int64, ids)[line]
                at = target * width + column if 0 <= target < height else -1
            if at >= 0:
                weight[at] = moved(weight[at], grad[index], at, moments, rates)

    return Program(kernel, "*int64 *float64 *int64 *int64 int64[3]")


@variant("optimizers", "step")
def _step(gpu: Gpu, launch: Launch) -> None:
    (options, counts, *operands), (rule, group, first_count, tick, *_) = (
        launch.operands,
        launch.ints,
    )
    rows, grid = [], 0
    for place in range(len(operands) // 6):
        weight, grad, ids, *_ = own = operands[6 * place : 6 * place + 6]
        if weight is not None:
            share = min(-(-grad.size // (_ELEMENTS_PER_THREAD * gpu.block)) or 1, gpu.most_blocks)
            height, width = weight.shape if ids is not None else (0, 0)
            rows.append(
                [*map(gpu.address, own), grad.size, width, height, first_count + place, grid, share]
            )
            grid += share
    table = from_numpy(np.array(rows, np.int64))
    program = optimizer_step(_RULES[rule], operands[0].dtype.name)
    gpu.launch(
        program, grid, gpu.block, table, options, counts, gpu.status, (len(rows), group, tick)
    )
