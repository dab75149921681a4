# The methods for a product of so few rows that packing b would cost more than multiplying by it.
# They leave padded rows of sums in scratch space. Needs simd/matrices.pxi.

cdef extern from "simd/matrix.h" nogil:
    void keep_in_register "hg_keep_in_register"(vec value)
    void sum_four "hg_sum_four"(real* place, const vec* vectors, bint adding)


cdef inline void stream_lanes(
    real* out, int64_t out_step, const vec* factors, const real* b, int64_t b_step, int rows,
    int depth, int64_t count, bint bf16,
) noexcept nogil:
    cdef vec sums[2]
    cdef vec line
    cdef int r, k
    for k in range(depth):
        line = load_any(advanced(b, k * b_step, bf16), count, bf16)
        if bf16:
            prefetch(advanced(b, (k + 4) * b_step, bf16))
        for r in range(rows):
            sums[r] = fma(factors[k * rows + r], line, sums[r]) if k else factors[r] * line
    for r in range(rows):
        store(out + r * out_step, load(out + r * out_step) + sums[r])


cdef inline void stream_rows(
    const Product* p, int64_t k, int rows, int depth, bint bf16
) noexcept nogil:
    """Add the part of a few rows of b, each read from end to end, to one or two padded rows."""
    cdef const real* b = place_of(p.b, k, 0)
    cdef real* out = p.out.data
    cdef int64_t step = p.out.row_step, b_step = p.b.row_step, left = p.columns
    cdef vec factors[8]
    cdef int i
    for i in range(rows * depth):
        factors[i] = splat(lane(load_any(place_of(p.a, i % rows, k + i // rows), 1, p.a.bf16), 0))
    while left >= LANES:
        stream_lanes(out, step, factors, b, b_step, rows, depth, LANES, bf16)
        out, b, left = out + LANES, advanced(b, LANES, bf16), left - LANES
    if left:
        stream_lanes(out, step, factors, b, b_step, rows, depth, left, bf16)


cdef inline void stream_block(const Product* p, int64_t k, int64_t end, int rows) noexcept nogil:
    while k + 4 <= end and is_bfloat16(p.b):
        stream_rows(p, k, rows, 4, True)
        k += 4
    while k + 4 <= end:
        stream_rows(p, k, rows, 4, False)
        k += 4
    for k in range(k, end):
        stream_rows(p, k, rows, 1, is_bfloat16(p.b))


cdef void multiply_streamed(const Product* p) noexcept nogil:
    """For one or two rows. Blocks of the depth are summed in the two rows below the output's."""
    cdef int64_t size = p.rows * p.out.row_step, k = 0, i
    cdef Product block = p[0]
    count_path("streamed: 1 row" if p.rows == 1 else "streamed: 2 rows")
    if p.depth > DEPTH_BLOCK:
        count_path("streamed: depth in blocks")
    block.out = submatrix(p.out, 2, 0)
    for i in range(size):
        p.out.data[i] = block.out.data[i] = 0
    while k < p.depth:
        if p.rows == 1:
            stream_block(&block, k, min(k + DEPTH_BLOCK, p.depth), 1)
        else:
            stream_block(&block, k, min(k + DEPTH_BLOCK, p.depth), 2)
        for i in range(size):
            p.out.data[i] += block.out.data[i]
            block.out.data[i] = 0
        k += DEPTH_BLOCK


cdef inline void dot_step(
    vec* sums, const real** a, const real** b, int64_t k, int rows, int64_t lanes, bint bf16
) noexcept nogil:
    cdef vec line[3]
    cdef vec other
    cdef int r, c
    for r in range(rows):
        line[r] = load_some(a[r] + k, lanes)
        keep_in_register(line[r])
    for c in range(4):
        other = load_any(advanced(b[c], k, bf16), lanes, bf16)
        if bf16:
            prefetch(<char*>advanced(b[c], k, bf16) + <int>DOT_BYTES_AHEAD)
        keep_in_register(other)
        for r in range(rows):
            sums[4 * r + c] = fma(line[r], other, sums[4 * r + c])


cdef inline void dot_tile(
    Matrix out, Matrix left, const real** b, int64_t depth, int rows, bint adding, bint bf16
) noexcept nogil:
    """Inner products of up to three dense rows with four dense columns."""
    cdef vec sums[12]
    cdef const real* a[3]
    cdef int64_t k = 0
    cdef int r
    for r in range(4 * rows):
        sums[r] = splat(0)
    for r in range(rows):
        a[r] = left.data + r * left.row_step
    while k + LANES <= depth:
        dot_step(sums, a, b, k, rows, LANES, bf16)
        k += LANES
    if k < depth:
        dot_step(sums, a, b, k, rows, depth - k, bf16)
    for r in range(rows):
        sum_four(out.data + r * out.row_step, &sums[4 * r], adding)


cdef inline void dot_columns(
    Matrix out, Matrix a, const real** b, int64_t rows, int64_t depth, bint adding, bint bf16
) noexcept nogil:
    cdef int64_t height
    while rows:
        if rows == 1:
            dot_tile(out, a, b, depth, 1, adding, bf16)
        elif rows == 2 or rows == 4:
            dot_tile(out, a, b, depth, 2, adding, bf16)
        else:
            dot_tile(out, a, b, depth, 3, adding, bf16)
        height = 2 if rows == 4 else min(rows, 3)
        out.data, a.data, rows = element(out, height, 0), element(a, height, 0), rows - height


cdef void dot_bfloat16_columns(
    const Product* p, Matrix a, int64_t k, int64_t depth
) noexcept nogil:
    """A column from each quarter of b makes four long runs of memory.

    The processor fetches those much faster than four short neighbours.
    """
    cdef int64_t quarter = ceil_div(p.columns, 4), first, row, c
    cdef const real* columns[4]
    cdef real sums[4 * DOT_GROUP]
    count_path("dots: bfloat16 columns")
    for first in range(quarter):
        for c in range(4):
            columns[c] = place_of(p.b, k, min(first + c * quarter, p.columns - 1))
        dot_columns(matrix(sums, 4, 1), a, columns, p.rows, depth, False, True)
        for c in range(4):
            for row in range(p.rows if first + c * quarter < p.columns else 0):
                out = element(p.out, row, first + c * quarter)
                out[0] = out[0] + sums[4 * row + c] if k else sums[4 * row + c]


cdef inline Matrix with_dense_rows(
    Matrix m, int64_t rows, int64_t columns, char* space
) noexcept nogil:
    cdef int64_t step = round_up(columns, LANES) + LANES
    if (m.column_step == 1 or columns == 1) and not is_bfloat16(m):
        return m
    count_path("dots: operand packed")
    widen_block(<real*>space, step, &m, rows, columns)
    return matrix(<real*>space, step, 1)


cdef void multiply_dots(const Product* p, int64_t depth_block, char* scratch) noexcept nogil:
    """For at most DOT_GROUP rows, into an output whose rows have room for three more columns."""
    cdef int64_t k = 0, depth, first, count, column, c
    cdef const real* columns[4]
    cdef Matrix a, b
    count_path(
        "dots: 1 row" if p.rows == 1 else "dots: rows in twos" if p.rows == 2 or p.rows == 4
        else "dots: rows in threes"
    )
    while k < max(p.depth, 1):
        depth, first = min(depth_block, p.depth - k), 0
        a = with_dense_rows(submatrix(p.a, 0, k), p.rows, depth, scratch + <int>PACKED_A)
        if is_bfloat16(p.b) and p.b.row_step == 1:
            dot_bfloat16_columns(p, a, k, depth)
            first = p.columns
        while first < p.columns:
            count, column = min(p.columns - first, 16), 0
            b = with_dense_rows(transposed(submatrix(p.b, k, first)), count, depth, scratch)
            while column < count:
                for c in range(4):
                    columns[c] = b.data + min(column + c, count - 1) * b.row_step
                dot_columns(
                    submatrix(p.out, 0, first + column), a, columns, p.rows, depth, k > 0, False
                )
                column += 4
            first += count
        k += depth_block
