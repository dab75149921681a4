# The part of the indexing kernels that picks elements or rows of a table.
# Needs the imports and the index checks of any_dtype_indexing.pyx.

ctypedef fused item:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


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
