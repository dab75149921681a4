# Moving a product's blocks: operands into the order that the tiles read, and finished sums out.


cdef inline Product flipped(const Product* p) noexcept nogil:
    """The same product, as its transpose."""
    cdef Product q = bare_product(
        p.columns, p.rows, p.depth, transposed(p.b), transposed(p.a), transposed(p.out)
    )
    q.addend, q.mask, q.relu = transposed(p.addend), transposed(p.mask), p.relu
    return q


cdef inline Product part_of(
    const Product* p, int64_t row, int64_t rows, int64_t column, int64_t columns
) noexcept nogil:
    """The product that gives a block of the output, cut short at its edges."""
    cdef Product q = bare_product(
        min(rows, p.rows - row), min(columns, p.columns - column), p.depth,
        submatrix(p.a, row, 0), submatrix(p.b, 0, column), submatrix(p.out, row, column),
    )
    q.addend, q.mask = submatrix(p.addend, row, column), submatrix(p.mask, row, column)
    q.relu = p.relu
    return q


cdef void pack_panels(
    real* target, int64_t panel_step, const Matrix* block, int64_t depth, int64_t columns
) noexcept nogil:
    """Copy a block of b into panels, each as wide as a tile and dense."""
    cdef Matrix b = block[0], rest
    cdef int64_t whole = 0, width, k, panel
    cdef const real* source
    cdef real* place
    cdef int v
    if b.column_step == 1 or b.column_step == 2:
        whole = columns // PANEL
    if whole:
        count_path("packing b: dense panels" if b.column_step == 1 else "packing b: every second")
    for k in range(depth if whole else 0):
        source, place = element(b, k, 0), target + k * PANEL
        for panel in range(whole):
            if b.column_step == 1:
                for v in range(TILE_VECTORS):
                    prefetch(source + <int>PACKING_AHEAD * b.row_step + v * LANES)
                    store(place + v * LANES, load(source + v * LANES))
            else:
                for v in range(TILE_VECTORS):
                    store(place + v * LANES, load_alternate(source + 2 * v * LANES))
            source += PANEL * b.column_step
            place += panel_step
    for panel in range(whole, ceil_div(columns, PANEL)):
        rest, width = submatrix(b, 0, panel * PANEL), min(columns - panel * PANEL, PANEL)
        place = target + panel * panel_step
        count_path("packing b: dense tail" if b.column_step == 1 else "packing b: strided")
        if b.column_step == 1:
            for k in range(depth):
                for v in range(ceil_div(width, LANES)):
                    store(
                        place + k * PANEL + v * LANES,
                        load_some(element(rest, k, v * LANES), width - v * LANES),
                    )
            continue
        # Stale bytes in the spare lanes could be subnormal numbers, which are slow.
        for k in range(depth if width % LANES else 0):
            store(place + k * PANEL + width // LANES * LANES, splat(0))
        copy_block(place, PANEL, &rest, depth, width)


cdef void pack_strips(
    real* target, int64_t strip_step, const Matrix* block, int64_t rows, int64_t depth
) noexcept nogil:
    """Copy rows of a into strips, each holding TILE_ROWS values for one depth after another."""
    cdef Matrix a = block[0]
    cdef int64_t whole = 0, row, height, strip, k, r
    if a.row_step == 1:
        while strip_height(rows - whole * TILE_ROWS) == TILE_ROWS:
            whole += 1
    count_path("packing a: dense columns" if whole else "packing a: strided")
    for k in range(depth if whole else 0):
        prefetch(element(a, 0, k + 8))
        prefetch(element(a, whole * TILE_ROWS // 2, k + 8))
        prefetch(element(a, whole * TILE_ROWS - 1, k + 8))
        for strip in range(whole):
            memcpy(
                target + strip * strip_step + k * TILE_ROWS, element(a, strip * TILE_ROWS, k),
                TILE_ROWS * sizeof(real),
            )
    row = whole * TILE_ROWS
    target += whole * strip_step
    while row < rows:
        height = strip_height(rows - row)
        for k in range(depth):
            for r in range(TILE_ROWS):
                target[k * TILE_ROWS + r] = element(a, row + min(r, height - 1), k)[0]
        target += strip_step
        row += height


cdef inline void finish_lanes(
    const Product* p, int64_t row, int64_t column, vec value, int64_t count
) noexcept nogil:
    cdef real* out = element(p.out, row, column)
    cdef real values[LANES]
    cdef vec zero = splat(0), gate
    cdef int64_t i
    if p.addend.data:
        value += read_lanes(element(p.addend, row, column), p.addend.column_step, count)
    if p.relu:
        value = larger(zero, value)
    if p.mask.data:
        gate = read_lanes(element(p.mask, row, column), p.mask.column_step, count)
        value = select(less_equal(gate, zero), zero, value)
    if p.out.column_step == 1:
        store_first(out, value, count)
    else:
        store(values, value)
        for i in range(count):
            out[i * p.out.column_step] = values[i]


cdef void finish_rows(const Product* product, const real* sums, int64_t row_step) noexcept nogil:
    """Take dense rows of a @ b through the addend, relu and mask to the output."""
    cdef Product p = product[0]
    cdef int64_t row, column, rest = p.columns % LANES
    for row in range(p.rows):
        column = 0
        while column + LANES <= p.columns:
            finish_lanes(&p, row, column, load(sums + column), LANES)
            column += LANES
        if rest:
            finish_lanes(&p, row, column, load_first(sums + column, rest), rest)
        sums += row_step


cdef void finish_block(const Product* p, const real* sums, int64_t row_step) noexcept nogil:
    """The same, for an output that may lie in the other order."""
    cdef real turned[LANES * TURNED_COLUMNS]
    cdef Matrix source = matrix(sums, 1, row_step), part
    cdef Product whole, piece
    cdef int64_t row = 0, column
    if p.rows == 1 or p.out.row_step != 1 or (p.out.column_step == 1 and p.columns > 1):
        count_path("finishing: dense rows" if p.out.column_step == 1 else "finishing: strided rows")
        finish_rows(p, sums, row_step)
        return
    count_path(
        "finishing: transposed, with an addend, relu or mask"
        if p.addend.data or p.mask.data or p.relu else "finishing: transposed"
    )
    if p.rows > TURNED_COLUMNS:
        count_path("finishing: transposed in blocks")
    whole = flipped(p)
    while row < whole.rows:
        column = 0
        while column < whole.columns:
            piece = part_of(&whole, row, LANES, column, TURNED_COLUMNS)
            part = submatrix(source, row, column)
            if p.addend.data or p.mask.data or p.relu:
                copy_block(turned, TURNED_COLUMNS, &part, piece.rows, piece.columns)
                finish_rows(&piece, turned, TURNED_COLUMNS)
            else:
                copy_block(piece.out.data, piece.out.row_step, &part, piece.rows, piece.columns)
            column += TURNED_COLUMNS
        row += LANES
