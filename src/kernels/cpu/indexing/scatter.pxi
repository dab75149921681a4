# The part of the indexing kernels that combines picks with the elements of a table.
# Needs the imports and the index checks of any_dtype_indexing.pyx.

ctypedef fused number:
    uint8_t
    uint16_t  # bfloat16, which is only ever replaced
    int32_t
    int64_t
    float
    double

cdef enum:
    LISTED = 1024  # picks that a scatter sorts through at a time
    ROWS_AHEAD = 8  # it fetches the start of the row so many picks later
    LINES_AHEAD = 8
    QUAD = 4  # elements of a short row that are combined as one vector
    SHORT_ROW = 16  # a longer row fills the vectors of a plain loop
    CROWD = 4096  # picks. Summing more into one float32 element loses too many digits
    SAMPLED = 32  # picks that tell whether they crowd into a few elements
    OPEN_SUMS = 2048  # elements that are being summed in float64 at one time

cdef struct OpenSum:
    int64_t place
    double total

# How a scatter combines an element of the table with a pick.
cdef enum:
    REPLACE, MULTIPLY, SMALLER, LARGER, ADD


cdef inline void combine(number* place, number new, int how) noexcept nogil:
    cdef number old = place[0]
    if how == REPLACE:
        place[0] = new
    elif how == ADD or how == MULTIPLY:
        place[0] = old + new if how == ADD else old * new
    else:  # in two steps, since the first is then an instruction and no branch
        old = new if (new < old if how == SMALLER else new > old) else old
        place[0] = new if new != new else old


cdef inline void combine_row(
    number* row, const number* values, int64_t count, int how
) noexcept nogil:
    cdef number quad[QUAD]
    cdef int64_t at = 0, j
    while count < SHORT_ROW and at + QUAD <= count:
        for j in range(QUAD):
            quad[j] = row[at + j]
            combine(&quad[j], values[at + j], how)
        for j in range(QUAD):
            row[at + j] = quad[j]
        at += QUAD
    for j in range(at, count):
        combine(row + j, values[j], how)


cdef inline void scatter_rows(
    number* table, const number* values, const int64_t* indices, const Call* call, int64_t wrap,
    int64_t low, int64_t high,
) noexcept nogil:
    """The picks in range are listed first, since a branch on each would be mispredicted."""
    cdef int64_t picks = call.layouts[PICKED].shape[1], inner = call.layouts[TABLE].shape[2]
    cdef int64_t value_step = call.layouts[PICKED].strides[1]
    cdef int64_t index_step = call.layouts[INDICES].strides[1]
    cdef int64_t mine[LISTED]
    cdef int64_t first = 0, count, pick, row, i, j
    cdef const number* source
    while first < picks:
        count = 0
        for pick in range(first, min(first + LISTED, picks)):
            mine[count], row = pick, wrapped(indices[pick * index_step], wrap)
            count += (low <= row) & (row < high)
        for i in range(count):
            source = values + mine[min(i + ROWS_AHEAD, count - 1)] * value_step
            for j in range(min(ceil_div(inner * sizeof(number), 64), LINES_AHEAD)):
                prefetch(<char*>source + 64 * j)
            source = values + mine[i] * value_step
            row = wrapped(indices[mine[i] * index_step], wrap)
            for j in range(inner):
                table[row * inner + j] += source[j]
        first += LISTED


cdef inline void scatter_into(
    number* table, const Call* call, int64_t outer, int64_t low, int64_t high, int how
) noexcept nogil:
    """Apply the picks that belong in rows `low` to `high` of one row-major matrix, in order."""
    cdef const int64_t* by = call.layouts[PICKED].strides
    cdef const int64_t* at = call.layouts[INDICES].strides
    cdef const number* values = <number*>call.data[PICKED] + outer * by[0]
    cdef const int64_t* indices = <int64_t*>call.data[INDICES] + outer * at[0]
    cdef int64_t length = call.layouts[TABLE].shape[1], inner = call.layouts[TABLE].shape[2]
    cdef int64_t wrap = length if call.settings.gather.negatives == FROM_THE_END else 0
    cdef int64_t picks = call.layouts[PICKED].shape[1], row, j, _pick
    cdef int64_t index_step = at[1], value_step = by[1], step = by[2]
    table += outer * length * inner
    if how == ADD and at[2] == 0 and by[2] == 1 and high - low < length:
        count_path("scatter: some rows of the table")
        scatter_rows(table, values, indices, call, wrap, low, high)
        return
    if inner == 1:
        for j in range(picks):
            row = wrapped(indices[j * index_step], wrap)
            if <uint64_t>row < <uint64_t>length:  # one column is never shared by rows
                combine(table + row, values[j * value_step], how)
        return
    if at[2] == 0 and step == 1:
        for _pick in range(picks):
            row = wrapped(indices[0], wrap)
            if low <= row < high:
                combine_row(table + row * inner, values, inner, how)
            values, indices = values + value_step, indices + index_step
        return
    for _pick in range(picks):
        if at[2] == 0:
            row = wrapped(indices[0], wrap)
            for j in range(inner if low <= row < high else 0):
                combine(table + row * inner + j, values[j * step], how)
        else:
            for j in range(inner):
                row = wrapped(indices[j * at[2]], wrap)
                if low <= row < high:
                    combine(table + row * inner + j, values[j * step], how)
        values, indices = values + value_step, indices + index_step


cdef bint is_crowded(const Call* call, int64_t outer) noexcept nogil:
    """Whether a sample of one matrix's indices has several repeats."""
    cdef const int64_t* at = call.layouts[INDICES].strides
    cdef const int64_t* indices = <int64_t*>call.data[INDICES] + outer * at[0]
    cdef int64_t step = (call.layouts[PICKED].shape[1] // SAMPLED - 1 | 1) * at[1]
    cdef int64_t repeats = 0, i, j
    for i in range(SAMPLED):
        for j in range(i):
            repeats += indices[i * step] == indices[j * step]
    return repeats > 3


cdef void scatter_crowd(const Call* call, int64_t outer, OpenSum* sums) noexcept nogil:
    """`scatter_into` a float32 matrix. Each element is summed in float64, in a cache of sums."""
    cdef const int64_t* by = call.layouts[PICKED].strides
    cdef const int64_t* at = call.layouts[INDICES].strides
    cdef const float* values = <float*>call.data[PICKED] + outer * by[0]
    cdef const int64_t* indices = <int64_t*>call.data[INDICES] + outer * at[0]
    cdef int64_t length = call.layouts[TABLE].shape[1], inner = call.layouts[TABLE].shape[2]
    cdef int64_t wrap = length if call.settings.gather.negatives == FROM_THE_END else 0
    cdef float* table = <float*>call.data[TABLE] + outer * length * inner
    cdef int64_t place, i, j
    cdef OpenSum* entry
    count_path("scatter: crowded")
    for i in range(OPEN_SUMS):
        sums[i].place = -1
    for i in range(call.layouts[PICKED].shape[1]):
        for j in range(inner):
            place = wrapped(indices[i * at[1] + j * at[2]], wrap) * inner + j
            if place < 0:  # a skipped index
                continue
            entry = &sums[place & (OPEN_SUMS - 1)]
            if entry.place != place:
                if entry.place >= 0:
                    table[entry.place] = <float>entry.total
                entry.place, entry.total = place, table[place]
            entry.total += values[i * by[1] + j * by[2]]
    for i in range(OPEN_SUMS):
        if sums[i].place >= 0:
            table[sums[i].place] = <float>sums[i].total


cdef void scatter_units(
    number* table, const Call* call, int64_t first, int64_t end, char* scratch, int how
) noexcept nogil:
    """A unit is a row of the table, or if rows are short a whole matrix of it."""
    cdef int64_t length = call.layouts[TABLE].shape[1], outer, low, high
    # Whole rows of some width are added as vectors, which is several times faster.
    cdef bint may_crowd = number is float and call.layouts[PICKED].shape[1] >= CROWD and (
        call.layouts[INDICES].strides[2] != 0 or call.layouts[TABLE].shape[2] < 8
    )
    if not shares_rows(call):
        first, end = first * length, end * length
    for outer in range(first // length, ceil_div(end, length)):
        low, high = max(first - outer * length, 0), min(end - outer * length, length)
        if how == REPLACE or number is uint16_t:  # each way gets loops of its own
            scatter_into(table, call, outer, low, high, <int>REPLACE)
        elif how == MULTIPLY:
            scatter_into(table, call, outer, low, high, <int>MULTIPLY)
        elif how == SMALLER:
            scatter_into(table, call, outer, low, high, <int>SMALLER)
        elif how == LARGER:
            scatter_into(table, call, outer, low, high, <int>LARGER)
        elif may_crowd and is_crowded(call, outer):
            scatter_crowd(call, outer, <OpenSum*>scratch)
        else:
            scatter_into(table, call, outer, low, high, <int>ADD)


cdef void scatter_share(
    const Call* call, int64_t first, int64_t end, char* scratch, int how
) noexcept nogil:
    cdef int dtype = call.layouts[TABLE].dtype
    if dtype == FLOAT32:
        scatter_units(<float*>call.data[TABLE], call, first, end, scratch, how)
    elif dtype == FLOAT64:
        scatter_units(<double*>call.data[TABLE], call, first, end, scratch, how)
    elif dtype == INT64:
        scatter_units(<int64_t*>call.data[TABLE], call, first, end, scratch, how)
    elif dtype == INT32:
        scatter_units(<int32_t*>call.data[TABLE], call, first, end, scratch, how)
    elif item_size(dtype) == 2:
        scatter_units(<uint16_t*>call.data[TABLE], call, first, end, scratch, how)
    else:
        scatter_units(<uint8_t*>call.data[TABLE], call, first, end, scratch, how)


cdef void add_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    scatter_share(call, first, end, scratch, ADD)


cdef void combine_share(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    scatter_share(call, first, end, scratch, call.settings.scatter.how)


cdef inline bint shares_rows(const Call* call) noexcept nogil:
    return call.layouts[INDICES].strides[2] == 0 and call.layouts[TABLE].shape[2] >= 64


cdef int run_scatter(Call* call, Share share) noexcept nogil:
    """Combine table[o, indices[o, i, j], j] with picked[o, i, j]. A bad index changes nothing."""
    cdef const Layout* table = call.layouts[TABLE]
    cdef int64_t units = table.shape[0] * (table.shape[1] if shares_rows(call) else 1)
    cdef int64_t work = call.layouts[PICKED].size
    if find_fault(call, INDICES, table.shape[1]):
        return 1
    if table.size:
        count_path("scatter: shared by rows" if shares_rows(call) else "scatter: by matrices")
        count_path(
            "scatter: whole rows"
            if call.layouts[INDICES].strides[2] == 0 and call.layouts[PICKED].strides[2] == 1
            else "scatter: strided"
        )
        if shares_rows(call):  # every task reads all the indices, so one for each thread
            work = min(work, MANY_SHARES * SHARE_WORK * thread_count(call))
        for_shares(call, share, units, work)
    return 0


cdef int scatter_add(Call* call) noexcept nogil:
    return run_scatter(call, add_share)


cdef int scatter(Call* call) noexcept nogil:
    return run_scatter(call, combine_share)
