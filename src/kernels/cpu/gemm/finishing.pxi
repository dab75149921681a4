# Parts of a product, and taking sums from scratch space to an output of any layout.
# Needs simd/matrices.pxi.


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


cdef inline void finish_lanes(
    const Product* p, int64_t row, int64_t column, vec value, int64_t count
) noexcept nogil:
    cdef real* out = place_of(p.out, row, column)
    cdef vec zero = splat(0)
    cdef int64_t i
    if p.addend.data:
        value += read_row(p.addend, row, column, count)
    if p.relu:
        value = larger(zero, value)
    if p.mask.data:
        value = select(less_equal(read_row(p.mask, row, column, count), zero), zero, value)
    if p.out.column_step == 1:
        store_any(out, value, count, p.out.bf16)
        return
    for i in range(count):
        store_any(
            advanced(out, i * p.out.column_step, p.out.bf16), splat(lane(value, i)), 1, p.out.bf16
        )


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
    cdef real staged[LANES * TRANSPOSED_COLUMNS]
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
    if p.rows > TRANSPOSED_COLUMNS:
        count_path("finishing: transposed in blocks")
    whole = flipped(p)
    while row < whole.rows:
        column = 0
        while column < whole.columns:
            piece = part_of(&whole, row, LANES, column, TRANSPOSED_COLUMNS)
            part = submatrix(source, row, column)
            if p.addend.data or p.mask.data or p.relu or is_bfloat16(p.out):
                copy_block(staged, TRANSPOSED_COLUMNS, &part, piece.rows, piece.columns)
                finish_rows(&piece, staged, TRANSPOSED_COLUMNS)
            else:
                copy_block(piece.out.data, piece.out.row_step, &part, piece.rows, piece.columns)
            column += TRANSPOSED_COLUMNS
        row += LANES
