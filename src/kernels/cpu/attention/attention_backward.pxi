# Attention's backward pass, which remakes each tile of scores.
#
# A task is usually a whole head. Where that would leave threads idle, each block of queries and
# each tile of keys is a task, and makes only its own gradient. Every tile is then remade twice, but
# each sum has the same terms in the same order, so the bits are the same.
# Needs all of attention.pyx.


cdef inline real inner_product(Matrix a, Matrix b, int64_t row, int64_t count) noexcept nogil:
    """Of a row of each."""
    cdef vec total = splat(0)
    cdef int64_t at = 0
    if a.column_step == b.column_step == 1 and not (is_bfloat16(a) or is_bfloat16(b)):
        while at + LANES <= count:
            total = fma(load(element(a, row, 0) + at), load(element(b, row, 0) + at), total)
            at += LANES
    while at < count:
        total = fma(read_row(a, row, at, count - at), read_row(b, row, at, count - at), total)
        at += LANES
    return sum_lanes(total)


cdef void recall_statistics(const Tile* tile) noexcept nogil:
    """`factors` gets each query's upstream gradient times its output."""
    cdef Matrix statistics = submatrix(rows_of(tile, STATISTICS, 0), 0, tile.query)
    cdef Matrix out = rows_of(tile, OUT, tile.query), up = rows_of(tile, UPSTREAM, tile.query)
    cdef Space* space = tile.space
    cdef int64_t i
    for i in range(tile.queries, tile.width):
        space.shifts[i], space.totals[i], space.factors[i] = 0, 0, 0
    for i in range(tile.queries):
        space.shifts[i], space.totals[i] = statistics.data[i], element(statistics, 1, i)[0]
        space.factors[i] = inner_product(out, up, i, features(tile, V))


cdef void pull_lanes_back(const Tile* tile, int64_t at) noexcept nogil:
    """Turn scores into weights, and the weights' gradients into those of the scaled products."""
    cdef Space* space = tile.space
    cdef vec shift = load(space.shifts + at), share = load(space.totals + at), weight
    cdef vec center = load(space.factors + at), scale = splat(tile.call.settings.attend.scale)
    cdef int64_t width = tile.width, i, _key
    for i in range(tile.keys // 4):
        exponentiate(space.scores + at + 4 * i * width, width, shift, share, 4)
    for i in range(tile.keys // 4 * 4, tile.keys):
        exponentiate(space.scores + at + i * width, width, shift, share, 1)
    for _key in range(tile.keys):
        weight = load(space.scores + at)
        store(space.slopes + at, weight * (load(space.slopes + at) - center) * scale)
        at += width


cdef void hide_unused_queries(const Tile* tile) noexcept nogil:
    """A query whose upstream gradient is zero adds nothing, even if its output is NaN."""
    cdef Matrix up = rows_of(tile, UPSTREAM, tile.query)
    cdef int64_t query, i
    for query in range(tile.queries):
        for i in range(features(tile, V)):
            if lane(read_row(up, query, i, 1), 0) != 0:
                break
        else:
            for i in range(tile.keys):
                tile.space.hidden[i * tile.width + query] = True


cdef void pull_tile_back(const Tile* tile, bint started) noexcept nogil:
    cdef Space* space = tile.space
    cdef int64_t i
    meet_queries(tile, space.slopes, V, space.upstream)
    if tile.call.data[DRAW]:
        for i in range(tile.keys * tile.width):
            space.extra[i] = 1
        drop(tile, space.extra, space.extra)
        for i in range(tile.keys * tile.width):
            space.slopes[i] *= space.extra[i]
    for i in range(tile.width // LANES):
        pull_lanes_back(tile, i * LANES)
    for i in range(tile.keys * tile.width if tile.call.data[DRAW] else 0):
        space.scores[i] *= space.extra[i]
    if tile.careful:
        hide_unused_queries(tile)
    if tile.for_keys:
        sum_over_queries(tile, V_SUMS, space.scores, UPSTREAM, space.upstream)
        sum_over_queries(tile, K_SUMS, space.slopes, Q, space.q)
    if tile.for_queries:
        sum_over_keys(tile, started, space.slopes, K)


cdef void pull_tiles_back(
    Tile tile, int64_t query, int64_t query_end, int64_t first_key, int64_t key_end
) noexcept nogil:
    cdef int64_t block = query_block(tile.call), seen
    cdef bint started
    if tile.for_keys:
        clear_rows(rows_of(&tile, K_SUMS, first_key), key_end - first_key, features(&tile, K))
        clear_rows(rows_of(&tile, V_SUMS, first_key), key_end - first_key, features(&tile, V))
    if tile.call.settings.attend.causal and not tile.for_queries:
        # Begin with the block of the first query that sees a key.
        query = max(query, (first_key - offset_of(tile.call)) // block * block)
    while query < query_end:
        seen, tile.key, started = min(start_queries(&tile, query), key_end), first_key, False
        prepare_queries(&tile, tile.space.upstream, UPSTREAM, 1)
        recall_statistics(&tile)
        while tile.key < seen:
            tile.keys = min(KEYS, seen - tile.key)
            if score(&tile):
                pull_tile_back(&tile, started)
                started = True
            tile.key += KEYS
        if tile.for_queries:
            write_sums(&tile, Q_GRAD, started, NULL)
        query += tile.queries


cdef void redo_head_if_leaked(void* context, int64_t head, char* scratch) noexcept nogil:
    cdef Tile tile = tile_of(context, head, scratch)
    cdef const Call* call = tile.call
    cdef int operand
    for operand in range(Q_GRAD, V_SUMS + 1):
        if may_have_leaked(&tile, operand, 0, call.layouts[operand].shape[2]):
            count_path("attention: careful backward")
            tile.careful = True
            pull_tiles_back(tile, 0, call.layouts[Q].shape[2], 0, call.layouts[K].shape[2])
            break


cdef void pull_head_back(void* context, int64_t head, char* scratch) noexcept nogil:
    cdef Tile tile = tile_of(context, head, scratch)
    pull_tiles_back(tile, 0, tile.call.layouts[Q].shape[2], 0, tile.call.layouts[K].shape[2])
    redo_head_if_leaked(context, head, scratch)


cdef void pull_part_back(void* context, int64_t index, char* scratch) noexcept nogil:
    """A head's parts are its tiles of keys, and then its blocks of queries."""
    cdef const Call* call = <Call*>context
    cdef int64_t queries = call.layouts[Q].shape[2], keys = call.layouts[K].shape[2]
    cdef int64_t tiles = key_tiles(call), parts = tiles + query_blocks(call)
    cdef int64_t part = index % parts, query = (part - tiles) * query_block(call)
    cdef Tile tile = tile_of(context, index // parts, scratch)
    tile.for_keys, tile.for_queries = part < tiles, part >= tiles
    if tile.for_keys:
        pull_tiles_back(tile, 0, queries, part * KEYS, min((part + 1) * KEYS, keys))
    else:
        pull_tiles_back(tile, query, min(query + query_block(call), queries), 0, keys)


cdef void join_group(Tile tile, int result, int sums) noexcept nogil:
    """Add up what a key head's gradient got from each of its query heads, in their order."""
    cdef const Call* call = tile.call
    cdef Matrix out = rows_of(&tile, result, tile.key), first = rows_of(&tile, sums, tile.key)
    cdef int64_t group = call.layouts[Q].shape[1] // call.layouts[K].shape[1], row, at, head
    cdef int64_t columns = features(&tile, sums), step = call.layouts[sums].strides[1]
    cdef vec total
    for row in range(tile.keys):
        at = 0
        while at < columns:
            total = splat(0)
            for head in range(group):
                total += load_some(element(first, row, at) + head * step, columns - at)
            store_any(place_of(out, row, at), total, columns - at, out.bf16)
            at += LANES


cdef void join_heads(void* context, int64_t index, char* scratch) noexcept nogil:
    cdef Tile tile = shared_keys(context, index, scratch)
    join_group(tile, K_GRAD, K_SUMS)
    join_group(tile, V_GRAD, V_SUMS)


cdef int attend_grad(Call* call) noexcept nogil:
    cdef int64_t heads = call.layouts[Q].shape[0] * call.layouts[Q].shape[1]
    cdef int64_t tiles = key_tiles(call), blocks = query_blocks(call)
    if call.data[TURNED]:
        run_heads(call, round_keys, K, tiles)
    # Parts take seven products for a head's five, which twice the threads repay.
    if thread_count(call) < 2 * heads or tiles < 2 or blocks < 2:
        run_heads(call, pull_head_back, Q, 1)
    else:
        count_path("attention: backward in parts of heads")
        run_heads(call, pull_part_back, Q, tiles + blocks)
        run_heads(call, redo_head_if_leaked, Q, 1)
    if call.data[K_GRAD]:
        count_path("attention: the heads' sums joined")
        run_heads(call, join_heads, K, tiles)
    return 0
