# Packing for microkernels that multiply bfloat16. A factor is rounded, and each lane gets a pair of
# neighbours along the depth. Needs epilogue.pxi, and KR from its includer.
#
# Here a factor is *lines* that run along the depth: the rows of a, or the columns of b.

cdef extern from "simd/bfloat16.h" nogil:
    vec pair_along "hg_pair_along"(vec low, vec high)
    vec pair_across "hg_pair_across"(vec first, vec second)

cdef enum:
    DEPTH_AHEAD = 8  # packing across the depth fetches the run that lies so many further on


cdef inline vec pairs_along(const real* place, bint bf16) noexcept nogil:
    """Of two vectors' worth of dense elements."""
    return load(place) if bf16 else pair_along(load(place), load(place + LANES))


cdef inline vec pairs_across(
    const real* first, const real* second, int64_t count, bint bf16
) noexcept nogil:
    cdef vec low = load_any(first, count, bf16), high = load_any(second, count, bf16)
    if bf16:
        return from_bits(shift_right(to_bits(low), 16) | to_bits(high))
    return pair_across(low, high)


cdef vec edge_along(const Matrix* lines, int64_t line, int64_t k, int64_t depth) noexcept nogil:
    """Pairs of one line from step `k` on, with any steps, and zeros past the depth."""
    cdef int64_t low = max(depth - k, 0), high = max(depth - k - LANES, 0)
    # A line that repeats one value is read into every lane.
    return pair_along(
        keep_some(read_row(lines[0], line, k, low), splat(0), low),
        keep_some(read_row(lines[0], line, k + LANES, high), splat(0), high),
    )


cdef vec edge_across(
    const Matrix* lines, int64_t line, int64_t k, int64_t count, int64_t depth
) noexcept nogil:
    """The pair at step `k` of each of `count` lines, likewise."""
    cdef Matrix steps = transposed(lines[0])
    return pair_across(
        read_row(steps, k, line, count if k < depth else 0),
        read_row(steps, k + 1, line, count if k + 1 < depth else 0),
    )


cdef inline void transpose_pairs(
    real* target, int64_t step, int64_t wanted, Matrix lines, int64_t count, int64_t depth,
    bint along, bint bf16,
) noexcept nogil:
    """Read a square of pairs along the lines or across them, and write it the other way."""
    cdef vec square[LANES]
    cdef vec edge[LANES]
    cdef const real* place = lines.data
    cdef Matrix source
    cdef int i
    if count >= LANES and depth >= 2 * LANES and (lines.column_step if along else 1) == 1:
        for i in range(LANES):
            if along:
                prefetch(advanced(place, 4 * LANES, bf16))
                prefetch(advanced(place, 5 * LANES, bf16))
                square[i], place = pairs_along(place, bf16), advanced(place, lines.row_step, bf16)
            else:
                second = advanced(place, lines.column_step, bf16)
                square[i] = pairs_across(place, second, LANES, bf16)
                place = advanced(second, lines.column_step, bf16)
    else:
        count_path("bfloat16 packing: an edge, or no dense axis")
        source = lines
        for i in range(LANES):
            if along:
                edge[i] = edge_along(&source, i, 0, depth) if i < count else splat(0)
            else:
                edge[i] = edge_across(&source, 0, 2 * i, count, depth)
        for i in range(LANES):
            square[i] = edge[i]
    transpose(square)
    for i in range(LANES):
        if i < wanted:
            store(target + i * step, square[i])


cdef inline void pack_rows(
    real* target, int64_t step, const Matrix* block, int64_t count, int64_t depth, bint bf16
) noexcept nogil:
    """Each line becomes a dense row of pairs, in whole vectors."""
    cdef Matrix lines = block[0]
    cdef int64_t end = padded(depth, KR), line, k = 0
    cdef int64_t whole = depth & -2 * LANES if lines.column_step == 1 else 0
    lines.bf16 = bf16
    if lines.row_step == 1 and lines.column_step != 1:
        count_path("bfloat16 packing: a transposed")
        while k < end:
            for line in range(padded(count, LANES) // LANES):
                transpose_pairs(
                    target + line * LANES * step + k // 2, step, LANES,
                    submatrix(lines, line * LANES, k), count - line * LANES, depth - k, False, bf16,
                )
            k += 2 * LANES
        return
    count_path("bfloat16 packing: along the depth")
    for line in range(count):
        source, place, k = place_of(lines, line, 0), target + line * step, 0
        while k < whole:
            prefetch(advanced(source, lines.row_step + k, bf16))
            prefetch(advanced(source, lines.row_step + k + LANES, bf16))
            store(place + (k >> 1), pairs_along(advanced(source, k, bf16), bf16))
            k += 2 * LANES
        while k < end:
            store(place + (k >> 1), edge_along(block, line, k, depth))
            k += 2 * LANES


cdef inline real* pairs_at(const Packed* b, int64_t k, int64_t line) noexcept nogil:
    return <real*>panel_at(b, k, line) + (line & b.nr - 1)


cdef inline void pack_panels(
    Packed target, int64_t first, int64_t start, const Matrix* block, int64_t count, int64_t depth,
    bint bf16,
) noexcept nogil:
    """Each pair of steps becomes a dense row of each panel."""
    cdef Matrix lines = block[0]
    cdef int64_t end = padded(depth, KR), line = 0, k = 0, stop
    cdef int64_t ahead = DEPTH_AHEAD * lines.column_step
    lines.bf16 = bf16
    if lines.row_step != 1:
        count_path("bfloat16 packing: b transposed")
        while line < count:
            k = 0
            while k < end:
                transpose_pairs(
                    pairs_at(&target, first + k, start + line), panel_width(&target, start + line),
                    (end - k) // 2, submatrix(lines, line, k), count - line, depth - k, True, bf16,
                )
                k += 2 * LANES
            line += LANES
        return
    count_path("bfloat16 packing: across the depth")
    while k < end:
        source, line = place_of(lines, 0, k), 0
        while line < count:
            place = pairs_at(&target, first + k, start + line)
            stop = min((start + line | target.nr - 1) + 1 - start, count)
            while line + LANES <= stop and k + 1 < depth:
                low = advanced(source, line, bf16)
                high = advanced(low, lines.column_step, bf16)
                prefetch(advanced(low, ahead, bf16))
                prefetch(advanced(high, ahead, bf16))
                store(place, pairs_across(low, high, LANES, bf16))
                place, line = place + LANES, line + LANES
            while line < stop:
                store(place, edge_across(block, line, k, count - line, depth))
                place, line = place + LANES, line + LANES
        k += 2


cdef void pack_lines(
    const Packed* target, int64_t k, int64_t start, Matrix lines, int64_t count, int64_t depth
) noexcept nogil:
    if lines.bf16:
        pack_panels(target[0], k, start, &lines, count, depth, True)
    else:
        pack_panels(target[0], k, start, &lines, count, depth, False)


cdef void pack_b(
    const Packed* target, int64_t k, int64_t column, const Matrix* block, int64_t depth,
    int64_t columns,
) noexcept nogil:
    pack_lines(target, k, column, transposed(block[0]), columns, depth)


cdef void pack_a_by_rows(
    PackedRows* target, int64_t k, const Matrix* block, int64_t rows, int64_t depth
) noexcept nogil:
    # Rows that are an odd number of cache lines apart spread over all the sets of L1.
    cdef int64_t step = (padded(target.depth, 32) // 32 | 1) * 16
    target.rows, target.strip_bytes = Matrix(target.rows.data, 2 * step, 1, True), 0
    if block.bf16:
        pack_rows(target.rows.data + k // 2, step, block, rows, depth, True)
    else:
        pack_rows(target.rows.data + k // 2, step, block, rows, depth, False)
