# Rounding a factor to bfloat16, and packing it into pairs along the depth, one pair to a lane.

cdef extern from "simd/matrix.h" nogil:
    enum:
        TILE_VECTORS "HG_TILE_VECTORS"
        PANEL "HG_PANEL"
    void keep_as_index "hg_keep_as_index"(int64_t index)

cdef extern from "simd/bfloat16.h" nogil:
    enum:
        HAS_BFLOAT16 "HG_HAS_BFLOAT16"
    bint bfloat16_is_fast "hg_bfloat16_is_fast"()
    vec load_bfloat16 "hg_load_bfloat16"(const void* place)
    vec pair_along "hg_pair_along"(vec low, vec high)
    vec pair_across "hg_pair_across"(vec first, vec second)
    void prefetch_to_l2 "hg_prefetch_to_l2"(const void* place)
    vec splat_pair "hg_splat_pair"(const real* place)
    vec dot_pairs "hg_dot_pairs"(vec a, vec b, vec sums)

cdef enum:
    DEPTH_AHEAD = 8  # packing across the depth fetches the run that lies so many further on

# Where the pairs of a factor go. Either its lines or its pairs are dense. Lines come in panels.
cdef struct Pairs:
    real* data
    int64_t line_step
    int64_t pair_step
    int64_t panel_step

# A factor of a product, as lines that run along the depth: the rows of a, or the columns of b.
cdef struct Factor:
    const char* data
    int64_t line_step  # in bytes
    int64_t depth_step
    bint narrow  # bfloat16, and not float32


cdef inline Factor factor_of(Matrix lines, bint narrow) noexcept nogil:
    cdef int64_t size = 2 if narrow else 4
    return Factor(<char*>lines.data, lines.row_step * size, lines.column_step * size, narrow)


cdef inline Factor from_place(Factor whole, int64_t line, int64_t k) noexcept nogil:
    whole.data += line * whole.line_step + k * whole.depth_step
    return whole


cdef inline bint is_dense(const Factor* factor, int64_t step) noexcept nogil:
    return step == (2 if factor.narrow else 4)


cdef inline vec read_whole(const char* place, bint narrow) noexcept nogil:
    return load_bfloat16(place) if narrow else load(<real*>place)


cdef vec read_any(const char* place, int64_t step, int64_t count, bint narrow) noexcept nogil:
    """Up to a vector of elements that are `step` bytes apart, and then zeros."""
    cdef real values[LANES]
    cdef int64_t i
    if count >= LANES and step == (2 if narrow else 4):
        return read_whole(place, narrow)
    if count > 0 and step == 4 and not narrow:
        return load_first(<real*>place, count)
    store(values, splat(0))
    for i in range(min(count, LANES)):
        values[i] = (
            from_bfloat16((<uint16_t*>(place + i * step))[0]) if narrow
            else (<real*>(place + i * step))[0]
        )
    return load(values)


cdef inline real* pair_at(const Pairs* pairs, int64_t line, int64_t pair) noexcept nogil:
    return (
        pairs.data + <size_t>line // PANEL * pairs.panel_step
        + <size_t>line % PANEL * pairs.line_step + pair * pairs.pair_step
    )


cdef inline vec read_some(const char* place, int64_t count, bint narrow) noexcept nogil:
    """Up to a vector of dense elements, and then zeros."""
    if narrow:
        return read_any(place, 2, count, True)
    return load_first(<real*>place, min(max(count, 0), LANES))


cdef inline void round_run(
    real* target, const char* source, int64_t count, int64_t ahead, bint narrow
) noexcept nogil:
    """Pair neighbours, and fill the last vector with zeros. Fetch what is `ahead` bytes further."""
    cdef int64_t half = LANES * (2 if narrow else 4)
    while count >= 2 * LANES:
        if ahead:
            prefetch(source + ahead)
            prefetch(source + ahead + half)
        store(target, pair_along(read_whole(source, narrow), read_whole(source + half, narrow)))
        target, source, count = target + LANES, source + 2 * half, count - 2 * LANES
    if count:
        store(target, pair_along(
            read_some(source, count, narrow), read_some(source + half, count - LANES, narrow)
        ))


cdef inline void zip_runs(
    real* target, int64_t panel_step, const char* first, const char* second, int64_t count,
    int64_t ahead, bint narrow,
) noexcept nogil:
    """The same, but pair each element with that of a second run, or with zero if that is NULL."""
    cdef int64_t size = 2 if narrow else 4, at = 0
    cdef int v
    while second and at + PANEL <= count:
        for v in range(TILE_VECTORS):
            if ahead:
                prefetch(first + at * size + ahead)
                prefetch(second + at * size + ahead)
            store(target + v * LANES, pair_across(
                read_whole(first + at * size, narrow), read_whole(second + at * size, narrow)
            ))
            at += LANES
        target += panel_step
    while at < count:
        store(target + <size_t>at % PANEL, pair_across(
            read_some(first + at * size, count - at, narrow),
            read_some(second + at * size, count - at, narrow) if second else splat(0),
        ))
        at += LANES
        target += 0 if <size_t>at % PANEL else panel_step


cdef inline void turn_square(
    real* target, int64_t step, const Factor* source, bint along, bint narrow
) noexcept nogil:
    """LANES lines by LANES pairs, from a source that is dense the other way than the target."""
    cdef vec square[LANES]
    cdef const char* place = source.data
    cdef int64_t by = source.line_step if along else source.depth_step
    cdef int64_t half = LANES * (2 if narrow else 4)
    cdef int i
    for i in range(LANES):
        if along:
            prefetch(place + 4 * half)
            prefetch(place + 5 * half)
            square[i] = pair_along(read_whole(place, narrow), read_whole(place + half, narrow))
            place += by
        else:
            square[i] = pair_across(read_whole(place, narrow), read_whole(place + by, narrow))
            place += 2 * by
    transpose(square)
    for i in range(LANES):
        store(target + i * step, square[i])


cdef void pair_edge(
    real* target, int64_t step, const Factor* source, int64_t lines, int64_t depth, bint along,
    bint turn,
) noexcept nogil:
    """The same for any steps, with zeros beyond the last line and the end of the depth."""
    cdef vec square[LANES]
    cdef int64_t across = source.line_step, down = source.depth_step, count
    cdef const char* place
    cdef int i
    count_path("bfloat16 packing: an edge, or no dense axis")
    for i in range(LANES):
        if along:
            place, count = source.data + i * across, depth if i < lines else 0
            square[i] = pair_along(
                read_any(place, down, count, source.narrow),
                read_any(place + LANES * down, down, count - LANES, source.narrow),
            )
        else:
            place = source.data + 2 * i * down
            square[i] = pair_across(
                read_any(place, across, lines if 2 * i < depth else 0, source.narrow),
                read_any(place + down, across, lines if 2 * i + 1 < depth else 0, source.narrow),
            )
    if turn:
        transpose(square)
    for i in range(LANES):
        store(target + i * step, square[i])


cdef inline void pack_squares(
    Pairs target, const Factor* source, int64_t lines, int64_t depth, bint along, bint narrow
) noexcept nogil:
    """Go square by square, in the order that the source lies in."""
    cdef int64_t downs = ceil_div(depth, 2 * LANES), acrosses = ceil_div(lines, LANES)
    cdef int64_t step = max(target.line_step, target.pair_step), outer, inner, line, k
    cdef bint dense = is_dense(source, source.depth_step if along else source.line_step)
    cdef Factor part
    for outer in range(acrosses if along else downs):
        for inner in range(downs if along else acrosses):
            line, k = (outer if along else inner) * LANES, (inner if along else outer) * 2 * LANES
            part, place = from_place(source[0], line, k), pair_at(&target, line, k // 2)
            if dense and line + LANES <= lines and k + 2 * LANES <= depth:
                turn_square(place, step, &part, along, narrow)
            else:
                pair_edge(
                    place, step, &part, lines - line, depth - k, along,
                    along != (target.pair_step == 1),
                )


cdef inline void pack_as(
    Pairs target, Factor source, int64_t lines, int64_t depth, bint narrow
) noexcept nogil:
    cdef int64_t down = source.depth_step, i
    if target.pair_step == 1 and is_dense(&source, down):
        count_path("bfloat16 packing: along the depth")
        for i in range(lines):
            round_run(
                pair_at(&target, i, 0), source.data + i * source.line_step, depth,
                source.line_step, narrow,
            )
    elif target.line_step == 1 and is_dense(&source, source.line_step):
        count_path("bfloat16 packing: across the depth")
        for i in range(ceil_div(depth, 2)):
            first = source.data + 2 * i * down
            zip_runs(
                pair_at(&target, 0, i), target.panel_step, first,
                first + down if 2 * i + 1 < depth else NULL, lines, DEPTH_AHEAD * down, narrow,
            )
    elif is_dense(&source, source.line_step):
        count_path("bfloat16 packing: lines turned")
        pack_squares(target, &source, lines, depth, False, narrow)
    else:
        count_path("bfloat16 packing: depth turned")
        pack_squares(target, &source, lines, depth, True, narrow)


cdef void pack(Pairs target, Factor source, int64_t lines, int64_t depth) noexcept nogil:
    """The target needs room for whole vectors of lines and of pairs."""
    if source.narrow:
        pack_as(target, source, lines, depth, True)
    else:
        pack_as(target, source, lines, depth, False)
