"""Gathers, scatters and counting. Indices are int64, and each is checked before it is used."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from ..._call cimport (
    FLOAT32, FLOAT64, INT32, INT64, Call, Layout, ceil_div, item_size, relaxed_store, thread_count,
)
from ..._tuning cimport MANY_SHARES, SHARE_WORK
from ...system.debug cimport count_path
from ..sharing cimport Share, for_shares
from ..simd.vectors cimport prefetch

ctypedef fused item:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused number:
    uint8_t
    uint16_t  # bfloat16, which is only ever replaced
    int32_t
    int64_t
    float
    double

# Gather and scatter take three axes (outer, indexed, inner) of each operand, with any strides.
cdef enum:
    PICKED = 0  # shaped as the indices are
    TABLE = 1
    INDICES = 2
    BLOCK = 4096  # picks in a unit of work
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

# What a negative index means.
cdef enum:
    FROM_THE_END = 0
    REFUSED = 1
    SKIPPED = 2

# How a scatter combines an element of the table with a pick.
cdef enum:
    REPLACE, MULTIPLY, SMALLER, LARGER, ADD


cdef inline int64_t wrapped(int64_t index, int64_t length) noexcept nogil:
    return index + (length if index < 0 else 0)


cdef int find_fault(Call* call, int operand, int64_t length) noexcept nogil:
    """Indices of three axes. A broadcast axis is looked at once."""
    cdef const Layout* layout = call.layouts[operand]
    cdef int64_t lowest = 0 if call.settings.gather.negatives == REFUSED else -length, i, j, k
    cdef int64_t counts[3]
    cdef int64_t steps[3]
    cdef uint64_t faults, span = length - lowest
    cdef const int64_t* run
    if call.settings.gather.negatives == SKIPPED:
        lowest, span = -1, length + 1
    for i in range(3):
        steps[i] = layout.strides[i]
        counts[i] = layout.shape[i] if steps[i] else min(layout.shape[i], 1)
    if counts[2] == 1:
        counts[1], counts[2], steps[1], steps[2] = 1, counts[1], 0, steps[1]
    for i in range(counts[0]):
        for j in range(counts[1]):
            run, faults = <int64_t*>call.data[operand] + i * steps[0] + j * steps[1], 0
            for k in range(counts[2] if steps[2] == 1 else 0):
                faults |= <uint64_t>run[k] - <uint64_t>lowest >= span
            for k in range(counts[2] if faults or steps[2] != 1 else 0):
                if <uint64_t>run[k * steps[2]] - <uint64_t>lowest >= span:
                    call.fault[0], call.fault[1] = run[k * steps[2]], length
                    return 1
    return 0


cdef inline bint gather_run(
    item* out, const item* table, const int64_t* indices, int64_t count, const int64_t* steps,
    int64_t length, int64_t wrap,
) noexcept nogil:
    """An index that names no element gives zero, and makes the result False.

    `steps`: of the indices, of the table for each pick, and of the table for each index.
    """
    cdef int64_t by_pick = steps[0], along = steps[1], by_index = steps[2], i, index
    cdef bint fine = True
    if along == 0 and by_pick == 1 and by_index == 1:
        for i in range(count):
            index = indices[i]
            if <uint64_t>index >= <uint64_t>length:
                index = wrapped(index, wrap)
                if <uint64_t>index >= <uint64_t>length:
                    out[i], fine = 0, False
                    continue
            out[i] = table[index]
        return fine
    for i in range(count):
        index = wrapped(indices[i * by_pick], wrap)
        if <uint64_t>index >= <uint64_t>length:
            out[i], fine = 0, False
            continue
        out[i] = table[i * along + index * by_index]
    return fine


cdef inline void copy_rows(
    const Call* call, int64_t first, int64_t end, int64_t row_bytes
) noexcept nogil:
    """Where `row_bytes` is a small constant, a row takes one move and no call."""
    cdef const Layout* layout = call.layouts[TABLE]
    cdef int64_t length = layout.shape[1], step = layout.strides[1] * item_size(layout.dtype)
    cdef int64_t wrap = length if call.settings.gather.negatives == FROM_THE_END else 0
    cdef int64_t index_step = call.layouts[INDICES].strides[1], pick, row
    cdef const int64_t* indices = <int64_t*>call.data[INDICES]
    cdef const char* table = call.data[TABLE]
    cdef char* out = call.data[PICKED]
    for pick in range(first, end):
        row = wrapped(indices[pick * index_step], wrap)
        if <uint64_t>row < <uint64_t>length:
            memcpy(out + pick * row_bytes, table + row * step, row_bytes)
        else:
            memset(out + pick * row_bytes, 0, row_bytes)
            relaxed_store(&(<Call*>call).fault[0], 1)


cdef bint gather_short_rows(const Call* call, int64_t first, int64_t end) noexcept nogil:
    """Whether the picks are dense rows of one matrix, of a size that has a loop of its own."""
    cdef const Layout* table = call.layouts[TABLE]
    cdef int64_t row_bytes = table.shape[2] * item_size(table.dtype)
    if table.shape[0] != 1 or table.shape[2] == 1:
        return False
    if table.strides[2] != 1 or call.layouts[INDICES].strides[2]:
        return False
    if row_bytes == 8:
        copy_rows(call, first, end, 8)
    elif row_bytes == 16:
        copy_rows(call, first, end, 16)
    elif row_bytes == 32:
        copy_rows(call, first, end, 32)
    elif row_bytes == 64:
        copy_rows(call, first, end, 64)
    else:
        return False
    count_path("gather: short rows")
    return True


cdef void gather_units(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef const int64_t* shape = call.layouts[PICKED].shape
    cdef const int64_t* by = call.layouts[TABLE].strides
    cdef const int64_t* at = call.layouts[INDICES].strides
    cdef int64_t size = item_size(call.layouts[TABLE].dtype), length = call.layouts[TABLE].shape[1]
    cdef int64_t wrap = length if call.settings.gather.negatives == FROM_THE_END else 0
    cdef bint single = shape[2] == 1, fine
    cdef int64_t per_outer = ceil_div(shape[1], BLOCK) if single else shape[1], count = shape[2]
    cdef int64_t[3] steps = [at[1] if single else at[2], 0 if single else by[2], by[1]]
    cdef int64_t outer = first // per_outer, unit = first % per_outer, pick, _number
    if gather_short_rows(call, first, end):
        return
    count_path(
        "gather: whole rows" if steps[0] == 0 and steps[1] == 1
        else "gather: from a dense vector" if steps[0] == 1 and steps[1] == 0 and steps[2] == 1
        else "gather: strided"
    )
    if single and per_outer > 1:
        count_path("gather: picks in blocks")
    for _number in range(first, end):
        pick = unit * BLOCK if single else unit
        if single:
            count = min(BLOCK, shape[1] - pick)
        out = call.data[PICKED] + (outer * shape[1] + pick) * shape[2] * size
        table = call.data[TABLE] + outer * by[0] * size
        indices = <int64_t*>call.data[INDICES] + outer * at[0] + pick * at[1]
        if steps[0] == 0 and steps[1] == 1:
            fine = <uint64_t>wrapped(indices[0], wrap) < <uint64_t>length
            if fine:
                memcpy(out, table + wrapped(indices[0], wrap) * by[1] * size, count * size)
            else:
                memset(out, 0, count * size)
        elif size == 4:
            fine = gather_run(<uint32_t*>out, <uint32_t*>table, indices, count, steps, length, wrap)
        elif size == 2:
            fine = gather_run(<uint16_t*>out, <uint16_t*>table, indices, count, steps, length, wrap)
        elif size == 8:
            fine = gather_run(<uint64_t*>out, <uint64_t*>table, indices, count, steps, length, wrap)
        else:
            fine = gather_run(<uint8_t*>out, <uint8_t*>table, indices, count, steps, length, wrap)
        if not fine:
            relaxed_store(&(<Call*>call).fault[0], 1)  # the index may be a skipped one, so go on
        unit += 1
        if unit == per_outer:
            outer, unit = outer + 1, 0


cdef int gather(Call* call) noexcept nogil:
    """picked[o, i, j] = table[o, indices[o, i, j], j], into a row-major output.

    A skipped index picks zero.
    """
    cdef const Layout* out = call.layouts[PICKED]
    cdef int64_t per_outer = ceil_div(out.shape[1], BLOCK) if out.shape[2] == 1 else out.shape[1]
    call.fault[0] = out.size == 0
    if out.size:
        for_shares(call, gather_units, out.shape[0] * per_outer, 2 * out.size)
        if call.fault[0] and call.settings.gather.negatives == SKIPPED:
            count_path("gather: skipped indices")
    # The first bad index is looked for on one thread, so that it is always the one named.
    return find_fault(call, INDICES, call.layouts[TABLE].shape[1]) if call.fault[0] else 0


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


cdef int wrap_indices(Call* call) noexcept nogil:
    """Operands: row-major output and indices (1, 1, count)."""
    cdef int64_t length = call.settings.wrap_indices.length, i
    if find_fault(call, 1, length):
        return 1
    for i in range(call.layouts[0].size):
        (<int64_t*>call.data[0])[i] = wrapped((<int64_t*>call.data[1])[i], length)
    return 0


cdef int true_places(Call* call) noexcept nogil:
    """Operands: an output with room for every true element's place, and a row-major mask."""
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const uint8_t* flags = <uint8_t*>call.data[1]
    cdef int64_t found = 0, at = 0, room = call.layouts[0].size, size = call.layouts[1].size
    while found < room and at < size:
        out[found] = at
        found += flags[at] != 0
        at += 1
    return 0


cdef int first_places(Call* call) noexcept nogil:
    """For each id, where it first occurs. Operands: output, ids, and a hash table to use.

    The table's size is a power of two, and more than the number of ids.
    """
    cdef int64_t* out = <int64_t*>call.data[0]
    cdef const int64_t* ids = <int64_t*>call.data[1]
    cdef int64_t* table = <int64_t*>call.data[2]
    cdef int64_t last = call.layouts[2].size - 1, i, slot
    for i in range(last + 1):
        table[i] = -1
    for i in range(call.layouts[0].size):
        slot = (<uint64_t>ids[i] * 0x9E3779B97F4A7C15ULL >> 24) & last
        while table[slot] >= 0 and ids[table[slot]] != ids[i]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = i
        out[i] = table[slot]
    return 0


cdef void count_units(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef uint64_t start = call.settings.count_up.integer_start
    cdef uint64_t step = call.settings.count_up.integer_step
    cdef double origin = call.settings.count_up.start, spacing = call.settings.count_up.step, base
    cdef int dtype = call.layouts[0].dtype
    cdef int64_t unit, at
    cdef int32_t i, count
    cdef char* out = call.data[0]
    for unit in range(first, end):
        at, base = unit * BLOCK, unit * BLOCK
        count = min(BLOCK, call.layouts[0].size - at)
        if dtype == FLOAT32:
            for i in range(count):
                (<float*>out)[at + i] = origin + (base + i) * spacing
        elif dtype == FLOAT64:
            for i in range(count):
                (<double*>out)[at + i] = origin + (base + i) * spacing
        else:
            for i in range(count):
                (<uint64_t*>out)[at + i] = start + (at + i) * step


cdef int count_up(Call* call) noexcept nogil:
    """Evenly spaced int64 or floats."""
    count_path("counting: in blocks" if call.layouts[0].size > BLOCK else "counting: one block")
    for_shares(call, count_units, ceil_div(call.layouts[0].size, BLOCK), call.layouts[0].size)
    return 0


KERNELS = {
    "scatter": <size_t>scatter,
    "gather": <size_t>gather,
    "scatter_add": <size_t>scatter_add,
    "wrap_indices": <size_t>wrap_indices,
    "true_places": <size_t>true_places,
    "first_places": <size_t>first_places,
    "count_up": <size_t>count_up,
}
