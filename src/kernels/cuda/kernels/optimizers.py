"""An optimiser's step for all its parameters in one launch. It does nothing after a fault."""

from __future__ import annotations

import numpy as np

from ...arrays.launch import Launch
from ..common.aliases import Pointer, Real, Sizes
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
_LR, _WEIGHT_DECAY, _MOMENTUM_RATE, _SQUARE_RATE, _EPS, _OPTION_COUNT = range(6)
# The rates of one step. A moment keeps a share of itself, and takes a share of the new value.
_STEP, _DECAY, _SHRINK, _KEEP, _TAKE = range(5)
_SQUARE_KEEP, _SQUARE_TAKE, _ROOT_SCALE, _ROOT_EPS, _RATE_COUNT = range(5, 10)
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
    def set_rates(rates: Pointer, options: Pointer, at: int, step: int) -> None:
        """Worked out in float64, by one thread of each block."""
        lr, decay = options[at + _LR], options[at + _WEIGHT_DECAY]
        keep, square_keep = options[at + _MOMENTUM_RATE], options[at + _SQUARE_RATE]
        shrink = root_scale = take = 1.0
        if decoupled:
            shrink, decay = 1 - lr * decay, 0.0
        if adam:
            take, lr = 1 - keep, lr / (1 - maths.pow(keep, float(step)))
            root_scale = 1 / maths.sqrt(1 - maths.pow(square_keep, float(step)))
        elif step > 1 and not rmsprop:
            take = 1 - square_keep  # SGD dampens all but its first gradient
        rates[_STEP], rates[_DECAY], rates[_SHRINK] = lr, decay, shrink
        rates[_KEEP], rates[_TAKE] = keep, take
        rates[_SQUARE_KEEP], rates[_SQUARE_TAKE] = square_keep, 1 - square_keep
        rates[_ROOT_SCALE], rates[_ROOT_EPS] = root_scale, options[at + _EPS]

    @device_function
    def blend(address: int, at: int, keep: Real, value: Real, take: Real) -> Real:
        moment = pointer_at(real, address)
        blended = moment[at] * keep + value * take
        moment[at] = blended
        return blended

    @device_function
    def moved(
        weight: Real, grad: Real, at: int, moments: tuple[int, int, int], rates: Pointer
    ) -> Real:
        momentum, mean_square, peak_or_mean = moments
        grad = grad if rates[_DECAY] == zero else grad + weight * rates[_DECAY]
        move, square = grad, zero
        if adam or rmsprop:
            square = blend(mean_square, at, rates[_SQUARE_KEEP], grad * grad, rates[_SQUARE_TAKE])
        if adam:
            if peak_or_mean:
                square = max(square, pointer_at(real, peak_or_mean)[at])
                pointer_at(real, peak_or_mean)[at] = square
            move = blend(momentum, at, rates[_KEEP], grad, rates[_TAKE]) / (
                maths.sqrt(square) * rates[_ROOT_SCALE] + rates[_ROOT_EPS]
            )
        else:
            if rmsprop:
                if peak_or_mean:
                    mean = blend(peak_or_mean, at, rates[_SQUARE_KEEP], grad, rates[_SQUARE_TAKE])
                    square = max(square - mean * mean, zero)
                move = grad / (maths.sqrt(square) + rates[_ROOT_EPS])
            if momentum:
                move = blend(momentum, at, rates[_KEEP], move, rates[_TAKE])
                move = move * rates[_KEEP] + grad if nesterov else move
        return weight * rates[_SHRINK] - move * rates[_STEP]

    def kernel(
        table: Pointer, options: Pointer, counts: Pointer, status: Pointer, sizes: Sizes
    ) -> None:
        parameters, group, tick = sizes
        rates, low, high = shared(real, _RATE_COUNT), 0, parameters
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
            # The last block to read its step count increments all the counts.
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
    (options, counts, *operands), settings = launch.operands, launch.settings
    rows, grid = [], 0
    for place in range(len(operands) // 6):
        weight, grad, ids, *_ = own = operands[6 * place : 6 * place + 6]
        if weight is not None:
            share = min(-(-grad.size // (_ELEMENTS_PER_THREAD * gpu.block)) or 1, gpu.most_blocks)
            height, width = weight.shape if ids is not None else (0, 0)
            count = settings.first_count + place
            rows.append([*map(gpu.address, own), grad.size, width, height, count, grid, share])
            grid += share
    table = gpu.table(rows)
    program = optimizer_step(_RULES[settings.rule], operands[0].dtype.name)
    sizes = len(rows), settings.group, settings.tick
    gpu.launch(program, grid, gpu.block, table, options, counts, gpu.status, sizes)
