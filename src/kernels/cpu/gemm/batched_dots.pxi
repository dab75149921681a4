# A batch of products of one row by one column, such as einsum("bi,bi->b") makes. Taken one by one,
# they would spend their time on starting. So they go in lines, along the batch's last axis.
# Needs few_rows.pxi, and the operands of products.pyx.

cdef struct Line:
    Matrix a  # a row for each product, and a column for each step of the depth
    Matrix b
    real* out
    int64_t out_step
    int64_t depth


cdef inline int64_t batch_step(const Call* call, int operand, int axis) noexcept nogil:
    cdef const Layout* layout = call.layouts[operand]
    cdef int own = axis - call.layouts[OUT].ndim + layout.ndim
    return layout.strides[own] if own >= 0 and layout.shape[own] != 1 else 0


cdef inline int line_axis(const Layout* out) noexcept nogil:
    cdef int axis = out.ndim - 3
    while out.shape[axis] == 1:
        axis -= 1
    return axis


cdef Line line_from(const Call* call, int64_t number) noexcept nogil:
    """The line that begins at a product of the batch."""
    cdef const Layout* out = call.layouts[OUT]
    cdef int last = line_axis(out), axis
    cdef Matrix a = matrix_of(call, LEFT), b = matrix_of(call, RIGHT)
    cdef Line line = Line(
        a=matrix(a.data, batch_step(call, LEFT, last), a.column_step),
        b=matrix(b.data, batch_step(call, RIGHT, last), b.row_step),
        out=<real*>call.data[OUT], out_step=out.strides[last],
        depth=call.layouts[LEFT].shape[call.layouts[LEFT].ndim - 1],
    )
    cdef int64_t position
    for axis in range(last, -1, -1):
        position, number = number % out.shape[axis], number // out.shape[axis]
        line.a.data += position * batch_step(call, LEFT, axis)
        line.b.data += position * batch_step(call, RIGHT, axis)
        line.out += position * out.strides[axis]
    return line


cdef inline bint has_dense_depth(const Line* line) noexcept nogil:
    return line.a.column_step == 1 and line.b.column_step == 1


cdef void pairs_along(const Line* line, int64_t count, real* totals) noexcept nogil:
    """Vectors lie along the depth, for four products at a time."""
    cdef const real* a[4]
    cdef const real* b[4]
    cdef vec sums[4]
    cdef int64_t depth = line.depth, group, k, row
    cdef int i
    for group in range(ceil_div(count, 4)):
        for i in range(4):
            row = min(4 * group + i, count - 1)
            a[i], b[i], sums[i] = element(line.a, row, 0), element(line.b, row, 0), splat(0)
        k = 0
        while k + LANES <= depth:
            for i in range(4):
                sums[i] = fma(load(a[i] + k), load(b[i] + k), sums[i])
            k += LANES
        if k < depth:
            for i in range(4):
                sums[i] = fma(
                    load_first(a[i] + k, depth - k), load_first(b[i] + k, depth - k), sums[i]
                )
        sum_four(totals + 4 * group, sums, False)


cdef inline void add_steps(
    const Line* line, int64_t k, int steps, int64_t count, real* sums
) noexcept nogil:
    cdef Matrix a = submatrix(line.a, 0, k), b = submatrix(line.b, 0, k)
    cdef int64_t at = 0
    cdef vec total
    cdef int i
    while at < count:
        total = load(sums + at)
        for i in range(steps):
            total = fma(
                load_some(a.data + i * a.column_step + at, count - at),
                load_some(b.data + i * b.column_step + at, count - at), total,
            )
        store(sums + at, total)
        at += LANES


cdef void pairs_across(const Line* line, int64_t count, real* totals) noexcept nogil:
    """A lane for each product. Blocks of the depth are summed apart, to keep the error small."""
    cdef real* sums = totals + <int>DOT_COLUMNS
    cdef int64_t k = 0, end, i
    for i in range(round_up(count, LANES)):
        totals[i] = sums[i] = 0
    while k < line.depth:
        end = min(k + PAIRS_DEPTH, line.depth)
        while k + 4 <= end:
            add_steps(line, k, 4, count, sums)
            k += 4
        while k < end:
            add_steps(line, k, 1, count, sums)
            k += 1
        for i in range(count):
            totals[i] += sums[i]
            sums[i] = 0


cdef void pairs_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    """A unit is PAIRS_UNIT products of the batch."""
    cdef const Layout* out = call.layouts[OUT]
    cdef int64_t length = out.shape[line_axis(out)], count, i
    cdef real* totals = <real*>scratch
    cdef Line line
    first, end = first * PAIRS_UNIT, min(end * PAIRS_UNIT, out.size)
    while first < end:
        line = line_from(call, first)
        count = min(end - first, length - first % length, DOT_COLUMNS)
        if has_dense_depth(&line):
            pairs_along(&line, count, totals)
        else:
            pairs_across(&line, count, totals)
        for i in range(count):
            line.out[i * line.out_step] = totals[i]
        first += count


cdef bint multiply_pairs(const Call* call, const Product* p) noexcept nogil:
    """False, with nothing done, if the products are better taken one by one."""
    cdef int64_t count = call.layouts[OUT].size
    cdef Line line = line_from(call, 0)
    if p.addend.data or p.mask.data or p.relu or p.a.bf16 or p.b.bf16 or p.out.bf16:
        return False
    if has_dense_depth(&line) and p.depth * sizeof(real) <= DOT_BYTES:
        count_path("pairs: along the depth")
    elif not has_dense_depth(&line) and line.a.row_step == 1 and line.b.row_step == 1:
        count_path("pairs: across the batch")
    else:
        return False
    cdef int64_t work = count * p.depth
    if not has_dense_depth(&line):  # one task for each thread reads the longest runs
        work = min(work, MANY_SHARES * SHARE_WORK * thread_count(call))
    for_shares(call, pairs_share, ceil_div(count, PAIRS_UNIT), work)
    return True
