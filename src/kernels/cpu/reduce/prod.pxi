# Products of floats that overflow or underflow only if the result does, and do not drift.
# Needs axes.pxi, and the Job of reductions.pyx.
from libc.math cimport fabs, frexp, isfinite, ldexp
from libc.stdint cimport uint64_t

cdef enum:
    CHAINS = 32  # products that are taken side by side
    GROUP = 6  # so many float32 factors cannot leave float64's range
    SPLIT_FACTORS = 256  # the fewest of a split, which repay joining it to the others (bits)
    # Products of numbers near one round down more often than up, so in float32 their errors add up.
    MOST_FLOAT32_FACTORS = 1024

# The number `fraction * 2 ** exponent`.
cdef struct Scaled:
    double fraction
    int64_t exponent


# Several of them. Each fraction is near one, unless it is zero or not finite.
cdef struct Chains:
    double fractions[CHAINS]
    int64_t exponents[CHAINS]

cdef union DoubleBits:
    double value
    uint64_t bits


cdef extern from * nogil:
    """
    /* Left to itself, GCC loads whole vectors of floats and then shuffles their halves apart. */
    #define HG_DOUBLES (HG_VECTOR_BYTES / 8)
    typedef double hg_doubles __attribute__((vector_size(HG_VECTOR_BYTES), aligned(1), may_alias));
    typedef hg_real hg_reals
        __attribute__((vector_size(HG_DOUBLES * sizeof(hg_real)), aligned(1), may_alias));

    HG_INLINE void hg_multiply_widened(double *products, const hg_real *x, int count) {
        for (int i = 0; i < count; i += HG_DOUBLES)
    #if defined(HG_AVX512) && !defined(HG_EMULATED) && HG_BITS == 32
            *(hg_doubles *)(products + i) *= _mm512_cvtps_pd(_mm256_loadu_ps(x + i));
    #else
            *(hg_doubles *)(products + i) *=
                __builtin_convertvector(*(const hg_reals *)(x + i), hg_doubles);
    #endif
    }
    """
    void multiply_widened "hg_multiply_widened"(double* products, const real* x, int count)


cdef Scaled times_apart(Scaled total, double factor) noexcept nogil:
    cdef int own = 0, other = 0
    if not (isfinite(total.fraction) and isfinite(factor)):
        return Scaled(total.fraction * factor, 0)
    count_path("prod: exponent kept apart")
    cdef double fraction = frexp(total.fraction, &own) * frexp(factor, &other)
    return Scaled(fraction, total.exponent + own + other)


cdef inline bint is_moderate(double number) noexcept nogil:
    return (1e-300 < fabs(number)) & (fabs(number) < 1e300)


cdef inline Scaled times(Scaled total, double factor) noexcept nogil:
    cdef double product = total.fraction * factor
    if is_moderate(product) or total.fraction == 0:
        return Scaled(product, total.exponent)
    return times_apart(total, factor)


cdef inline Scaled joined(Scaled total, Scaled other) noexcept nogil:
    return times(Scaled(total.fraction, total.exponent + other.exponent), other.fraction)


cdef inline double shifted(double number, int64_t exponent) noexcept nogil:
    return number if exponent == 0 else ldexp(number, max(min(exponent, 4096), -4096))


cdef inline double two_to(int64_t exponent) noexcept nogil:
    cdef DoubleBits power
    power.bits = <uint64_t>(exponent + 1023) << 52
    return power.value


cdef inline real rounded(Scaled number) noexcept nogil:
    cdef int64_t exponent = max(min(number.exponent, 2044), -2044)
    if BITS == 64 or exponent == 0:
        return <real>shifted(number.fraction, number.exponent)
    return <real>(number.fraction * two_to(exponent // 2) * two_to(exponent - exponent // 2))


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


cdef inline void start_chains(Chains* chains) noexcept nogil:
    cdef int i
    for i in range(CHAINS):
        chains.fractions[i], chains.exponents[i] = 1, 0


cdef inline Scaled chain_at(const Chains* chains, int64_t i) noexcept nogil:
    return Scaled(chains.fractions[i], chains.exponents[i])


cdef inline double near_one(double number, int64_t* exponent) noexcept nogil:
    """Move a power of two from a number to an exponent, leaving a normal one within 2 ** 8 of one.

    The power is that of the middle of 16 binades, so its inverse is normal even for a zero or an
    infinity. With no branch for those, loops of this are vectorised.
    """
    cdef DoubleBits given, inverse
    given.value = number
    cdef uint64_t power = given.bits & <uint64_t>0x7F0 << 52 | <uint64_t>8 << 52
    inverse.bits = (<uint64_t>2046 << 52) - power
    exponent[0] += <int64_t>(power >> 52) - 1023
    return number * inverse.value


cdef inline void multiply_chains(
    Chains* chains, Matrix x, int64_t rows, int64_t count
) noexcept nogil:
    """Multiply `count` chains by a column each, of 1 to GROUP rows."""
    cdef double products[CHAINS]
    cdef double factor
    cdef int64_t row, i
    for i in range(count):
        products[i] = 1
    for row in range(rows):
        if BITS == 32 and count == CHAINS and x.column_step == 1:
            multiply_widened(products, element(x, row, 0), CHAINS)
            continue
        for i in range(count):
            factor = element(x, row, i)[0]
            products[i] *= factor if BITS == 32 else near_one(factor, &chains.exponents[i])
    for i in range(count):
        chains.fractions[i] = near_one(chains.fractions[i] * products[i], &chains.exponents[i])


cdef inline void multiply_run(Chains* chains, const real* x, int64_t length) noexcept nogil:
    cdef real last[CHAINS]
    cdef int64_t at = 0, rows, left
    cdef int i
    while at + GROUP * CHAINS <= length:
        multiply_chains(chains, matrix(x + at, CHAINS, 1), GROUP, CHAINS)
        at += GROUP * CHAINS
    rows = (length - at) // CHAINS
    if rows:
        multiply_chains(chains, matrix(x + at, CHAINS, 1), rows, CHAINS)
        at += rows * CHAINS
    if at < length:
        for i in range(CHAINS // LANES):
            left = max(length - at - i * LANES, 0)
            store(last + i * LANES, keep_some(load_some(x + at + i * LANES, left), splat(1), left))
        multiply_chains(chains, matrix(last, 0, 1), 1, CHAINS)


cdef inline void join_halves(Chains* chains, int half) noexcept nogil:
    cdef int i
    for i in range(half):
        chains.fractions[i] *= chains.fractions[half + i]
        chains.exponents[i] += chains.exponents[half + i]


cdef inline Scaled whole_product(Chains* chains) noexcept nogil:
    cdef int level
    for level in range(1, 6):
        join_halves(chains, CHAINS >> level)
    return chain_at(chains, 0)


cdef Scaled product_along(
    const Axes* reduced, const real* x, int64_t first, int64_t end, real* tile
) noexcept nogil:
    cdef int last = reduced.count - 1
    cdef int64_t length = reduced.shape[last], step = reduced.steps[last], count, unused
    cdef const real* run
    cdef Chains chains
    start_chains(&chains)
    while first < end:
        run = x + locate(reduced, reduced.count, first, &unused)
        count = min(length - first % length if last else length, end - first)
        if step != 1:
            count = min(count, RUN)
            copy_line(tile, run, step, count)
            run = tile
        multiply_run(&chains, run, count)
        first += count
    return whole_product(&chains)


cdef void multiply_rows(Chains* chains, Matrix x, int64_t rows, int64_t columns) noexcept nogil:
    """There is a chain for each column."""
    cdef int64_t row = 0, block, count, left
    while row < rows:
        count = min(rows - row, GROUP)
        for block in range(ceil_div(columns, CHAINS)):
            left, corner = min(columns - block * CHAINS, CHAINS), element(x, row, block * CHAINS)
            if x.column_step == 1 and left == CHAINS and count == GROUP:
                multiply_chains(chains + block, matrix(corner, x.row_step, 1), GROUP, CHAINS)
            else:
                multiply_chains(
                    chains + block, matrix(corner, x.row_step, x.column_step), count, left
                )
        row += count


cdef void products_across(
    const Job* job, Chains* chains, const real* x, int64_t columns, int64_t first, int64_t end
) noexcept nogil:
    """Narrow rows are read `fold` at a time, which gives each column so many chains."""
    cdef int last = job.reduced.count - 1
    cdef int64_t length = job.reduced.shape[last], wide = job.fold * columns, count, block, unused
    cdef Matrix rows = matrix(
        x, job.fold * job.reduced.steps[last], job.kept.steps[job.kept.count - 1]
    )
    for block in range(ceil_div(wide, CHAINS)):
        start_chains(chains + block)
    while first < end:
        rows.data = <real*>x + locate(&job.reduced, job.reduced.count, first, &unused)
        count = min(length - first % length, end - first)
        multiply_rows(chains, rows, count // job.fold, wide)
        multiply_rows(chains, submatrix(rows, count // job.fold, 0), 1, count % job.fold * columns)
        first += count


cdef void multiply_carefully(void* context, int64_t task, char* scratch) noexcept nogil:
    cdef const Job* job = <Job*>context
    cdef Portion own = portion_of(job, task)
    cdef int64_t unit, columns, at, c, copy, chain
    cdef Chains* chains = <Chains*>scratch
    cdef Scaled total
    for unit in range(own.first_unit, own.end_unit):
        x = job.x + locate_unit(job, unit, &at, &columns)
        if job.across:
            products_across(job, chains, x, columns, own.first, own.end)
        for c in range(columns):
            if job.across:
                total = chain_at(chains + c // CHAINS, c % CHAINS)
            else:
                total = product_along(&job.reduced, x, own.first, own.end, <real*>scratch)
            for copy in range(1, job.fold):
                chain = copy * columns + c
                total = joined(total, chain_at(chains + chain // CHAINS, chain % CHAINS))
            if job.splits > 1:
                (<Scaled*>job.partial)[at * job.splits + own.split] = total
            else:
                job.out[at] = rounded(total)
            at += job.kept.out_steps[job.kept.count - 1]


cdef void join_products(const Job* job) noexcept nogil:
    cdef const Scaled* parts = <Scaled*>job.partial
    cdef int64_t at, split
    count_path("prod: careful, split")
    for at in range(job.kept.size):
        total = parts[at * job.splits]
        for split in range(1, job.splits):
            total = joined(total, parts[at * job.splits + split])
        job.out[at] = rounded(total)


cdef int multiply(Call* call) noexcept nogil:
    """A product, with the settings of `reduce`. It is redone carefully if it left the range."""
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
    while job.splits > 1 and job.reduced.size < SPLIT_FACTORS * job.splits:
        job.splits //= 2
    job.unit_tasks = tasks
    run_tasks(call, multiply_carefully, &job, tasks * job.splits)
    if job.splits > 1:
        join_products(&job)
    return 0


# Running products and the gradients go along the middle axis of row-major arrays of three axes.
# Each takes a few neighbouring columns at a time, or one, whose total then stays in registers.

cdef inline bint run_plainly(
    real* out, const real* x, int64_t length, int64_t inner, int64_t columns
) noexcept nogil:
    """`run_columns` in plain doubles, which gives the same bits. It gives up near their limits."""
    cdef double totals[LANES]
    cdef int64_t row, c, extreme = 0
    for c in range(columns):
        totals[c] = 1
    for row in range(length):
        for c in range(columns):
            totals[c] *= x[row * inner + c]
            extreme |= not is_moderate(totals[c])
            out[row * inner + c] = <real>totals[c]
        if extreme:
            return False
    return True


cdef inline bint pull_back_plainly(
    real* out, const real* x, const real* g, double* prefixes, int64_t length, int64_t inner,
    int64_t columns,
) noexcept nogil:
    """Likewise, `pull_columns_back` for running products."""
    cdef double totals[LANES]
    cdef double total, gradient
    cdef int64_t row, c, extreme = 0
    for c in range(columns):
        totals[c] = 1
    for row in range(length):
        for c in range(columns):
            prefixes[row * columns + c] = totals[c]
            totals[c] *= x[row * inner + c]
            extreme |= not is_moderate(totals[c])
        if extreme:
            return False
    for c in range(columns):
        totals[c] = -0.0
    for row in range(length - 1, -1, -1):
        for c in range(columns):
            total = totals[c] + g[row * inner + c]
            gradient, totals[c] = prefixes[row * columns + c] * total, total * x[row * inner + c]
            extreme |= (total != 0) & (not (is_moderate(gradient) & is_moderate(totals[c])))
            out[row * inner + c] = <real>gradient
        if extreme:
            return False
    return True


cdef inline void run_columns(
    real* out, const real* x, int64_t length, int64_t inner, int64_t columns
) noexcept nogil:
    cdef Scaled totals[LANES]
    cdef int64_t row, c
    if run_plainly(out, x, length, inner, columns):
        return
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
    if not of_last and pull_back_plainly(out, x, g, <double*>prefixes, length, inner, columns):
        return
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


cdef inline double dividend(Scaled product, double g) noexcept nogil:
    """What each factor divides to give its gradient, or 0 if no double would do."""
    if product.fraction == 0 or not (isfinite(product.fraction) and isfinite(g)):
        return 0
    product = times(product, g)
    if BITS == 32:  # beyond these, every quotient rounds to zero or to infinity
        product.fraction = near_one(product.fraction, &product.exponent)
        product.exponent = max(min(product.exponent, 600), -600)
    cdef double whole = shifted(product.fraction, product.exponent)
    return whole if is_moderate(whole) else 0


cdef inline void divide_columns(
    real* out, const real* x, const real* g, Scaled* prefixes, int64_t length, int64_t inner,
    int64_t columns,
) noexcept nogil:
    """The gradient of whole products. Unless one is extreme, it is that over each factor."""
    cdef double dividends[LANES]
    cdef Chains chains
    cdef int64_t row, c
    start_chains(&chains)
    if inner == 1:
        multiply_run(&chains, x, length)
        whole_product(&chains)
    else:
        multiply_rows(&chains, matrix(x, inner, 1), length, columns)
    for c in range(columns):
        dividends[c] = dividend(chain_at(&chains, c), g[c])
    for row in range(length):
        for c in range(columns):
            out[row * inner + c] = <real>(dividends[c] / x[row * inner + c])
    for c in range(columns):
        if dividends[c] == 0:
            pull_columns_back(out + c, x + c, g + c, prefixes, length, inner, 1, True)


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
            if of_last and inner == 1 and length >= CHAINS:
                divide_columns(out, x, g, prefixes, length, 1, 1)
            elif of_last and inner > 1:
                divide_columns(out, x, g, prefixes, length, inner, columns)
            elif inner == 1:
                pull_columns_back(out, x, g, prefixes, length, 1, 1, of_last)
            else:
                pull_columns_back(out, x, g, prefixes, length, inner, columns, False)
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
