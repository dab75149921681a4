# The bfloat16 tile on one thread. Both factors are packed into pairs, and the sums are float32.

cdef enum:
    TILE_ROWS = 6
    SHORT_ROWS = 4  # the other height, so that any even number of rows wastes nothing
    TILE_DEPTH = 1024  # summed in registers at a time (bits). Six such rows fill 12 kB of L1
    STRIP_STEP = TILE_DEPTH // 2 + 16  # pairs between such rows, to spread them over L1
    A_ROWS = 48  # packed at a time: a multiple of the tile's rows and of every vector's lanes
    B_BYTES = 524288  # of packed b: half of the L2 of the processors that have the instruction
    WIDEST_BLOCK = 1024  # columns
    LINE_BYTES = 64
    # Up to this depth, or these columns, turning a transposed a costs more than it saves (Zen 5).
    SHALLOW = 256
    NARROW = 64

# Runs of memory that the tiles fetch into the cache as they work, a line for each of their steps.
cdef struct Lookahead:
    const char* place
    const char* run_end
    int64_t runs  # that are left, with this one
    int64_t run_bytes
    int64_t run_step


cdef inline Lookahead look_ahead(
    const void* start, int64_t runs, int64_t run_bytes, int64_t run_step
) noexcept nogil:
    cdef int64_t skew = <size_t>start % LINE_BYTES
    cdef const char* first = <char*>start
    return Lookahead(first - skew, first + run_bytes, runs, run_bytes + skew, run_step)


cdef inline void fetch_line(Lookahead* ahead) noexcept nogil:
    prefetch_to_l2(ahead.place)
    ahead.place += LINE_BYTES
    if ahead.place >= ahead.run_end:
        ahead.run_end += ahead.run_step
        ahead.place, ahead.runs = ahead.run_end - ahead.run_bytes, ahead.runs - 1


cdef inline void add_pair(
    vec* sums, const real** a, int64_t at, const real* b, int height, int vectors
) noexcept nogil:
    cdef vec line[TILE_VECTORS]
    cdef vec factor
    cdef int r, v
    for v in range(vectors):
        line[v] = load(b + v * LANES)
    for r in range(height):
        factor = splat_pair(a[r] + at)
        for v in range(vectors):
            sums[r * vectors + v] = dot_pairs(factor, line[v], sums[r * vectors + v])


cdef inline void multiply_tile(
    const Product* p, int64_t row, int64_t rows, int64_t column, const real* b, Lookahead* ahead,
    int height, int vectors,
) noexcept nogil:
    """Whole vectors of up to `height` rows, where the output, addend and mask have dense rows."""
    cdef vec sums[TILE_ROWS * TILE_VECTORS]
    cdef const real* a[TILE_ROWS]
    cdef int64_t a_step = p.a.column_step, b_step = p.b.row_step, at = 0, end = p.depth * a_step
    cdef real* place
    cdef int64_t step
    cdef vec gate
    cdef int r, v
    for r in range(height):
        a[r] = element(p.a, row + min(r, rows - 1), 0)
        for v in range(vectors):
            sums[r * vectors + v] = splat(0)
            prefetch(element(p.out, row + r, 0) + column + v * LANES)
    for r in range(rows if p.mask.data else 0):
        for v in range(vectors):
            prefetch(element(p.mask, row + r, 0) + column + v * LANES)
    while at < end:
        if ahead.runs:
            fetch_line(ahead)
        add_pair(sums, a, at, b, height, vectors)
        at, b = at + a_step, b + b_step
        keep_as_index(at)
    if p.addend.data:
        for r in range(height):
            place = element(p.addend, row + min(r, rows - 1), 0) + column
            for v in range(vectors):
                sums[r * vectors + v] += load(place + v * LANES)
    if p.relu:
        for r in range(height * vectors):
            sums[r] = larger(splat(0), sums[r])
    if p.mask.data:
        for r in range(height):
            place = element(p.mask, row + min(r, rows - 1), 0) + column
            for v in range(vectors):
                gate = load(place + v * LANES)
                sums[r * vectors + v] = select(
                    less_equal(gate, splat(0)), splat(0), sums[r * vectors + v]
                )
    place, step = element(p.out, row, 0) + column, p.out.row_step
    for r in range(height):
        if r < rows:
            for v in range(vectors):
                store(place + r * step + v * LANES, sums[r * vectors + v])


cdef inline void tile_of_height(
    const Product* p, int64_t row, int64_t rows, int64_t column, const real* b, Lookahead* ahead,
    int height,
) noexcept nogil:
    cdef int64_t columns = p.columns - column
    if columns <= LANES:
        multiply_tile(p, row, rows, column, b, ahead, height, 1)
    elif columns <= 2 * LANES or TILE_VECTORS == 2:
        multiply_tile(p, row, rows, column, b, ahead, height, 2)
    elif columns <= 3 * LANES:
        multiply_tile(p, row, rows, column, b, ahead, height, TILE_VECTORS - 1)
    else:
        multiply_tile(p, row, rows, column, b, ahead, height, TILE_VECTORS)


cdef void any_tile(
    const Product* p, int64_t row, int64_t rows, int64_t column, const real* b, Lookahead* ahead
) noexcept nogil:
    if rows > SHORT_ROWS:
        tile_of_height(p, row, rows, column, b, ahead, TILE_ROWS)
    else:
        tile_of_height(p, row, rows, column, b, ahead, SHORT_ROWS)


cdef inline Product block_of(
    const Product* whole, int64_t row, int64_t rows, int64_t column, int64_t columns
) noexcept nogil:
    """A block of the output, with its addend and its mask. The factors go beside it."""
    cdef Product p = whole[0]
    p.rows, p.columns, p.out = rows, columns, submatrix(p.out, row, column)
    p.addend, p.mask = submatrix(p.addend, row, column), submatrix(p.mask, row, column)
    return p


cdef inline Product for_depth(const Product* whole, int64_t k, int64_t depth) noexcept nogil:
    """The first part of the depth takes the addend, and the last one the relu and the mask."""
    cdef Product p = whole[0]
    p.depth = min(depth, whole.depth - k)
    if k:
        p.addend = p.out
    if k + depth < whole.depth:
        p.relu, p.mask = False, matrix(NULL, 0, 0)
    return p


cdef void finish(const Product* p, const real* sums, int64_t step) noexcept nogil:
    """Write sums to an output of any layout, through the addend, the relu and the mask."""
    cdef vec zero = splat(0), value, gate
    cdef int64_t row, at, count, i
    for row in range(p.rows):
        at = 0
        while at < p.columns:
            count = min(p.columns - at, LANES)
            value = load_some(sums + row * step + at, count)
            if p.addend.data:
                value += read_lanes(element(p.addend, row, at), p.addend.column_step, count)
            if p.relu:
                value = larger(zero, value)
            if p.mask.data:
                gate = read_lanes(element(p.mask, row, at), p.mask.column_step, count)
                value = select(less_equal(gate, zero), zero, value)
            if p.out.column_step == 1:
                store_some(element(p.out, row, at), value, count)
            else:
                for i in range(count):
                    element(p.out, row, at + i)[0] = lane(value, i)
            at += LANES


cdef void staged_tile(
    const Product* p, int64_t row, int64_t rows, int64_t column, const real* b, Lookahead* ahead
) noexcept nogil:
    """For an output that the tile cannot finish in registers."""
    cdef real sums[TILE_ROWS * PANEL]
    cdef Product tile = block_of(p, row, rows, column, min(p.columns - column, PANEL))
    cdef Product bare = bare_product(
        rows, tile.columns, p.depth, submatrix(p.a, row, 0), p.b, matrix(sums, PANEL, 1)
    )
    count_path("bfloat16 tile: finished in memory")
    any_tile(&bare, 0, rows, 0, b, ahead)
    finish(&tile, sums, PANEL)


cdef inline bint has_dense_rows(Matrix m) noexcept nogil:
    return m.column_step == 1 or m.data == NULL


cdef void multiply_strips(const Product* p, int64_t panel_step, Lookahead* ahead) noexcept nogil:
    """The factors are pairs, which the depth counts, and b has dense rows in each panel.

    Each strip of a stays in L1 while the panels stream past it.
    """
    cdef int64_t row = 0, column, rows, in_registers = 0
    cdef const real* b
    if has_dense_rows(p.out) and has_dense_rows(p.addend) and has_dense_rows(p.mask):
        count_path("bfloat16 tile: finished in registers")
        in_registers = p.columns - (p.columns % PANEL if p.columns % LANES else 0)
    while row < p.rows:
        rows, column, b = p.rows - row, 0, p.b.data
        rows = SHORT_ROWS if TILE_ROWS < rows <= 2 * SHORT_ROWS else min(rows, TILE_ROWS)
        while column < p.columns:
            if column < in_registers:
                any_tile(p, row, rows, column, b, ahead)
            else:
                staged_tile(p, row, rows, column, b, ahead)
            column, b = column + PANEL, b + panel_step
        row += rows


cdef inline int64_t depth_block(int64_t depth) noexcept nogil:
    """The depth is cut evenly, so that no part is too shallow to pay for its stores."""
    return round_up(ceil_div(depth, ceil_div(depth, TILE_DEPTH)), 32) if depth else 32


cdef inline int64_t even_block(int64_t total, int64_t most, int64_t unit) noexcept nogil:
    """The size of the fewest equal blocks of whole units, none above `most`, that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most // unit * unit)), unit)


cdef inline Lookahead rows_ahead(Factor a, int64_t rows, int64_t depth) noexcept nogil:
    if rows > 0 and is_dense(&a, a.depth_step):
        return look_ahead(a.data, rows, depth * a.depth_step, a.line_step)
    if rows > 0 and is_dense(&a, a.line_step):
        return look_ahead(a.data, depth, rows * a.line_step, a.depth_step)
    return look_ahead(NULL, 0, 0, 0)


cdef void multiply_block(
    const Product* p, Factor a, Factor b, Pairs packed_a, int64_t group_step, bint packs_a,
    real* scratch,
) noexcept nogil:
    """One block of b, by a group of rows at a time. Their pairs lie `group_step` apart."""
    cdef int64_t pairs = ceil_div(p.depth, 2), width = min(round_up(p.columns, LANES), PANEL)
    cdef int64_t row = 0, rest
    cdef Pairs packed_b = Pairs(scratch, 1, width, round_up(pairs, LANES) * width)
    cdef Lookahead ahead
    cdef Product group
    pack(packed_b, b, p.columns, p.depth)
    while row < p.rows:
        group = block_of(p, row, min(A_ROWS, p.rows - row), 0, p.columns)
        group.a = matrix(packed_a.data, packed_a.line_step, packed_a.pair_step)
        group.b, group.depth = matrix(packed_b.data, width, 1), pairs
        rest = min(p.rows - row - A_ROWS, A_ROWS)
        if packs_a:
            pack(packed_a, from_place(a, row, 0), group.rows, p.depth)
            ahead = rows_ahead(from_place(a, row + A_ROWS, 0), rest, p.depth)
        else:
            ahead = look_ahead(packed_a.data + group_step, rest > 0, group_step * sizeof(real), 0)
        multiply_strips(&group, packed_b.panel_step, &ahead)
        row, packed_a.data = row + A_ROWS, packed_a.data + group_step


cdef void multiply_within(
    const Product* whole, Factor a, Factor b, char* scratch, int64_t scratch_bytes
) noexcept nogil:
    """Where b has several blocks of columns, a is packed for the first, and kept for the rest."""
    cdef int64_t step = depth_block(whole.depth), across, down, band, column, row, k
    cdef int64_t width = even_block(whole.columns, min(B_BYTES // (2 * step), WIDEST_BLOCK), PANEL)
    cdef int64_t line_step = (step // 32 | 1) * 16  # an odd number of cache lines
    cdef int64_t group_step = 0, height = whole.rows
    cdef Pairs packed_a = Pairs(<real*>(scratch + <int>B_BYTES), line_step, 1, PANEL * line_step)
    cdef Product part, block
    if is_dense(&a, a.line_step) and (step <= SHALLOW or whole.columns <= NARROW):
        count_path("bfloat16 product: a packed by columns")
        packed_a.line_step, packed_a.pair_step, packed_a.panel_step = 1, A_ROWS, PANEL
    if width < whole.columns:
        count_path("bfloat16 product: packed a kept")
        group_step = A_ROWS * line_step
        height = even_block(height, (scratch_bytes - B_BYTES) // (4 * line_step), A_ROWS)
    for band in range(ceil_div(whole.rows, height)):
        for down in range(max(ceil_div(whole.depth, step), 1)):
            row, k = band * height, down * step
            part = for_depth(whole, k, step)
            if k:
                count_path("bfloat16 product: depth in blocks")
            for across in range(ceil_div(whole.columns, width)):
                column = across * width
                block = block_of(
                    &part, row, min(height, whole.rows - row), column,
                    min(width, whole.columns - column),
                )
                multiply_block(
                    &block, from_place(a, row, k), from_place(b, column, k), packed_a, group_step,
                    across == 0 or not group_step, <real*>scratch,
                )


cdef void multiply_rounded(const Product* p, Factor a, Factor b, char* scratch) noexcept nogil:
    multiply_within(p, a, b, scratch, SCRATCH_BYTES)
