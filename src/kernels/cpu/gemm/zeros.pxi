# Skipping zeros. A padded token's gradient is a row of zeros, which is a row of a in the input's
# gradient, and a step of the depth in the weight's. Since 0 * inf is NaN, zeros are skipped only
# where the other factor is finite. The remaining terms are added in the same order.
# Needs simd/matrices.pxi.

# A block of the depth.
cdef struct Span:
    int64_t first
    int64_t length
    int64_t kept  # the steps that are not skipped
    const char* skipped  # a flag for each step from `first` on, or NULL


cdef inline bint all_zero(const real* values, int64_t count) noexcept nogil:
    cdef int64_t at = 0
    while at < count:
        if any_lane(not_equal(load_some(values + at, count - at), splat(0))):
            return False
        at += LANES
    return True


cdef bint all_finite(const real* values, int64_t count) noexcept nogil:
    cdef int64_t at = 0
    cdef vec some
    while at < count:
        some = load_some(values + at, count - at)
        if any_lane(not_equal(some - some, splat(0))):
            return False
        at += LANES
    return True


cdef inline bint is_worth_searching(const Product* p) noexcept nogil:
    return min(p.rows, p.columns, p.depth) >= SEARCHED_SIDE and not (p.a.bf16 or p.b.bf16)


cdef inline bint can_skip_rows(const Product* p) noexcept nogil:
    return (
        is_worth_searching(p) and p.a.column_step == 1
        and (p.b.column_step == 1 or p.b.row_step == 1)
    )


cdef inline int64_t leading_zero_rows(Matrix a, int64_t rows, int64_t depth) noexcept nogil:
    cdef int64_t row = 0
    while row < rows and all_zero(element(a, row, 0), depth):
        row += 1
    return row


cdef bint is_finite_block(Matrix m, int64_t rows, int64_t columns) noexcept nogil:
    """For a block with dense rows or dense columns."""
    cdef int64_t row
    if m.column_step != 1:
        m, rows, columns = transposed(m), columns, rows
    for row in range(rows):
        if not all_finite(element(m, row, 0), columns):
            count_path("zeros: rows kept, since b is not finite")
            return False
    return True


cdef bint adds_nothing(const Product* p, int64_t step) noexcept nogil:
    cdef const real* column = element(p.a, 0, step)
    cdef const real* row = element(p.b, step, 0)
    if all_zero(column, p.rows):
        return all_finite(row, p.columns)
    return all_zero(row, p.columns) and all_finite(column, p.rows)


cdef bint has_steps_to_skip(const Product* p) noexcept nogil:
    """Judged from a sample, which is scattered so that it cannot fall in step with the padding."""
    cdef int64_t found = 0, sample
    if not is_worth_searching(p) or p.a.row_step != 1 or p.b.column_step != 1:
        return False
    for sample in range(min(p.depth // STEPS_PER_SAMPLE, MOST_SAMPLES)):
        found += adds_nothing(p, (sample + 1) * SCATTERING_PRIME % p.depth)
        if found == ENOUGH_SAMPLES:
            return True
    return False


cdef inline Span span_of(int64_t first, int64_t length, const char* skipped) noexcept nogil:
    cdef Span span = Span(first=first, length=length, kept=length, skipped=NULL)
    cdef int64_t step
    if skipped:
        span.skipped = skipped + first
        for step in range(length):
            span.kept -= span.skipped[step]
    return span


cdef inline int64_t next_run(const Span* span, int64_t* start) noexcept nogil:
    """Move `start` on to a step that is kept, and count the kept steps that begin there."""
    cdef int64_t end
    if not span.skipped:
        return span.length
    while span.skipped[start[0]]:
        start[0] += 1
    end = start[0]
    while end < span.length and not span.skipped[end]:
        end += 1
    return end - start[0]


cdef inline void pack_kept_steps(
    const Microkernel* kernel, const Span* span, Matrix m, int64_t lines, PackedRows* as_a,
    const Packed* as_b,
) noexcept nogil:
    """Pack the steps that are kept, of rows of a or of columns of b. The other target is NULL."""
    cdef int64_t start = 0, packed = 0, count
    cdef Matrix run
    while packed < span.kept:
        count = next_run(span, &start)
        run = submatrix(m, 0, start) if as_a else submatrix(m, start, 0)
        if as_a:
            kernel.pack_a(as_a, packed, &run, lines, count)
        else:
            kernel.pack_b(as_b, packed, 0, &run, count, lines)
        start, packed = start + count, packed + count
