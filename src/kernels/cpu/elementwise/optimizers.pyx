"""An optimiser's step for many parameters, a moving average's, and the joint norm of gradients."""
from libc.math cimport INFINITY, pow, sqrt
from libc.stdint cimport int64_t

from ..._call cimport (
    FLOAT32, Call, ceil_div, even_tasks, round_up, run_tasks, share_start, thread_count,
)
from ...system.debug cimport count_path
from ..sharing cimport for_shares
from .optimizer_call cimport *
from ..simd.vectors cimport *


cdef extern from "../system/platform.h" nogil:
    """
    #if defined(__x86_64__)
    #define HG_FLUSH_SUBNORMALS 0x8040
    #else
    #define HG_FLUSH_SUBNORMALS (1 << 24)
    #endif
    """
    int64_t FLUSH_SUBNORMALS "HG_FLUSH_SUBNORMALS"
    int64_t float_mode "hg_float_mode"()
    void set_float_mode "hg_set_float_mode"(int64_t mode)

cdef enum:
    LINE = 16  # elements; no two tasks write to one cache line
    TASK_ELEMENTS = 16384
    TASKS_PER_THREAD = 8
    ROWS_AHEAD = 4
    NORM_TASKS = 64
    NORM_LANES = 32

cdef struct Rates:
    double step  # the learning rate, with Adam's first bias correction
    double decay
    double shrink
    double momentum_keep, momentum_take
    double square_keep, square_take
    double root_scale
    double eps
    bint nesterov

cdef struct Run:
    real* weight
    const real* grad
    real* moments[MOMENTS]

cdef struct Job:
    const Call* call
    int64_t lines
    int64_t tasks


cdef Rates rates_at(const Call* call, int64_t step) noexcept nogil:
    cdef int64_t rule = call.settings.step.rule, group = call.settings.step.group
    cdef const double* options = <double*>call.data[OPTIONS] + group * OPTION_COUNT
    cdef Rates rates
    rates.step, rates.decay, rates.eps = options[LR], options[WEIGHT_DECAY], options[EPS]
    rates.shrink = rates.root_scale = rates.momentum_take = 1
    rates.momentum_keep = options[MOMENTUM_RATE]
    rates.square_keep, rates.square_take = options[SQUARE_RATE], 1 - options[SQUARE_RATE]
    rates.nesterov = rule == NESTEROV
    if rule == ADAM or rule == ADAMW:
        rates.momentum_take = 1 - rates.momentum_keep
        rates.step /= 1 - pow(rates.momentum_keep, step)
        rates.root_scale = 1 / sqrt(1 - pow(rates.square_keep, step))
        if rule == ADAMW:
            rates.shrink, rates.decay = 1 - options[LR] * options[WEIGHT_DECAY], 0
    elif rule != RMSPROP and step > 1:
        rates.momentum_take = rates.square_take  # SGD dampens all but its first gradient
    return rates


cdef inline vec write(real* place, vec value, int64_t count) noexcept nogil:
    store_some(place, value, count)
    return value


cdef inline vec blend(
    real* moment, double keep, vec value, double take, int64_t count
) noexcept nogil:
    return write(moment, fma(load_some(moment, count), splat(keep), value * splat(take)), count)


cdef inline void update_vector(
    int rule, const Rates* rates, const Run* run, int64_t at, int64_t count
) noexcept nogil:
    cdef vec weight = load_some(run.weight + at, count), grad = load_some(run.grad + at, count)
    cdef vec move, square, mean
    cdef real* momentum = run.moments[MOMENTUM]
    cdef real* peak_or_mean = run.moments[PEAK_OR_MEAN]
    if rates.decay != 0:
        grad = fma(weight, splat(rates.decay), grad)
    move = grad
    if rule != SGD:
        square = blend(
            run.moments[MEAN_SQUARE] + at, rates.square_keep, grad * grad, rates.square_take, count
        )
    if rule == ADAM:
        weight = weight * splat(rates.shrink)
        move = blend(momentum + at, rates.momentum_keep, grad, rates.momentum_take, count)
        if peak_or_mean != NULL:
            square = larger(load_some(peak_or_mean + at, count), square)
            write(peak_or_mean + at, square, count)
        move = move / fma(vsqrt(square), splat(rates.root_scale), splat(rates.eps))
    else:
        if rule == RMSPROP:
            if peak_or_mean != NULL:
                mean = blend(peak_or_mean + at, rates.square_keep, grad, rates.square_take, count)
                # Rounding can take the variance of a steady gradient below zero.
                square = larger(splat(0), fma(-mean, mean, square))
            move = grad / (vsqrt(square) + splat(rates.eps))
        if momentum != NULL:
            move = blend(momentum + at, rates.momentum_keep, move, rates.momentum_take, count)
            if rates.nesterov:
                move = fma(move, splat(rates.momentum_keep), grad)
    write(run.weight + at, fma(move, splat(-rates.step), weight), count)


cdef inline void update_run(int rule, Rates rates, Run run, int64_t size) noexcept nogil:
    cdef int64_t at = 0
    while at + LANES <= size:
        update_vector(rule, &rates, &run, at, LANES)
        at += LANES
    if at < size:
        update_vector(rule, &rates, &run, at, size - at)


cdef void update_elements(
    int rule, const Rates* rates, char** data, int64_t at, int64_t grad_at, int64_t size
) noexcept nogil:
    cdef Run run
    cdef int i
    run.weight, run.grad = <real*>data[WEIGHT] + at, <real*>data[GRAD] + grad_at
    for i in range(MOMENTS):
        run.moments[i] = <real*>data[MOMENT + i] + at if data[MOMENT + i] != NULL else NULL
    if rule == ADAM or rule == ADAMW:
        update_run(ADAM, rates[0], run, size)
    elif rule == RMSPROP:
        update_run(RMSPROP, rates[0], run, size)
    else:
        update_run(SGD, rates[0], run, size)


cdef inline void prefetch_row(char** data, int64_t at, int64_t width) noexcept nogil:
    cdef int64_t line
    cdef int i
    for line in range(min(ceil_div(width, LINE), 16)):
        prefetch(<real*>data[WEIGHT] + at + line * LINE)
        for i in range(MOMENTS):
            if data[MOMENT + i] != NULL:
                prefetch(<real*>data[MOMENT + i] + at + line * LINE)


cdef void update_rows(
    const Call* call, const Rates* rates, int slot, int64_t start, int64_t end
) noexcept nogil:
    """Apply the rows of a sparse gradient that begin between two of its elements."""
    cdef char** data = call.data + slot
    cdef const int64_t* ids = <int64_t*>data[IDS]
    cdef int64_t rows = call.layouts[slot + WEIGHT].shape[0]
    cdef int64_t width = call.layouts[slot + GRAD].shape[1], last = ceil_div(end, width), i
    for i in range(ceil_div(start, width), last):
        if i + ROWS_AHEAD < last and 0 <= ids[i + ROWS_AHEAD] < rows:
            prefetch_row(data, ids[i + ROWS_AHEAD] * width, width)
        if 0 <= ids[i] < rows:
            update_elements(
                call.settings.step.rule, rates, data, ids[i] * width, i * width, width
            )


cdef inline int64_t size_of(const Call* call, int operand) noexcept nogil:
    return 0 if call.layouts[operand] == NULL else call.layouts[operand].size


cdef void step_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef const Call* call = job.call
    cdef const int64_t* steps = <int64_t*>call.data[COUNTS] + call.settings.step.first_count
    cdef int64_t start = LINE * share_start(job.lines, job.tasks, index)
    cdef int64_t end = LINE * share_start(job.lines, job.tasks, index + 1)
    cdef int64_t size, low, high, rated_step = -1
    cdef Rates rates
    cdef int slot = PARAMETERS
    while end > 0:
        size = size_of(call, slot + GRAD)
        low, high = max(start, 0), min(end, size)
        if low < high:
            if steps[0] != rated_step:
                rated_step = steps[0]
                rates = rates_at(call, rated_step)
            if call.layouts[slot + IDS] != NULL:
                count_path("optimizer: sparse rows")
                update_rows(call, &rates, slot, low, high)
            else:
                update_elements(
                    call.settings.step.rule, &rates, call.data + slot, low, low, high - low
                )
        start -= round_up(size, LINE)
        end -= round_up(size, LINE)
        slot += PER_PARAMETER
        steps += 1


cdef int step(Call* call) noexcept nogil:
    cdef int64_t* counts = <int64_t*>call.data[COUNTS]
    cdef int64_t mode = float_mode()
    cdef Job job = Job(call, 0, 0)
    cdef int i, slot
    counts[0] += call.settings.step.tick
    for i in range((call.count - PARAMETERS) // PER_PARAMETER):
        slot = PARAMETERS + i * PER_PARAMETER
        counts[call.settings.step.first_count + i] += call.layouts[slot + GRAD] != NULL
        job.lines += ceil_div(size_of(call, slot + GRAD), LINE)
    job.tasks = even_tasks(
        call, min(job.lines * LINE // TASK_ELEMENTS, TASKS_PER_THREAD * thread_count(call))
    )
    if job.tasks > 1:
        count_path("optimizer: split")
    # Moments that decay would sit among the subnormals for ever, where arithmetic is slow.
    set_float_mode(mode | FLUSH_SUBNORMALS)
    call.machine.run_tasks(step_task, &job, job.tasks, call.scratch)
    set_float_mode(mode)
    return 0


cdef void average_lines(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef real* averages = <real*>call.data[0]
    cdef real* residuals = <real*>call.data[1]
    cdef const real* targets = <real*>call.data[2]
    cdef vec rate = splat((<real*>call.data[3])[0]), average, residual, step
    cdef int64_t at = first * LINE, stop = min(end * LINE, call.layouts[0].size), left
    while at < stop:
        left = stop - at
        average, residual = load_some(averages + at, left), load_some(residuals + at, left)
        step = (load_some(targets + at, left) - average) * rate
        step += select(equal(average + residual, average), residual, splat(0))
        store_some(averages + at, average + step, left)
        store_some(residuals + at, step - (average + step - average), left)
        at += LANES


cdef int average(Call* call) noexcept nogil:
    """The formulas of `ops/math/moving_average.py`, in one pass and in place.

    Operands: averages, their residuals and their targets, all dense and alike, and the rate.
    """
    cdef int64_t size = call.layouts[0].size
    for_shares(call, average_lines, ceil_div(size, LINE), 3 * size)
    return 0


cdef struct NormJob:
    Job job
    double zoom  # a power of two, by which the values are multiplied first
    double sums[NORM_TASKS]


cdef inline double sum_squares(
    const char* data, bint narrow, double zoom, int64_t low, int64_t high
) noexcept nogil:
    """Summed as doubles, so that the gradients which most need clipping do not overflow."""
    cdef double sums[NORM_LANES]
    cdef double value, total = 0
    cdef int64_t i
    for i in range(NORM_LANES):
        sums[i] = 0
    while low + NORM_LANES <= high:
        for i in range(NORM_LANES):
            value = (<float*>data)[low + i] if narrow else (<double*>data)[low + i] * zoom
            sums[i] += value * value
        low += NORM_LANES
    for i in range(low, high):
        value = (<float*>data)[i] if narrow else (<double*>data)[i] * zoom
        total += value * value
    for i in range(NORM_LANES):
        total += sums[i]
    return total


cdef void norm_task(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef NormJob* norm = <NormJob*>context
    cdef const Call* call = norm.job.call
    cdef int64_t start = LINE * share_start(norm.job.lines, norm.job.tasks, index)
    cdef int64_t end = LINE * share_start(norm.job.lines, norm.job.tasks, index + 1), size
    cdef double total = 0, zoom = norm.zoom, narrow
    cdef int operand = 2
    while end > 0:
        size = call.layouts[operand].size
        if start < size and call.layouts[operand].dtype == FLOAT32:
            narrow = sum_squares(call.data[operand], True, 1, max(start, 0), min(end, size))
            total += narrow * zoom * zoom
        elif start < size:
            total += sum_squares(call.data[operand], False, zoom, max(start, 0), min(end, size))
        start -= round_up(size, LINE)
        end -= round_up(size, LINE)
        operand += 1
    norm.sums[index] = total


cdef double zoomed_norm(NormJob* norm, double zoom) noexcept nogil:
    cdef double total = 0
    cdef int i
    norm.zoom = zoom
    run_tasks(norm.job.call, norm_task, norm, norm.job.tasks)
    for i in range(norm.job.tasks):
        total += norm.sums[i]
    return sqrt(total)


cdef int global_norm(Call* call) noexcept nogil:
    """Operands: the result, a float64 to multiply it by, then dense arrays of either float type."""
    cdef NormJob norm
    cdef int i
    norm.job = Job(call, 0, 0)
    for i in range(2, call.count):
        norm.job.lines += ceil_div(call.layouts[i].size, LINE)
    norm.job.tasks = max(1, min(norm.job.lines * LINE // (2 * TASK_ELEMENTS), NORM_TASKS))
    if norm.job.tasks > 1:
        count_path("global norm: split")
    cdef double result = zoomed_norm(&norm, 1)
    # Only the squares of float64 values can overflow or underflow.
    if BITS == 64 and (result == INFINITY or result < 2.0 ** -450):
        count_path("global norm: careful")
        result = zoomed_norm(&norm, 2.0 ** -600 if result == INFINITY else 2.0 ** 600)
    (<real*>call.data[0])[0] = <real>(result * (<double*>call.data[1])[0] / norm.zoom)
    return 0


KERNELS = {"step": <size_t>step, "average": <size_t>average, "global_norm": <size_t>global_norm}
