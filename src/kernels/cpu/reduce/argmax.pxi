# The second half of argmax and argmin: finding where the extreme values lie.
# Needs simd/matrices.pxi.

cdef enum:
    SEARCH_COLUMNS = 256
    SHORT_SEARCH = 32  # in so few rows, comparing all is faster than branching on each find


cdef inline mask matches(vec value, vec wanted) noexcept nogil:
    return equal(value, wanted) | not_equal(value, value)


cdef int64_t find_in_row(const real* x, real wanted, int64_t length) noexcept nogil:
    cdef vec target = splat(wanted)
    cdef int64_t at = 0
    cdef mask found
    cdef int i
    while at + 4 * LANES < length and wanted == wanted:
        found = equal(load(x + at), target)
        for i in range(1, 4):
            found = found | equal(load(x + at + i * LANES), target)
        if any_lane(found):
            break
        at += 4 * LANES
    while at + LANES < length and not any_lane(matches(load(x + at), target)):
        at += LANES
    while at + 1 < length and x[at] != wanted and x[at] == x[at]:
        at += 1
    return at


cdef void find_in_short_columns(
    int64_t* out, const real* x, const real* wanted, int64_t length, int64_t step, int64_t columns
) noexcept nogil:
    cdef real rows[LANES]
    cdef int64_t at = 0, row, c
    cdef vec target, found
    while at < columns:
        target, found = load_some(wanted + at, columns - at), splat(0)
        for row in range(length - 1, -1, -1):
            found = select(
                matches(load_some(x + row * step + at, columns - at), target), splat(row), found
            )
        store(rows, found)
        for c in range(min(LANES, columns - at)):
            out[at + c] = <int>rows[c]
        at += LANES


cdef void find_in_columns(
    int64_t* out, const real* x, const real* wanted, int64_t length, int64_t step, int64_t columns
) noexcept nogil:
    """Narrow rows are read several at a time. A column is skipped once it has been found."""
    cdef real targets[SEARCH_COLUMNS]
    cdef int64_t fold = SEARCH_COLUMNS // columns if step == columns else 1
    cdef int64_t left = columns, row = 0, span, at, column, i, j
    cdef const real* run
    for i in range(fold * columns):
        targets[i] = wanted[i] if i < columns else targets[i - columns]
    for i in range(columns):
        out[i] = -1
    while left and row < length:
        run, span, at = x + row * step, min(fold, length - row) * columns, 0
        while at < span:
            if any_lane(
                matches(load_some(run + at, span - at), keep_some(
                    load_some(targets + at, span - at), splat(NAN), span - at
                ))
            ):
                for i in range(at, min(at + LANES, span)):
                    if (run[i] == targets[i] or run[i] != run[i]) and out[i % columns] < 0:
                        column, left = i % columns, left - 1
                        out[column] = row + i // columns
                        for j in range(fold):
                            targets[j * columns + column] = NAN
            at += LANES
        row += fold
    for i in range(columns if left else 0):  # another thread has changed the input
        out[i] = max(out[i], 0)


cdef void find_in_short_rows(
    const Call* call, int64_t first, int64_t end, real* turned
) noexcept nogil:
    cdef int64_t length = call.layouts[1].shape[1], count
    cdef Matrix rows
    count_path("find: short rows transposed")
    while first < end:
        count = min(end - first, SEARCH_COLUMNS)
        rows = matrix(<real*>call.data[1] + first * length, 1, length)
        copy_block(turned, SEARCH_COLUMNS, &rows, length, count)
        find_in_short_columns(
            <int64_t*>call.data[0] + first, turned, <real*>call.data[2] + first, length,
            SEARCH_COLUMNS, count,
        )
        first += count


cdef void find_share(const Call* call, int64_t start, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t length = call.layouts[1].shape[1], inner = call.layouts[1].shape[2]
    cdef int64_t blocks = ceil_div(inner, SEARCH_COLUMNS), unit, first, column, columns
    cdef const real* wanted = <real*>call.data[2]
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const real* x
    if inner == 1 and length <= SHORT_SEARCH and end - start >= LANES:
        find_in_short_rows(call, start, end, <real*>scratch)
        return
    for unit in range(start, end):
        if inner == 1:
            out[unit] = find_in_row(<real*>call.data[1] + unit * length, wanted[unit], length)
            continue
        column = unit % blocks * SEARCH_COLUMNS
        first, columns = unit // blocks * inner + column, min(SEARCH_COLUMNS, inner - column)
        x = <real*>call.data[1] + unit // blocks * length * inner + column
        if length <= SHORT_SEARCH:
            count_path("find: in short columns")
            find_in_short_columns(out + first, x, wanted + first, length, inner, columns)
        else:
            count_path("find: in long columns")
            find_in_columns(out + first, x, wanted + first, length, inner, columns)


cdef int find(Call* call) noexcept nogil:
    """The first place along the middle axis that holds a NaN or the wanted value.

    Operands, all row-major: int64 (outer, inner), the input (outer, length, inner), the values.
    """
    cdef const Layout* x = call.layouts[1]
    count_path("find: in rows" if x.shape[2] == 1 else "find: in columns")
    if x.shape[2] > SEARCH_COLUMNS:
        count_path("find: columns in blocks")
    for_shares(call, find_share, x.shape[0] * ceil_div(x.shape[2], SEARCH_COLUMNS), x.size // 3)
    return 0
