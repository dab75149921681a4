# A product on one thread: choosing its method, and the loops over its blocks.

# Places in the scratch space. Packed b comes first.
cdef enum:
    PACKED_A = 1048576
    SKIPPED = 1310720  # tiles leave the second half of that space free, for `Method.skipped`
    SUMS = 1572864
    SUMS_BYTES = 524288

cdef enum:
    OUTER = 0
    DOTS = 1
    STREAMED = 2  # one or two rows

cdef enum:
    THIN_DEPTH = 16  # see `multiply_thin`

# Chosen from the whole product, so that its bits do not depend on how it is shared out.
cdef struct Method:
    bint flip  # work on the transpose
    int kind
    int64_t depth_block
    int64_t block_columns
    const real* packed_b  # panels over the whole depth, if the tasks share them
    bint fetches_b  # a block ahead, for a few rows by a b that is not in any cache
    const char* skipped  # if not NULL, a flag for each step of the depth that adds nothing

cdef int64_t l2_bytes = cache_sizes()[1]


cdef inline int64_t columns_in_cache(int64_t depth) noexcept nogil:
    """How many columns of b, packed, leave room in L2 for what streams past them."""
    cdef int64_t room = min(l2_bytes * L2_SIXTEENTHS // 16, PACKED_A)
    return max(room // (depth * PANEL * <int64_t>sizeof(real)), 1) * PANEL


cdef inline double packing_cycles(Matrix m, int64_t rows, int64_t columns) noexcept nogil:
    """What it takes to make a matrix's rows dense."""
    if m.column_step == 1 or columns == 1:
        return 0
    if m.column_step == 2 and columns >= LANES:
        return COPY_VECTOR_CYCLES * rows * columns / LANES
    if m.row_step == 1:
        return min(
            COPY_ELEMENT_CYCLES * rows * columns,
            TRANSPOSE_VECTOR_CYCLES * round_up(rows, LANES) * ceil_div(columns, LANES),
        )
    return COPY_ELEMENT_CYCLES * rows * columns


cdef double outer_cycles(const Product* p) noexcept nogil:
    cdef int64_t vectors = ceil_div(p.columns, LANES), panels = ceil_div(p.columns, PANEL)
    cdef double step = max(
        FMA_CYCLES * p.rows * vectors, FMA_LATENCY * ceil_div(p.rows, TILE_ROWS) * panels
    )
    cdef double cycles = step * p.depth + p.rows * vectors + packing_cycles(p.b, p.depth, p.columns)
    if magnitude(p.a.column_step) > LANES:
        cycles += STRIDED_A_CYCLES * p.rows * p.depth
    if p.out.column_step != 1 and p.columns > 1:
        cycles += SCRATCH_SUMS_CYCLES + STRIDED_OUT_CYCLES * p.rows * p.columns
    return cycles


cdef double dot_cycles(const Product* p) noexcept nogil:
    cdef double steps = ceil_div(p.depth, LANES) * max(
        DOT_ROW_CYCLES * p.rows, FMA_LATENCY * ceil_div(p.rows, 3)  # a tile of dots is 3 by 4
    )
    return (
        SCRATCH_SUMS_CYCLES + ceil_div(p.columns, 4) * (steps + DOT_FINISH_CYCLES * p.rows)
        + packing_cycles(p.a, p.rows, p.depth) * ceil_div(p.columns, DOT_COLUMNS)
        + packing_cycles(transposed(p.b), p.columns, p.depth)
    )


cdef Method choose_method(const Product* product, int64_t l3_bytes) noexcept nogil:
    cdef Method method = Method(False, OUTER, max(product.depth, 1), PANEL, NULL, False, NULL)
    cdef Product turned = flipped(product)
    cdef const Product* p = product
    cdef double straight = 0, flipping = 1
    cdef int64_t limit = DEPTH_BLOCK
    if p.b.column_step != 1 or p.out.column_step != 1 or p.columns < OBVIOUS_PANELS * PANEL:
        straight, flipping = outer_cycles(p), outer_cycles(&turned)
        if min(p.rows, p.columns) <= DOT_GROUP and (
            dot_cycles(p if p.rows <= p.columns else &turned) < min(straight, flipping)
        ):
            method.kind = DOTS
    method.flip = p.rows > p.columns if method.kind == DOTS else flipping < FLIP_GAIN * straight
    if method.flip:
        p = &turned
    if method.kind == DOTS:
        limit = DOT_BYTES // sizeof(real)
    elif p.rows <= FEW_ROWS and p.b.column_step == 1 and p.columns >= FEW_ROWS_PANELS * PANEL:
        if p.depth * p.columns * sizeof(real) > FEW_ROWS_BYTES:
            count_path("product: few rows by a large b")
            method.kind, limit = STREAMED if p.rows <= STREAMED_ROWS else OUTER, FEW_ROWS_DEPTH
            method.fetches_b = p.depth * p.columns * <int64_t>sizeof(real) > l3_bytes // 2
    elif magnitude(p.a.column_step) > LANES:
        count_path("product: strided a")
        limit = DEPTH_BLOCK // 2  # a is packed again for each block of columns, so keep them wide
    if p.depth > limit:
        count_path("dots: depth in blocks" if method.kind == DOTS else "product: depth in blocks")
        method.depth_block = round_up(ceil_div(p.depth, ceil_div(p.depth, limit)), LANES)
    method.block_columns = columns_in_cache(method.depth_block)
    return method


cdef inline bint reads_in_place(const Product* p, int64_t depth) noexcept nogil:
    """Whether packing b would cost more than it saves."""
    return (p.b.column_step == 1 or p.columns == 1) and (
        p.rows <= FEW_ROWS or magnitude(p.b.row_step) <= PANEL
        or depth * magnitude(p.b.row_step) * sizeof(real) <= (
            REREAD_B_BYTES if p.rows > REREAD_ROWS else IN_PLACE_B_BYTES
        )
    )


cdef void count_tile_paths(const Strip* strip, bint accumulating) noexcept nogil:
    if accumulating:
        count_path("tile: adds to the output")
    if strip.addend.data:
        count_path("tile: addend")
    if strip.relu:
        count_path("tile: relu")
    if strip.mask.data:
        count_path("tile: mask")
    if strip.columns >= PANEL:
        count_path("tile: whole panels")
    if strip.columns % PANEL:
        count_path("tile: wide tail" if strip.columns % PANEL > LANES else "tile: one-vector tail")


cdef void aim_strip(
    Strip* strip, const Product* p, const Span* span, const real* packed_b, char* scratch
) noexcept nogil:
    """Point a strip at the top of the output and at a block of b, packed if that pays."""
    cdef int64_t k = span.first, depth = span.kept
    cdef Matrix b = submatrix(p.b, k, 0), absent = matrix(NULL, 0, 0)
    cdef bint last = k + span.length == p.depth, accumulating = p.addend.data == p.out.data
    cdef int64_t whole = p.columns - p.columns % PANEL
    if packed_b:
        strip.b, strip.b_step, strip.panel_step = packed_b + k * PANEL, PANEL, p.depth * PANEL
        strip.tail, strip.tail_step = strip.b + whole * p.depth, PANEL
    elif not span.skipped and reads_in_place(p, depth):
        count_path("product: b in place, ragged" if p.columns % LANES else "product: b in place")
        strip.b, strip.b_step, strip.panel_step = b.data, b.row_step, PANEL
        strip.tail, strip.tail_step = b.data + whole, b.row_step
        if p.columns % LANES:
            b, strip.tail, strip.tail_step = submatrix(b, 0, whole), <real*>scratch, PANEL
            pack_panels(<real*>scratch, 0, &b, depth, p.columns - whole)
    else:
        count_path("product: b packed")
        strip.b, strip.b_step, strip.panel_step = <real*>scratch, PANEL, depth * PANEL
        strip.tail, strip.tail_step = strip.b + whole * depth, PANEL
        pack_kept_panels(<real*>scratch, b, span, p.columns)
    strip.columns, strip.out = p.columns, p.out
    strip.adding, strip.relu = k > 0 or accumulating, last and p.relu
    strip.addend = p.addend if last and not accumulating else absent
    strip.mask = p.mask if last else absent
    if counting:
        count_tile_paths(strip, accumulating)


cdef inline void look_ahead(
    Lookahead* ahead, Matrix m, int64_t rows, int64_t columns, int64_t tiles
) noexcept nogil:
    """Fetch a block with dense rows, in the course of so many tiles."""
    cdef int64_t skew = <size_t>m.data % LINE_BYTES
    ahead.run, ahead.runs, ahead.at = <char*>m.data - skew, rows, 0
    ahead.run_bytes = columns * <int64_t>sizeof(real) + skew
    ahead.run_step = m.row_step * <int64_t>sizeof(real)
    ahead.lines_per_tile = ceil_div(rows * ceil_div(ahead.run_bytes, LINE_BYTES), tiles)


cdef inline void multiply_thin(
    const Strip* strip, Matrix a, int64_t rows, int64_t depth, int vectors
) noexcept nogil:
    """The sums of tiles, in their order, for tiles so small that starting them would cost more."""
    cdef Matrix out = strip.out
    cdef const real* b = strip.tail
    cdef int64_t b_step = strip.tail_step, lanes = strip.columns - (vectors - 1) * LANES
    cdef int64_t row = 0, k
    cdef vec sums[4][2]
    cdef int r, v
    while row < rows:
        row = min(row, rows - 4)  # the last four may overlap those before
        for r in range(4):
            sums[r][0] = sums[r][1] = splat(0)
        for k in range(depth):
            for r in range(4):
                for v in range(vectors):
                    sums[r][v] = fma(
                        splat(element(a, row + r, k)[0]), load(b + k * b_step + v * LANES),
                        sums[r][v],
                    )
        for r in range(4):
            if vectors == 2:
                store(element(out, row + r, 0), sums[r][0])
            store_first(
                element(out, row + r, 0) + (vectors - 1) * LANES, sums[r][vectors - 1], lanes
            )
        row += 4


cdef inline bint is_thin(const Strip* strip, int64_t rows, int64_t depth) noexcept nogil:
    return (
        depth <= THIN_DEPTH and rows >= 4 and strip.columns < PANEL and strip.columns <= 2 * LANES
        and not (strip.adding or strip.relu or strip.addend.data or strip.mask.data)
    )


cdef void multiply_rows(
    Strip* strip, const Product* p, const Span* span, bint fetches_b, char* scratch
) noexcept nogil:
    cdef int64_t k = span.first, depth = span.kept
    cdef Matrix a = submatrix(p.a, 0, k)
    cdef bint packs = span.skipped != NULL or (
        magnitude(a.column_step) > LANES and p.rows > 1
        and depth * magnitude(a.column_step) * sizeof(real) > IN_PLACE_A_BYTES
    )
    cdef bint skips_rows = not packs and can_skip_rows(p), b_is_finite = False
    cdef int64_t row = 0, end, height, start = 0, zeros, r
    cdef int64_t panels = ceil_div(p.columns, PANEL)
    # A narrow or shallow strip is over before what it asks for could come from memory.
    cdef int64_t lead = TILE_ROWS * (STRIPS_AHEAD if p.columns * depth < SHORT_STRIP else 1)
    cdef bint fetches_a = p.rows * p.depth * sizeof(real) > FETCHED_BYTES
    cdef Lookahead ahead
    cdef real* packed
    ahead.runs = 0
    if fetches_b and k + depth < p.depth:
        count_path("product: next rows of b fetched ahead")
        look_ahead(
            &ahead, submatrix(p.b, k + depth, 0), min(depth, p.depth - k - depth), p.columns,
            panels * ceil_div(p.rows, TILE_ROWS),
        )
    strip.run_offsets, strip.runs = &start, 1
    strip.a_step = TILE_ROWS if packs else a.column_step
    while row < p.rows:
        end = row + ROW_GROUP if packs and p.rows - row > ROW_GROUP + TILE_ROWS else p.rows
        packed = <real*>(scratch + <int>PACKED_A)
        if packs:
            count_path("product: a packed in groups" if row else "product: a packed")
            pack_kept_strips(packed, submatrix(a, row, 0), span, end - row)
            if fetches_a and a.row_step == 1 and end < p.rows:
                count_path("product: next columns of a fetched ahead")
                look_ahead(
                    &ahead, transposed(submatrix(a, end, 0)), span.length,
                    min(ROW_GROUP, p.rows - end), panels * (ROW_GROUP // TILE_ROWS),
                )
        while row < end:
            height, strip.run_length = strip_height(end - row), depth
            zeros = leading_zero_rows(submatrix(a, row, 0), height, depth) if skips_rows else 0
            if zeros and not b_is_finite:
                skips_rows = b_is_finite = is_finite_block(submatrix(p.b, k, 0), depth, p.columns)
            if zeros and b_is_finite:
                count_path("zeros: rows skipped")
                height, strip.run_length = zeros, 0  # the tiles only finish their sums
            for r in range(TILE_ROWS):
                strip.a[r] = packed + r if packs else element(a, row + r, 0)
            if fetches_a and a.column_step == 1:
                look_ahead(
                    &ahead, submatrix(a, row + lead, 0),
                    max(min(TILE_ROWS, p.rows - row - lead), 0), depth, panels,
                )
            multiply_strip_fetching(strip, height, &ahead if ahead.runs else NULL)
            packed += depth * TILE_ROWS
            row += height


cdef void multiply_outer(const Product* whole, const Method* method, char* scratch) noexcept nogil:
    """For an output, addend and mask with dense rows."""
    cdef int64_t width = whole.columns, column = 0, k
    cdef Product p
    cdef Span span
    cdef Strip strip
    cdef const real* packed_b = NULL
    if width > method.block_columns:
        count_path("product: columns in blocks")
        width = round_up(ceil_div(width, ceil_div(width, method.block_columns)), PANEL)
    while column < whole.columns:
        p, k = part_of(whole, 0, whole.rows, column, width), 0
        if method.packed_b:
            packed_b = method.packed_b + column * p.depth
        while True:
            span = span_of(k, min(method.depth_block, p.depth - k), method.skipped)
            aim_strip(&strip, &p, &span, packed_b, scratch)
            if span.skipped or not is_thin(&strip, p.rows, span.length):
                multiply_rows(&strip, &p, &span, method.fetches_b, scratch)
            elif p.columns <= LANES:
                count_path("product: thin, one vector")
                multiply_thin(&strip, p.a, p.rows, span.length, 1)
            else:
                count_path("product: thin, two vectors")
                multiply_thin(&strip, p.a, p.rows, span.length, 2)
            k += span.length
            if k == p.depth:
                break
        column += width


cdef inline Matrix with_dense_rows(
    Matrix m, int64_t rows, int64_t columns, char* space
) noexcept nogil:
    cdef int64_t step = round_up(columns, LANES) + LANES
    if m.column_step == 1 or columns == 1:
        return m
    count_path("dots: operand packed")
    copy_block(<real*>space, step, &m, rows, columns)
    return matrix(<real*>space, step, 1)


cdef void multiply_dots(const Product* p, const Method* method, char* scratch) noexcept nogil:
    """For at most DOT_GROUP rows, into an output whose rows have room for three more columns."""
    cdef int64_t k = 0, depth, first, count, column, row, c
    cdef const real* columns[4]
    cdef Matrix a, b, out, left
    count_path(
        "dots: 1 row" if p.rows == 1 else "dots: rows in twos" if p.rows == 2 or p.rows == 4
        else "dots: rows in threes"
    )
    while k < max(p.depth, 1):
        depth, first = min(method.depth_block, p.depth - k), 0
        a = with_dense_rows(submatrix(p.a, 0, k), p.rows, depth, scratch + <int>PACKED_A)
        while first < p.columns:
            count, column = min(p.columns - first, 16), 0
            b = with_dense_rows(transposed(submatrix(p.b, k, first)), count, depth, scratch)
            while column < count:
                for c in range(4):
                    columns[c] = b.data + min(column + c, count - 1) * b.row_step
                row = 0
                while row < p.rows:
                    out, left = submatrix(p.out, row, first + column), submatrix(a, row, 0)
                    if p.rows - row == 1:
                        dot_tile(out, left, columns, depth, 1, k > 0)
                        row += 1
                    elif p.rows - row == 2 or p.rows - row == 4:
                        dot_tile(out, left, columns, depth, 2, k > 0)
                        row += 2
                    else:
                        dot_tile(out, left, columns, depth, 3, k > 0)
                        row += 3
                column += 4
            first += count
        k += method.depth_block


cdef void multiply_streamed(const Product* p) noexcept nogil:
    """Into padded rows. Blocks of the depth are summed in the two rows below them."""
    cdef int64_t size = p.rows * p.out.row_step, k = 0, end, i
    cdef Product block = p[0]
    count_path("streamed: 1 row" if p.rows == 1 else "streamed: 2 rows")
    if p.depth > DEPTH_BLOCK:
        count_path("streamed: depth in blocks")
    block.out = submatrix(p.out, 2, 0)
    for i in range(size):
        p.out.data[i] = block.out.data[i] = 0
    while k < p.depth:
        end = min(k + DEPTH_BLOCK, p.depth)
        while k + 4 <= end and p.rows == 1:
            stream_rows(&block, k, 1, 4)
            k += 4
        while k + 4 <= end and p.rows == 2:
            stream_rows(&block, k, 2, 4)
            k += 4
        while k < end:
            if p.rows == 1:
                stream_rows(&block, k, 1, 1)
            else:
                stream_rows(&block, k, 2, 1)
            k += 1
        for i in range(size):
            p.out.data[i] += block.out.data[i]
            block.out.data[i] = 0


cdef inline bint has_dense_rows(Matrix m) noexcept nogil:
    """The same for every share of a product, even one column wide, since it orders the sums."""
    return m.column_step == 1 or m.data == NULL


cdef inline bint has_dense_results(const Product* p) noexcept nogil:
    """Whether tiles can finish their sums themselves."""
    return has_dense_rows(p.out) and has_dense_rows(p.addend) and has_dense_rows(p.mask)


cdef void multiply_by(const Product* p, const Method* method, char* scratch) noexcept nogil:
    """Run a product that has been flipped already if its method says so."""
    if method.kind == OUTER and has_dense_results(p):
        multiply_outer(p, method, scratch)
        return
    cdef real* sums = <real*>(scratch + <int>SUMS)
    cdef int64_t width = min(p.columns, DOT_COLUMNS if p.rows <= DOT_GROUP else SUMS_COLUMNS)
    cdef int64_t step = round_up(width, LANES) + max(LANES, 4)
    cdef int64_t height = SUMS_BYTES // (step * sizeof(real)), row = 0, column
    cdef Product piece, bare
    if method.kind == OUTER:
        count_path("product: sums staged for a strided output")
    if p.rows > height:
        count_path("product: staged sums in blocks of rows")
    if p.columns > width:
        count_path("product: staged sums in blocks of columns")
    while row < p.rows:
        column = 0
        while column < p.columns:
            piece = part_of(p, row, height, column, width)
            bare = bare_product(
                piece.rows, piece.columns, p.depth, piece.a, piece.b, matrix(sums, step, 1)
            )
            if method.kind == DOTS:
                multiply_dots(&bare, method, scratch)
            elif method.kind == STREAMED:
                multiply_streamed(&bare)
            else:
                multiply_outer(&bare, method, scratch)
            finish_block(&piece, sums, step)
            column += width
        row += height


cdef void multiply(const Product* product, char* scratch) noexcept nogil:
    """By outer products, for a caller that has laid its operands out to suit them."""
    cdef Method method = Method(
        False, OUTER, min(max(product.depth, 1), DEPTH_BLOCK), 4 * PANEL, NULL, False, NULL
    )
    multiply_by(product, &method, scratch)
