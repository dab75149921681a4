# The scatters that do not add: they replace, multiply, or keep the smaller or the larger.

ctypedef fused number:
    uint8_t
    uint16_t  # bfloat16, which is only ever replaced
    int32_t
    int64_t
    float
    double

cdef enum:
    REPLACE, MULTIPLY, SMALLER, LARGER


cdef inline number combined(number old, number new, int64_t how) noexcept nogil:
    if how == REPLACE:
        return new
    if how == MULTIPLY:
        return old * new
    return new if new != new or (new < old if how == SMALLER else new > old) else old


cdef inline void combine_rows(
    number* table, const Call* call, int64_t outer, int64_t low, int64_t high, int64_t how
) noexcept nogil:
    """Apply the picks that belong in rows `low` to `high` of one row-major matrix, in order."""
    cdef const int64_t* by = call.layouts[PICKED].strides
    cdef const number* values = <number*>call.data[PICKED] + outer * by[0]
    cdef const int64_t* indices = <int64_t*>call.data[INDICES]
    cdef int64_t length = call.layouts[TABLE].shape[1], inner = call.layouts[TABLE].shape[2]
    cdef int64_t step = by[2], row, pick, j
    cdef number* target
    for pick in range(call.layouts[PICKED].shape[1]):
        row = wrapped(indices[pick * call.layouts[INDICES].strides[1]], length)
        if low <= row < high:
            target = table + (outer * length + row) * inner
            for j in range(inner):
                target[j] = combined(target[j], values[j * step], how)
        values += by[1]


cdef void combine_into(
    number* table, const Call* call, int64_t outer, int64_t low, int64_t high
) noexcept nogil:
    """Each way gets a loop of its own."""
    cdef int64_t how = call.settings.scatter.how
    if how == REPLACE or number is uint16_t:
        combine_rows(table, call, outer, low, high, <int>REPLACE)
    elif how == MULTIPLY:
        combine_rows(table, call, outer, low, high, <int>MULTIPLY)
    elif how == SMALLER:
        combine_rows(table, call, outer, low, high, <int>SMALLER)
    else:
        combine_rows(table, call, outer, low, high, <int>LARGER)


cdef void combine_units(const Call* call, int64_t first, int64_t end, char* scratch) noexcept nogil:
    cdef int64_t length = call.layouts[TABLE].shape[1], outer, low, high
    cdef int dtype = call.layouts[TABLE].dtype
    if not shares_rows(call):
        first, end = first * length, end * length
    for outer in range(first // length, ceil_div(end, length)):
        low, high = max(first - outer * length, 0), min(end - outer * length, length)
        if dtype == FLOAT32:
            combine_into(<float*>call.data[TABLE], call, outer, low, high)
        elif dtype == FLOAT64:
            combine_into(<double*>call.data[TABLE], call, outer, low, high)
        elif dtype == INT64:
            combine_into(<int64_t*>call.data[TABLE], call, outer, low, high)
        elif dtype == INT32:
            combine_into(<int32_t*>call.data[TABLE], call, outer, low, high)
        elif item_size(dtype) == 2:
            combine_into(<uint16_t*>call.data[TABLE], call, outer, low, high)
        else:
            combine_into(<uint8_t*>call.data[TABLE], call, outer, low, high)


cdef int scatter(Call* call) noexcept nogil:
    """table[o, indices[i], j] is combined with picked[o, i, j]. A bad index changes nothing."""
    cdef const Layout* table = call.layouts[TABLE]
    cdef int64_t units = table.shape[0] * (table.shape[1] if shares_rows(call) else 1)
    if find_fault(call, INDICES, table.shape[1]):
        return 1
    if table.size:
        count_path("combining: shared by rows" if shares_rows(call) else "combining: by matrices")
        for_shares(
            call, combine_units, units,
            min(call.layouts[PICKED].size, MANY_SHARES * SHARE_WORK * thread_count(call)),
        )
    return 0
