"""An optimiser's step for all its parameters in one launch. It does nothing after a fault."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...arrays.array import Array, is_bfloat16
from ...arrays.buffers import Storage
from ...arrays.launch import Launch
from ..common import divisors
from ..common.aliases import DeviceFunction, Pointer, Real, Sizes
from ..common.divisors import divide_by
from ..common.lanes import is_aligned, lanes
from ..common.tables import HEADER, own_row, table_for
from ..language import (
    Program,
    atomic_add,
    bfloat16_at,
    blocks,
    device_function,
    divide,
    fence,
    maths,
    pointer_at,
    registers,
    shared,
    specialised,
    sync_block,
    thread,
    threads,
)
from ..runtime.costs import Work
from ..runtime.gpu import ARRIVALS, FAULTS, Gpu, variant

# As the CPU numbers them.
_RULES = "sgd", "nesterov", "adam", "adamw", "rmsprop"
_LR, _WEIGHT_DECAY, _MOMENTUM_RATE, _SQUARE_RATE, _EPS, _OPTION_COUNT = range(6)
# The rates of one step. A moment keeps a share of itself, and takes a share of the new value.
_STEP, _DECAY, _SHRINK, _KEEP, _TAKE = range(5)
_SQUARE_KEEP, _SQUARE_TAKE, _ROOT_SCALE, _ROOT_EPS, _RATE_COUNT = range(5, 10)
# An array that follows a weight in its own order: its address, whether it is bfloat16, whether
# neighbours are vectors, a `divisor` for each of the last two of three axes, and three steps.
_ADDRESS, _IS_NARROW, _IS_FLAT, _MIDDLE, _LAST, _STEPS, _FOLLOWER = 0, 1, 2, 3, 6, 9, 12
# A row of the table. The first `_BY_FOURS` elements are taken as vectors.
_WEIGHT, _IDS, _MOMENTUM, _MEAN_SQUARE, _PEAK_OR_MEAN = range(HEADER, HEADER + 5)
_SIZE, _BY_FOURS, _WIDTH, _HEIGHT, _COUNT, _GRAD = range(HEADER + 5, HEADER + 11)
_COPY, _ROW = _GRAD + _FOLLOWER, _GRAD + 2 * _FOLLOWER
_ELEMENTS_PER_THREAD = 16
_MOST_SCATTERED = 64  # neighbours that may lie apart in a follower, as a filter's positions do


@device_function
def _offset(row: Pointer, of: int, index: int) -> int:
    """Where a follower has an element of its weight."""
    if row[of + _IS_FLAT]:
        return index
    at = of + _LAST
    rest, last = divide_by(index, row[at], row[at + 1], row[at + 2])
    at = of + _MIDDLE
    first, middle = divide_by(rest, row[at], row[at + 1], row[at + 2])
    at = of + _STEPS
    return int(first * row[at] + middle * row[at + 1] + last * row[at + 2])


@specialised
def optimizer_step(rule: str, dtype: str, has_bfloat16: bool) -> Program:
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
    def moved(old: tuple[Real, ...], row: Pointer, rates: Pointer) -> tuple[Real, ...]:
        """From a gradient, a weight and its three moments, to the last four after the step."""
        grad, weight, momentum, square, third = old
        grad = grad if rates[_DECAY] == zero else grad + weight * rates[_DECAY]
        move = grad
        if adam or rmsprop:
            square = square * rates[_SQUARE_KEEP] + grad * grad * rates[_SQUARE_TAKE]
        spread = square
        if adam:
            if row[_PEAK_OR_MEAN]:
                spread = third = max(square, third)
            momentum = momentum * rates[_KEEP] + grad * rates[_TAKE]
            move = momentum / (maths.sqrt(spread) * rates[_ROOT_SCALE] + rates[_ROOT_EPS])
        else:
            if rmsprop:
                if row[_PEAK_OR_MEAN]:
                    third = third * rates[_SQUARE_KEEP] + grad * rates[_SQUARE_TAKE]
                    spread = max(square - third * third, zero)
                move = grad / (maths.sqrt(spread) + rates[_ROOT_EPS])
            if row[_MOMENTUM]:
                momentum = momentum * rates[_KEEP] + move * rates[_TAKE]
                move = momentum * rates[_KEEP] + grad if nesterov else momentum
        return weight * rates[_SHRINK] - move * rates[_STEP], momentum, square, third

    def updater(width: int) -> DeviceFunction:
        """For `width` elements of a weight from `at` on, whose gradient starts at `index`."""
        (read, write, _), zeros, room = lanes(width), (zero,) * width, 5 * width

        @device_function
        def gather(values: Pointer, x: Pointer, row: Pointer, index: int) -> None:
            if row[_GRAD + _IS_FLAT]:
                vector = read(x, index)
                for lane in range(width):
                    values[lane] = vector[lane]
            else:
                for lane in range(width):
                    values[lane] = x[_offset(row, _GRAD, index + lane)]

        @device_function
        def fetch(address: int, at: int) -> Any:
            return read(pointer_at(real, address), at) if address else zeros

        @device_function
        def put(address: int, at: int, values: Pointer, first: int) -> None:
            if address:
                write(pointer_at(real, address), at, values, first)

        @device_function
        def update(row: Pointer, rates: Pointer, at: int, index: int) -> None:
            weight, momentum = fetch(row[_WEIGHT], at), fetch(row[_MOMENTUM], at)
            square, third = fetch(row[_MEAN_SQUARE], at), fetch(row[_PEAK_OR_MEAN], at)
            new = registers(real, room)
            if has_bfloat16 and row[_GRAD + _IS_NARROW]:
                gather(new, bfloat16_at(row[_GRAD + _ADDRESS]), row, index)
            else:
                gather(new, pointer_at(real, row[_GRAD + _ADDRESS]), row, index)
            for lane in range(width):
                old = new[lane], weight[lane], momentum[lane], square[lane], third[lane]
                made = moved(old, row, rates)
                new[width + lane], new[2 * width + lane] = made[0], made[1]
                new[3 * width + lane], new[4 * width + lane] = made[2], made[3]
            put(row[_WEIGHT], at, new, width)
            put(row[_MOMENTUM], at, new, 2 * width)
            put(row[_MEAN_SQUARE], at, new, 3 * width)
            put(row[_PEAK_OR_MEAN], at, new, 4 * width)
            if has_bfloat16 and row[_COPY + _ADDRESS]:
                copy = bfloat16_at(row[_COPY + _ADDRESS])
                if row[_COPY + _IS_FLAT]:
                    write(copy, at, new, width)
                else:
                    for lane in range(width):
                        copy[_offset(row, _COPY, at + lane)] = new[width + lane]

        return update

    update_one, update_four = updater(1), updater(4)

    def kernel(
        table: Pointer, options: Pointer, counts: Pointer, status: Pointer, sizes: Sizes
    ) -> None:
        parameters, group, tick = sizes
        rates, row, is_last = shared(real, _RATE_COUNT), shared(np.int64, _ROW), shared(np.int64, 1)
        if status[FAULTS]:
            return
        start, first, stride = own_row(table, parameters, _ROW)
        if thread() < _ROW:
            row[thread()] = table[start + thread()]
        if thread() == 0:
            set_rates(rates, options, group * _OPTION_COUNT, counts[table[start + _COUNT]] + 1)
            fence()
            is_last[0] = atomic_add(status, ARRIVALS, 1) == blocks() - 1
        sync_block()
        # The last block to read its step count increments all the counts.
        if is_last[0]:
            if thread() == 0:
                status[ARRIVALS], counts[0] = 0, counts[0] + tick
            each = thread()
            while each < parameters:
                counts[table[each * _ROW + _COUNT]] += 1
                each += threads()
        index = 4 * first
        while index < row[_BY_FOURS]:
            update_four(row, rates, index, index)
            index += 4 * stride
        index = row[_BY_FOURS] + first
        while index < row[_SIZE]:
            at = index
            if row[_IDS]:
                line, column = divide(index, row[_WIDTH])
                target = pointer_at(np.int64, row[_IDS])[line]
                at = target * row[_WIDTH] + column if 0 <= target < row[_HEIGHT] else -1
            if at >= 0:
                update_one(row, rates, at, index)
            index += stride

    return Program(
        kernel, "*int64 *float64 *int64 *int64 int64[3]", most_threads=256, least_blocks=2
    )


def parameters_of(launch: Launch) -> dict[int, tuple[Any, ...]]:
    """By its place, each parameter that is not skipped: its weight, gradient, ids and moments."""
    operands = launch.operands[2:]
    each = enumerate(operands[at : at + 6] for at in range(0, len(operands), 6))
    return {place: own for place, own in each if own[0] is not None}


def can_follow(x: Array) -> bool:
    """Whether the kernel can go through an array in row-major order, at little extra cost."""
    if not (0 < x.ndim <= 3 and x.size < divisors.LIMIT):
        return False
    return x.strides[-1] == 1 or x.shape[-1] <= _MOST_SCATTERED


def _follower(gpu: Gpu, x: Array | None, is_flat: bool) -> list[int]:
    if x is None or is_flat:
        return [gpu.address(x), bool(x and is_bfloat16(x.dtype)), True, *[0] * (_FOLLOWER - 3)]
    (*_, middle, last), steps = (1, 1, *x.shape), (0, 0, *x.strides)[-3:]
    sizes = *divisors.divisor(middle), *divisors.divisor(last)
    return [gpu.address(x), is_bfloat16(x.dtype), False, *sizes, *steps]


def step(
    gpu: Gpu,
    launch: Launch,
    grads: Mapping[Storage, Array] | None = None,
    copies: Mapping[Storage, Array] | None = None,
) -> None:
    """`grads` replace some gradients, and `copies` take some weights' new values in bfloat16.

    Those are by the storage that they stand for, and are arrays that the kernel `can_follow`.
    """
    (options, counts, *_), settings = launch.operands, launch.settings
    rows, held, nbytes, has_bfloat16 = [], list[Array | None](), 0, False
    for place, (weight, grad, ids, *moments) in parameters_of(launch).items():
        source, copy = (grads or {}).get(grad.storage), (copies or {}).get(weight.storage)
        # A trace may have worked out a constant gradient on the host.
        grad, ids, source = map(gpu.resident, (grad, ids, source))
        held += grad, ids, source  # until the launch, since the table has only their addresses
        changed = [weight, *filter(None, moments)]
        followers = [source or grad, copy]
        are_flat = [not x or (x.strides == (1,) and is_aligned(gpu, x)) for x in (source, copy)]
        flat = changed if source else [*changed, grad]
        by_fours = grad.size & -4 if ids is None and all(is_aligned(gpu, x) for x in flat) else 0
        height, width = weight.shape if ids is not None else (0, 0)
        row = [*map(gpu.address, (weight, ids, *moments)), grad.size, by_fours, width, height]
        row.append(settings.first_count + place)
        for x, is_flat in zip(followers, are_flat, strict=True):
            row += _follower(gpu, x, is_flat)
        rows.append((grad.size // _ELEMENTS_PER_THREAD, row))
        nbytes += grad.size * sum(x.dtype.itemsize for x in filter(None, 2 * changed + followers))
        has_bfloat16 |= any(is_bfloat16(x.dtype) for x in filter(None, followers))
    table, grid = table_for(gpu, rows)
    program = optimizer_step(_RULES[settings.rule], weight.dtype.name, has_bfloat16)
    sizes, work = (len(rows), settings.group, settings.tick), Work(program.name, nbytes)
    gpu.launch(program, grid, gpu.block, table, options, counts, gpu.status, sizes, work=work)


variant("optimizers", "step")(step)
