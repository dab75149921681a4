# A product on one thread: the loops over its blocks, and their packing.
# Needs methods.pxi, few_rows.pxi and zeros.pxi.

cdef enum:
    THIN_DEPTH = 16  # see `multiply_thin`


cdef void count_tile_paths(const Strip* strip, int64_t nr, bint accumulating) noexcept nogil:
    cdef int64_t tail = strip.p.columns % nr
    if accumulating:
        count_path("tile: adds to the output")
    if strip.p.addend.data:
        count_path("tile: addend")
    if strip.p.relu:
        count_path("tile: relu")
    if strip.p.mask.data:
        count_path("tile: mask")
    if strip.p.columns >= nr:
        count_path("tile: whole panels")
    if tail:
        count_path("tile: wide tail" if tail > LANES else "tile: one-vector tail")


cdef inline Panels panels_for(
    const Microkernel* kernel, const Product* p, const Span* span, char* scratch
) noexcept nogil:
    """A block of b, packed if that pays."""
    cdef Matrix b = submatrix(p.b, span.first, 0)
    cdef int64_t whole = p.columns & -kernel.nr
    cdef Packed packed = packed_at(kernel, scratch, span.kept, p.columns)
    if span.skipped or not reads_b_in_place(kernel, p, span.kept):
        count_path("product: b packed")
        pack_kept_steps(kernel, span, b, p.columns, NULL, &packed)
        return panels_of(&packed, 0, p.columns)
    count_path("product: b in place, ragged" if p.columns % LANES else "product: b in place")
    cdef Panels panels = Panels(
        <char*>b.data, b.row_step, kernel.nr * sizeof(real), <char*>(b.data + whole), b.row_step
    )
    if p.columns % LANES:
        b, packed.columns = submatrix(b, 0, whole), packed.columns - whole
        kernel.pack_b(&packed, 0, 0, &b, span.kept, p.columns - whole)
        panels.tail, panels.tail_step = scratch, packed.columns
    return panels


cdef inline void aim_strip(Strip* strip, const Product* p, const Span* span) noexcept nogil:
    """At the top of the output. Only the last block of the depth finishes the sums."""
    cdef bint last = span.first + span.length == p.depth, accumulating = p.addend.data == p.out.data
    strip.p, strip.starts = part_of(p, 0, p.rows, 0, p.columns), NULL
    strip.adding = span.first > 0 or (accumulating and not is_bfloat16(p.out))
    if not last or (accumulating and strip.adding):
        strip.p.addend = matrix(NULL, 0, 0)
    if not last:
        strip.p.mask, strip.p.relu = matrix(NULL, 0, 0), False


cdef inline void look_ahead(
    Lookahead* ahead, Matrix m, int64_t rows, int64_t columns, int64_t tiles
) noexcept nogil:
    """Fetch a block with dense rows, in the course of so many tiles."""
    cdef int64_t skew = <size_t>m.data % LINE_BYTES
    ahead.run, ahead.runs, ahead.at = <char*>m.data - skew, max(rows, 0), 0
    ahead.run_bytes, ahead.run_step = columns * item_bytes(m) + skew, m.row_step * item_bytes(m)
    ahead.lines_per_tile = ceil_div(ahead.runs * ceil_div(ahead.run_bytes, LINE_BYTES), tiles)


cdef inline void multiply_thin(
    const Strip* strip, Matrix a, int64_t rows, int64_t depth, int vectors
) noexcept nogil:
    """The sums of tiles, in their order, for tiles so small that starting them would cost more."""
    cdef Matrix out = strip.p.out
    cdef const real* b = <real*>strip.b.tail
    cdef int64_t b_step = strip.b.tail_step, lanes = strip.p.columns - (vectors - 1) * LANES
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


cdef inline bint is_thin(const Microkernel* kernel, const Strip* strip) noexcept nogil:
    cdef const Product* p = &strip.p
    return (
        p.depth <= THIN_DEPTH and p.rows >= 4 and p.columns < kernel.nr and p.columns <= 2 * LANES
        and kernel.in_place == ANYTHING and not (p.a.bf16 or p.out.bf16)
        and not (strip.adding or p.relu or p.addend.data or p.mask.data)
    )


cdef void multiply_rows(
    Strip* strip, const Product* p, const Span* span, const Method* method, char* scratch
) noexcept nogil:
    """Every row of a, a strip at a time, by the block of b that the strip is aimed at."""
    cdef const Microkernel* kernel = method.kernel
    cdef int64_t k = span.first, depth = span.kept, mr = kernel.mr, group = kernel.row_block
    cdef int64_t row = 0, end, height, zeros, tiles, panels = ceil_div(p.columns, kernel.nr)
    cdef Matrix a = submatrix(p.a, 0, k)
    cdef bint packs, b_is_finite = False, fetches_a = p.rows * p.depth > FETCHED_ELEMENTS
    cdef bint skips_rows = kernel.in_place == ANYTHING and not span.skipped and can_skip_rows(p)
    # A narrow or shallow strip is over before what it asks for could come from memory.
    cdef int64_t lead = mr * (STRIPS_AHEAD if p.columns * depth < SHORT_STRIP else 1)
    cdef Lookahead ahead
    cdef PackedRows packed
    ahead.runs = 0
    if method.fetches_b and k + depth < p.depth:
        count_path("product: next rows of b fetched ahead")
        look_ahead(
            &ahead, submatrix(p.b, k + depth, 0), min(depth, p.depth - k - depth), p.columns,
            panels * ceil_div(p.rows, mr),
        )
    while row < p.rows:
        end = row + group if p.rows - row > group + mr else p.rows
        packs = span.skipped or not reads_a_in_place(kernel, a, end - row, depth)
        packed.rows, packed.strip_bytes = submatrix(a, row, 0), 0
        if packs:
            count_path("product: a packed in groups" if row else "product: a packed")
            packed.rows.data = <real*>(scratch + <int>PACKED_A)
            packed.depth, packed.columns = depth, p.columns
            pack_kept_steps(kernel, span, submatrix(a, row, 0), end - row, &packed, NULL)
        if packs and fetches_a and end < p.rows:
            count_path("product: next rows of a fetched ahead")
            height, tiles = min(group, p.rows - end), panels * (group // mr)
            if a.row_step == 1:
                look_ahead(&ahead, transposed(submatrix(a, end, 0)), span.length, height, tiles)
            elif a.column_step == 1:
                look_ahead(&ahead, submatrix(a, end, 0), height, span.length, tiles)
        strip.p.a, strip.p.depth = submatrix(packed.rows, 0, 0), depth
        while row < end:
            height = strip_height(kernel, end - row)
            if skips_rows:
                zeros = leading_zero_rows(strip.p.a, height, depth)
                if zeros and not b_is_finite:
                    b_is_finite = is_finite_block(submatrix(p.b, k, 0), depth, p.columns)
                    skips_rows, zeros = b_is_finite, zeros * b_is_finite
                if zeros:
                    count_path("zeros: rows skipped")
                # The tiles of zeros only finish their sums.
                height, strip.p.depth = zeros if zeros else height, 0 if zeros else depth
            if fetches_a and a.column_step == 1 and not packs:
                look_ahead(
                    &ahead, submatrix(a, row + lead, 0), min(mr, p.rows - row - lead), depth, panels
                )
            strip.p.rows = height
            kernel.multiply_strip(strip, &ahead if ahead.runs else NULL)
            move_output(&strip.p, height, 0)
            strip.p.a.data = (
                <real*>(<char*>strip.p.a.data + packed.strip_bytes) if packed.strip_bytes
                else place_of(strip.p.a, height, 0)
            )
            row += height


cdef void multiply_tiles(
    const Product* whole, const Method* method, const Packed* b, char* scratch
) noexcept nogil:
    """For an output that the tiles can finish. `b` is the product's, if that is packed."""
    cdef const Microkernel* kernel = method.kernel
    cdef int64_t width = whole.columns, column = 0, k
    cdef Product p
    cdef Packed block
    cdef Span span
    cdef Strip strip
    if width > method.block_columns:
        count_path("product: columns in blocks")
        width = padded(ceil_div(width, ceil_div(width, method.block_columns)), kernel.nr)
    if kernel.enter:
        kernel.enter()
    while column < whole.columns:
        p, k = part_of(whole, 0, whole.rows, column, width), 0
        while True:
            span = span_of(k, min(method.depth_block, p.depth - k), method.skipped)
            aim_strip(&strip, &p, &span)
            if b.data:
                block = packed_from(b[0], 0, column)
                strip.b = panels_of(&block, k, p.columns)
            else:
                strip.b = panels_for(kernel, &p, &span, scratch)
            if counting:
                count_tile_paths(&strip, kernel.nr, p.addend.data == p.out.data)
            if span.skipped or not is_thin(kernel, &strip):
                multiply_rows(&strip, &p, &span, method, scratch)
            elif p.columns <= LANES:
                count_path("product: thin, one vector")
                multiply_thin(&strip, p.a, p.rows, p.depth, 1)
            else:
                count_path("product: thin, two vectors")
                multiply_thin(&strip, p.a, p.rows, p.depth, 2)
            k += span.length
            if k == p.depth:
                break
        column += width
    if kernel.leave:
        kernel.leave()


cdef inline bint has_dense_rows(Matrix m) noexcept nogil:
    """The same for every share of a product, even one column wide, since it orders the sums."""
    return m.column_step == 1 or m.data == NULL


cdef inline bint tiles_can_finish(const Product* p, const Method* method) noexcept nogil:
    """A bfloat16 output cannot hold the sums between blocks of the depth."""
    return (
        has_dense_rows(p.out) and has_dense_rows(p.addend) and has_dense_rows(p.mask)
        and not (is_bfloat16(p.out) and p.depth > method.depth_block)
    )


cdef void multiply_by(
    const Product* p, const Method* method, const Packed* b, char* scratch
) noexcept nogil:
    """Run a product that has been flipped already if its method says so."""
    if method.kind == TILES and tiles_can_finish(p, method):
        multiply_tiles(p, method, b, scratch)
        return
    cdef real* sums = <real*>(scratch + <int>SUMS)
    cdef int64_t most = DOT_COLUMNS if p.rows <= DOT_GROUP else SUMS_COLUMNS
    cdef int64_t width = min(p.columns, STREAMED_COLUMNS if method.kind == STREAMED else most)
    cdef int64_t step = round_up(width, LANES) + max(LANES, 4), mr = method.kernel.mr
    cdef int64_t height = SUMS_BYTES // (step * sizeof(real) * mr) * mr, row = 0, column
    cdef Product piece, bare
    cdef Packed block
    if method.kind == TILES:
        count_path("product: sums staged")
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
                multiply_dots(&bare, method.depth_block, scratch)
            elif method.kind == STREAMED:
                multiply_streamed(&bare)
            else:
                block = packed_from(b[0], 0, column)
                multiply_tiles(&bare, method, &block, scratch)
            finish_block(&piece, sums, step)
            column += width
        row += height


cdef void multiply(
    const Microkernel* kernel, const Product* p, const Packed* b, char* scratch
) noexcept nogil:
    """By tiles, for a caller that has laid its operands out to suit them."""
    # An eighth more keeps a 3x3 window of 64 channels in one block, where b needs no room.
    cdef Method method = by_tiles(kernel, p.depth, kernel.depth_block * (9 if b else 8) // 8)
    method.block_columns = 4 * kernel.nr
    if p.columns > method.block_columns and (b or kernel.in_place != ANYTHING):
        method.block_columns = columns_in_cache(kernel, method.depth_block)
    if p.rows:
        multiply_by(p, &method, b if b else &method.b, scratch)
