# The bfloat16 tile on one thread. Both operands are rounded as they are packed, into pairs along
# the depth, and the sums are float32.

cdef extern from "simd/matrix.h" nogil:
    enum:
        TILE_VECTORS "HG_TILE_VECTORS"
        PANEL "HG_PANEL"

cdef extern from "simd/bfloat16.h" nogil:
    enum:
        HAS_BFLOAT16 "HG_HAS_BFLOAT16"
    vec load_bfloat16 "hg_load_bfloat16"(const void* place)
    vec pair_along "hg_pair_along"(vec low, vec high)
    vec pair_across "hg_pair_across"(vec first, vec second)
    vec splat_pair "hg_splat_pair"(const real* place)
    vec dot_pairs "hg_dot_pairs"(vec a, vec b, vec sums)

cdef enum:
    TILE_ROWS = 6
    TILE_DEPTH = 1024  # summed in registers at a time (bits). Six such rows fill 12 kB of L1
    A_STEP = TILE_DEPTH // 2 + 16  # pairs between rows of packed a, to spread them over L1
    A_ROWS = 48  # packed at a time: a multiple of the tile's rows and of every vector's lanes
    B_BYTES = 524288  # of packed b: half of the L2 of the processors that have the instruction
    WIDEST_BLOCK = 1024  # columns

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


cdef inline void pair_square(
    real* target, int64_t step, const Factor* source, bint along, bint turn, bint narrow
) noexcept nogil:
    """LANES lines by LANES pairs, from a source that is dense along the lines or across them."""
    cdef vec square[LANES]
    cdef const char* place = source.data
    cdef int64_t by = source.line_step if along else source.depth_step
    cdef int i
    for i in range(LANES):
        if along:
            square[i] = pair_along(
                read_whole(place, narrow), read_whole(place + LANES * (2 if narrow else 4), narrow)
            )
            place += by
        else:
            square[i] = pair_across(read_whole(place, narrow), read_whole(place + by, narrow))
            place += 2 * by
    if turn:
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


cdef inline void pack_as(
    real* target, const Factor* source, int64_t lines, int64_t depth, bint is_a, bint along,
    bint narrow,
) noexcept nogil:
    """Go square by square, in the order that the source lies in."""
    cdef int64_t downs = ceil_div(depth, 2 * LANES), acrosses = ceil_div(lines, LANES)
    cdef int64_t step = A_STEP if is_a else PANEL, outer, inner, line, k
    cdef bint dense = is_dense(source, source.depth_step if along else source.line_step)
    cdef Factor part
    cdef real* place
    for outer in range(acrosses if along else downs):
        for inner in range(downs if along else acrosses):
            line, k = (outer if along else inner) * LANES, (inner if along else outer) * 2 * LANES
            part = from_place(source[0], line, k)
            if is_a:
                place = target + line * A_STEP + k // 2
            else:
                place = target + (line // PANEL * downs * LANES + k // 2) * PANEL + line % PANEL
            if dense and line + LANES <= lines and k + 2 * LANES <= depth:
                pair_square(place, step, &part, along, along != is_a, narrow)
            else:
                pair_edge(place, step, &part, lines - line, depth - k, along, along != is_a)


cdef inline void pack(
    real* target, Factor source, int64_t lines, int64_t depth, bint is_a
) noexcept nogil:
    """Rows of pairs for a. For b, panels that hold a row of pairs for each step of the tile."""
    cdef bint along = is_dense(&source, source.depth_step)
    along |= not is_dense(&source, source.line_step)
    count_path("bfloat16 packing: along the depth" if along else "bfloat16 packing: across it")
    if along and source.narrow:
        pack_as(target, &source, lines, depth, is_a, True, True)
    elif along:
        pack_as(target, &source, lines, depth, is_a, True, False)
    elif source.narrow:
        pack_as(target, &source, lines, depth, is_a, False, True)
    else:
        pack_as(target, &source, lines, depth, is_a, False, False)


cdef void pack_a(real* target, Factor source, int64_t rows, int64_t depth) noexcept nogil:
    cdef int64_t row, k
    pack(target, source, rows, depth, True)
    for row in range(round_up(rows, LANES), round_up(rows, TILE_ROWS)):
        for k in range(ceil_div(depth, 2)):
            target[row * A_STEP + k] = 0


cdef void pack_b(real* target, Factor source, int64_t columns, int64_t depth) noexcept nogil:
    pack(target, source, columns, depth, False)


cdef inline void multiply_tile(
    Matrix out, Matrix addend, const real* a, const real* b, int64_t b_step, int64_t pairs,
    int vectors,
) noexcept nogil:
    """Six whole rows, where the output and any addend have dense rows."""
    cdef vec sums[TILE_ROWS * TILE_VECTORS]
    cdef vec line[TILE_VECTORS]
    cdef vec factor
    cdef int r, v
    for r in range(TILE_ROWS):
        for v in range(vectors):
            sums[r * vectors + v] = splat(0)
            prefetch(out.data + r * out.row_step + v * LANES)
    while pairs:
        for v in range(vectors):
            line[v] = load(b + v * LANES)
        for r in range(TILE_ROWS):
            factor = splat_pair(a + r * A_STEP)
            for v in range(vectors):
                sums[r * vectors + v] = dot_pairs(factor, line[v], sums[r * vectors + v])
        a, b, pairs = a + 1, b + b_step, pairs - 1
    if addend.data:
        for r in range(TILE_ROWS):
            for v in range(vectors):
                sums[r * vectors + v] += load(addend.data + r * addend.row_step + v * LANES)
    for r in range(TILE_ROWS):
        for v in range(vectors):
            store(out.data + r * out.row_step + v * LANES, sums[r * vectors + v])


cdef void tile_of_width(
    const Matrix* out, const Matrix* addend, const real* a, const real* b, int64_t b_step,
    int64_t pairs, int64_t columns,
) noexcept nogil:
    if columns <= LANES:
        multiply_tile(out[0], addend[0], a, b, b_step, pairs, 1)
    elif columns <= 2 * LANES or TILE_VECTORS == 2:
        multiply_tile(out[0], addend[0], a, b, b_step, pairs, 2)
    elif columns <= 3 * LANES:
        multiply_tile(out[0], addend[0], a, b, b_step, pairs, TILE_VECTORS - 1)
    else:
        multiply_tile(out[0], addend[0], a, b, b_step, pairs, TILE_VECTORS)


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


cdef void multiply_strips(const Product* p, const real* a, const real* b) noexcept nogil:
    """Each strip of a stays in L1 while the panels of b stream past it."""
    cdef real sums[TILE_ROWS * PANEL]
    cdef Matrix spare = matrix(sums, PANEL, 1), absent = matrix(NULL, 0, 0)
    cdef int64_t pairs = ceil_div(p.depth, 2), panel_size = round_up(pairs, LANES) * PANEL
    cdef int64_t strip, panel, row, column
    cdef bint direct = p.out.column_step == 1 and not (p.relu or p.mask.data) and (
        p.addend.data == NULL or p.addend.column_step == 1
    )
    cdef Product tile
    for strip in range(ceil_div(p.rows, TILE_ROWS)):
        for panel in range(ceil_div(p.columns, PANEL)):
            row, column = strip * TILE_ROWS, panel * PANEL
            tile = block_of(
                p, row, min(p.rows - row, TILE_ROWS), column, min(p.columns - column, PANEL)
            )
            left, right = a + row * A_STEP, b + panel * panel_size
            if direct and tile.rows == TILE_ROWS and tile.columns % LANES == 0:
                count_path("bfloat16 tile: stored from registers")
                tile_of_width(&tile.out, &tile.addend, left, right, PANEL, pairs, tile.columns)
            else:
                count_path("bfloat16 tile: finished in memory")
                tile_of_width(&spare, &absent, left, right, PANEL, pairs, tile.columns)
                finish(&tile, sums, PANEL)


cdef inline int64_t depth_block(int64_t depth) noexcept nogil:
    """The depth is cut evenly, so that no part is too shallow to pay for its stores."""
    return round_up(ceil_div(depth, ceil_div(depth, TILE_DEPTH)), 32) if depth else 32


cdef inline int64_t widest_block(int64_t depth) noexcept nogil:
    return min(B_BYTES // (2 * depth_block(depth)) // PANEL * PANEL, WIDEST_BLOCK)


cdef void multiply_rounded(const Product* whole, Factor a, Factor b, char* scratch) noexcept nogil:
    cdef real* packed_b = <real*>scratch
    cdef real* packed_a = <real*>(scratch + <int>B_BYTES)
    cdef int64_t step = depth_block(whole.depth), width = widest_block(whole.depth)
    cdef int64_t across, down, group, column, columns, k, row
    cdef Product part, block
    for across in range(ceil_div(whole.columns, width)):
        column = across * width
        columns = min(width, whole.columns - column)
        for down in range(max(ceil_div(whole.depth, step), 1)):
            k = down * step
            part = for_depth(whole, k, step)
            if k:
                count_path("bfloat16 tile: depth in blocks")
            pack_b(packed_b, from_place(b, column, k), columns, part.depth)
            for group in range(ceil_div(whole.rows, A_ROWS)):
                row = group * A_ROWS
                block = block_of(&part, row, min(A_ROWS, whole.rows - row), column, columns)
                pack_a(packed_a, from_place(a, row, k), block.rows, part.depth)
                multiply_strips(&block, packed_a, packed_b)
