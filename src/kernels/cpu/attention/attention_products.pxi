# The products of a tile, and the forms that their factors take. Needs Tile, from attention.pyx.
#
# A microkernel that rounds multiplies a tile faster than it packs one. So for it:
# - Keys and values are rounded once for the whole call, and read where they then lie, as a.
# - A block's queries and upstream gradient are packed once, as b.
# - A sum over the keys is made transposed, from the copy in TURNED, whose columns are dense. The
#   tile then need not be transposed.


cdef void round_tile(const Tile* tile, int copy, int operand) noexcept nogil:
    if not tile.call.data[copy]:
        return
    cdef Matrix target = rows_of(tile, copy, tile.key), source = rows_of(tile, operand, tile.key)
    cdef Matrix wide = matrix(<real*>tile.scratch, KEYS, 1)
    cdef int64_t rows = tile.keys, columns = features(tile, operand), row, at
    cdef vec value
    if copy == TURNED:
        target, source, rows, columns = transposed(target), transposed(source), columns, rows
        widen_block(wide.data, wide.row_step, &source, rows, columns)
        source = wide
    for row in range(rows):
        at = 0
        while at < columns:
            value = read_row(source, row, at, columns - at)
            store_bfloat16(place_of(target, row, at), value, columns - at)
            at += LANES


cdef inline Packed packed_block(
    const Tile* tile, real* space, int operand, bint by_features
) noexcept nogil:
    """A block of Q or UPSTREAM, for sums over its features or over its queries. Each takes half."""
    if by_features:
        return packed_at(tile.kernel, space, features(tile, operand), tile.width)
    space += MAX_FEATURES * QUERIES // 2
    return packed_at(tile.kernel, space, tile.queries, features(tile, operand))


cdef void prepare_queries(const Tile* tile, real* space, int operand, real scale) noexcept nogil:
    cdef Matrix rows = rows_of(tile, operand, tile.query), columns = transposed(rows)
    cdef int64_t depth = features(tile, operand), i
    cdef Packed packed
    if rounds(tile):
        packed = packed_block(tile, space, operand, True)
        tile.kernel.pack_b(&packed, 0, 0, &columns, depth, tile.queries)
        if tile.for_keys:
            packed = packed_block(tile, space, operand, False)
            tile.kernel.pack_b(&packed, 0, 0, &rows, tile.queries, depth)
        return
    for i in range(depth * tile.width if tile.width != tile.queries else 0):
        space[i] = 0
    widen_block(space, tile.width, &columns, depth, tile.queries)
    for i in range(depth * tile.width if scale != 1 else 0):
        space[i] *= scale


cdef void meet_queries(const Tile* tile, real* out, int operand, real* prepared) noexcept nogil:
    """Each key's row of K or V, times each query's from `prepare_queries`."""
    cdef int copy = K_ROWS if operand == K else V_ROWS
    cdef Packed packed = packed_block(tile, prepared, operand, True)
    cdef Product p = bare_product(
        tile.keys, tile.width, features(tile, operand),
        rows_of(tile, copy if tile.call.data[copy] else operand, tile.key), by_keys(tile, prepared),
        by_keys(tile, out),
    )
    tile.kernel.multiply(tile.kernel, &p, &packed if rounds(tile) else NULL, tile.scratch)


cdef inline bint is_turned(const Tile* tile) noexcept nogil:
    return rounds(tile) and not tile.careful


cdef inline Matrix sums_of(const Tile* tile, int64_t columns) noexcept nogil:
    """A row for each query."""
    if is_turned(tile):
        return matrix(tile.space.sums, 1, tile.width)
    return matrix(tile.space.sums, padded(columns, LANES), 1)


cdef void clear_rows(Matrix m, int64_t rows, int64_t columns) noexcept nogil:
    cdef int64_t row, at
    for row in range(rows):
        at = 0
        while at < columns:
            store_any(place_of(m, row, at), splat(0), columns - at, m.bf16)
            at += LANES


cdef void scale_sums(const Tile* tile, const real* factors, int64_t columns) noexcept nogil:
    """By a factor for each query."""
    cdef real* place = tile.space.sums
    cdef bint turned = is_turned(tile)
    cdef int64_t line, v
    cdef vec factor
    for line in range(columns if turned else tile.queries):
        for v in range(ceil_div(tile.width if turned else columns, LANES)):
            factor = load(factors + v * LANES) if turned else splat(factors[line])
            store(place, load(place) * factor)
            place += LANES


cdef inline void write_row(
    real* target, const real* sums, vec factor, int64_t count, bint bf16
) noexcept nogil:
    while count > 0:
        store_any(target, load_some(sums, count) * factor, count, bf16)
        target, sums, count = advanced(target, LANES, bf16), sums + LANES, count - LANES


cdef void write_sums(
    const Tile* tile, int operand, bint started, const real* factors
) noexcept nogil:
    """To the block's rows of a result, times each query's factor if there are any."""
    cdef int64_t columns = features(tile, operand), row
    cdef Matrix out = rows_of(tile, operand, tile.query), sums = sums_of(tile, columns)
    cdef vec factor
    if not started:
        clear_rows(out, tile.queries, columns)
        return
    if is_turned(tile):
        copy_block(<real*>tile.scratch, padded(columns, LANES), &sums, tile.queries, columns)
        sums = matrix(<real*>tile.scratch, padded(columns, LANES), 1)
    for row in range(tile.queries):
        factor = splat(factors[row] if factors else 1)
        if is_bfloat16(out):
            write_row(place_of(out, row, 0), element(sums, row, 0), factor, columns, True)
        else:
            write_row(element(out, row, 0), element(sums, row, 0), factor, columns, False)


cdef void add_visible(
    const Tile* tile, Matrix out, const real* weights, Matrix terms, bint to_keys, int64_t columns
) noexcept nogil:
    """Add weighted rows of `terms` to `out`, for the pairs that are not hidden."""
    cdef int64_t key, query, at, left
    cdef vec weight, term
    for key in range(tile.keys):
        for query in range(tile.queries):
            if tile.space.hidden[key * tile.width + query]:
                continue
            weight = splat(weights[key * tile.width + query])
            target, at = element(out, key if to_keys else query, 0), 0
            while at < columns:
                left = min(columns - at, LANES)
                term = read_row(terms, query if to_keys else key, at, left)
                store_some(target + at, fma(weight, term, load_some(target + at, left)), left)
                at += LANES


cdef void sum_over_keys(const Tile* tile, bint adding, real* weights, int source) noexcept nogil:
    """Each query's sums get the keys' rows of `source`, weighted."""
    cdef int64_t columns = features(tile, source)
    cdef Matrix sums = sums_of(tile, columns), terms = rows_of(tile, source, tile.key)
    cdef Product p = bare_product(
        tile.queries, columns, tile.keys, transposed(by_keys(tile, weights)), terms, sums
    )
    if tile.careful:
        clear_rows(sums, 0 if adding else tile.queries, columns)
        add_visible(tile, sums, weights, terms, False, columns)
        return
    if is_turned(tile):
        p = bare_product(
            columns, tile.width, tile.keys, transposed(rows_of(tile, TURNED, tile.key)),
            by_keys(tile, weights), transposed(sums),
        )
    if adding:
        p.addend = p.out
    tile.kernel.multiply(tile.kernel, &p, NULL, tile.scratch)


cdef void sum_over_queries(
    const Tile* tile, int target, real* weights, int source, real* prepared
) noexcept nogil:
    """Add to each key's row of operand `target` the queries' rows of `source`, weighted."""
    cdef Matrix out = rows_of(tile, target, tile.key), terms = rows_of(tile, source, tile.query)
    cdef int64_t columns = features(tile, source)
    cdef Packed packed = packed_block(tile, prepared, source, False)
    cdef Product p = bare_product(
        tile.keys, columns, tile.queries, by_keys(tile, weights), terms, out
    )
    p.addend = out
    if tile.careful:
        add_visible(tile, out, weights, terms, True, columns)
    else:
        tile.kernel.multiply(tile.kernel, &p, &packed if rounds(tile) else NULL, tile.scratch)
