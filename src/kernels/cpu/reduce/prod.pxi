# Products of floats that overflow or underflow only if the result does, and do not drift.
# Needs axes.pxi, and the Job of reductions.pyx.
from libc.math cimport fabs, frexp, isfinite, ldexp

cdef enum:
    CHAINS = 8  # of one run, which are multiplied side by side
    GROUP = 6
    # Products of numbers near one round down more often than up, so in float32 their errors add up.
    MOST_FLOAT32_FACTORS = 1024

# The number `fraction * 2 ** exponent`.
cdef struct Scaled:
    double fraction
    int64_t exponent


cdef Scaled times_apart(Scaled total, double factor) noexcept nogil:
    cdef int own = 0, other = 0
    if not (isfinite(total.fraction) and isfinite(factor)):
        return Scaled(total.fraction * factor, 0)
    count_path("prod: exponent kept apart")
    cdef double fraction = frexp(total.fraction, &own) * frexp(factor, &other)
    return Scaled(fraction, total.exponent + own + other)


cdef inline Scaled times(Scaled total, double factor) noexcept nogil:
    cdef double product = total.fraction * factor
    if 1e-300 < fabs(product) < 1e300 or total.fraction == 0:
        return Scaled(product, total.exponent)
    return times_apart(total, factor)


cdef inline Scaled joined(Scaled total, Scaled other) noexcept nogil:
    return times(Scaled(total.fraction, total.exponent + other.exponent), other.fraction)


cdef inline double shifted(double number, int64_t exponent) noexcept nogil:
    return number if exponent == 0 else ldexp(number, max(min(exponent, 4096), -4096))


cdef inline real rounded(Scaled number) noexcept nogil:
    return <real>shifted(number.fraction, number.exponent)


cdef inline Scaled plus(Scaled total, double term) noexcept nogil:
    if term == 0 and total.fraction != 0:
        return total
    cdef double whole = shifted(total.fraction, total.exponent)
    if total.exponent > 0 and not isfinite(whole):
        return Scaled(total.fraction + shifted(term, -total.exponent), total.exponent)
    return Scaled(whole + term, 0)


cdef inline void start_products(Scaled* totals, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        totals[i] = Scaled(1, 0)


cdef inline void multiply_each(
    Scaled* totals, const real* x, int64_t step, int64_t count
) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        totals[i] = times(totals[i], x[i * step])


cdef inline void multiply_groups(Scaled* totals, const real* x) noexcept nogil:
    """A group for each chain. Its float32 factors cannot leave float64's range."""
    cdef double products[CHAINS]
    cdef int i, row
    for i in range(CHAINS):
        products[i] = x[i]
    for row in range(1, GROUP):
        for i in range(CHAINS):
            products[i] *= x[row * CHAINS + i]
    for i in range(CHAINS):
        totals[i] = times(totals[i], products[i])


cdef real product_along(const Axes* reduced, const real* x) noexcept nogil:
    cdef int last = reduced.count - 1, i
    cdef int64_t length = reduced.shape[last], step = reduced.steps[last], run, at, unused
    cdef Scaled totals[CHAINS]
    start_products(totals, CHAINS)
    for run in range(reduced.size // length):
        start, at = x + locate(reduced, last, run, &unused), 0
        while BITS == 32 and step == 1 and at + GROUP * CHAINS <= length:
            multiply_groups(totals, start + at)
            at += GROUP * CHAINS
        while at < length:
            multiply_each(totals, start + at * step, step, min(length - at, CHAINS))
            at += CHAINS
    for i in range(1, min(length, CHAINS)):
        totals[0] = joined(totals[0], totals[i])
    return rounded(totals[0])


cdef void multiply_carefully(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef int last = job.kept.count - 1
    cdef int64_t unit, columns, at, row, c, unused
    cdef Scaled* totals = <Scaled*>scratch
    for unit in range(
        share_start(job.units, job.unit_tasks, task),
        share_start(job.units, job.unit_tasks, task + 1),
    ):
        x = job.x + locate_unit(job, unit, &at, &columns)
        if not job.across:
            job.out[at] = product_along(&job.reduced, x)
            continue
        start_products(totals, columns)
        for row in range(job.reduced.size):
            start = x + locate(&job.reduced, job.reduced.count, row, &unused)
            multiply_each(totals, start, job.kept.steps[last], columns)
        for c in range(columns):
            job.out[at + c * job.kept.out_steps[last]] = rounded(totals[c])


cdef int multiply(Call* call) noexcept nogil:
    """A product, with the settings of `reduce`. It is redone slowly if it left the range."""
    cdef Job job
    if call.layouts[0].size == 0:
        return 0
    plan_job(call, &job)
    cdef int64_t tasks = job.unit_tasks
    if BITS == 64 or job.reduced.size <= MOST_FLOAT32_FACTORS:
        run_job(call, &job)
        if not job.left_range:
            return 0
    count_path("prod: careful, across" if job.across else "prod: careful, along")
    job.unit_tasks = tasks
    run_tasks(call, multiply_carefully, &job, tasks)
    return 0


# Running products and the gradients go along the middle axis of row-major arrays of three axes.
# Each takes a few neighbouring columns at a time, or one, whose total then stays in registers.

cdef inline void run_columns(
    real* out, const real* x, int64_t length, int64_t inner, int64_t columns
) noexcept nogil:
    cdef Scaled totals[LANES]
    cdef int64_t row, c
    start_products(totals, columns)
    for row in range(length):
        for c in range(columns):
            totals[c] = times(totals[c], x[row * inner + c])
            out[row * inner + c] = rounded(totals[c])


cdef inline void pull_columns_back(
    real* out, const real* x, const real* g, Scaled* prefixes, int64_t length, int64_t inner,
    int64_t columns, bint of_last,
) noexcept nogil:
    """A factor's gradient is the product before it, times a sum that builds up from the end."""
    cdef Scaled totals[LANES]
    cdef int64_t row, c
    start_products(totals, columns)
    for row in range(length):
        for c in range(columns):
            prefixes[row * columns + c] = totals[c]
            totals[c] = times(totals[c], x[row * inner + c])
    for c in range(columns):
        totals[c] = Scaled(g[c if of_last else (length - 1) * inner + c], 0)
    for row in range(length - 1, -1, -1):
        for c in range(columns):
            out[row * inner + c] = rounded(joined(prefixes[row * columns + c], totals[c]))
            totals[c] = times(totals[c], x[row * inner + c])
            if row and not of_last:
                totals[c] = plus(totals[c], g[(row - 1) * inner + c])


cdef void run_products(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t length = call.layouts[1].shape[1], inner = call.layouts[1].shape[2], columns, at
    cdef bint of_last = call.data[2] and call.layouts[2].shape[1] == 1
    while first < end:
        columns = min(inner - first % inner, end - first, LANES)
        at = first // inner * length * inner + first % inner
        out, x = <real*>call.data[0] + at, <real*>call.data[1] + at
        if call.data[2]:
            g = <real*>call.data[2] + (first if of_last else at)
            prefixes = <Scaled*>call.data[3] + first * length if call.data[3] else <Scaled*>scratch
            if inner == 1:
                pull_columns_back(out, x, g, prefixes, length, 1, 1, of_last)
            else:
                pull_columns_back(out, x, g, prefixes, length, inner, columns, of_last)
        elif inner == 1:
            run_columns(out, x, length, 1, 1)
        else:
            run_columns(out, x, length, inner, columns)
        first += columns


cdef int running_product(Call* call) noexcept nogil:
    """Operands: the output, the factors, and for their gradient two more.

    Those are the gradient of every running product or of the last alone, and room for a Scaled for
    each factor, unless LANES columns of them fit in the scratch space.
    """
    cdef const Layout* x = call.layouts[1]
    if x.size:
        for_shares(call, run_products, x.shape[0] * x.shape[2], 8 * x.size)
    return 0
