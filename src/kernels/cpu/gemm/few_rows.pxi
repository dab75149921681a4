# The methods for a product of so few rows that packing b would cost more than multiplying by it.
# They leave padded rows of sums in scratch space. Needs simd/matrices.pxi.
from ..._bfloat16 cimport from_bfloat16


cdef extern from "simd/matrix.h" nogil:
    void keep_in_register "hg_keep_in_register"(vec value)
    void sum_four "hg_sum_four"(real* place, const vec* vectors, bint adding)


cdef inline void stream_lanes(
    real* out, int64_t out_step, const vec* factors, const real* b, int64_t b_step, int rows,
    int depth, int64_t count, bint bf16,
) noexcept nogil:
    cdef vec sums[4]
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
    const Product* p, int64_t row, int64_t k, int rows, int depth, bint bf16
) noexcept nogil:
    """Add the part of a few rows of b, each read from end to end, to a few padded rows."""
    cdef const real* b = place_of(p.b, k, 0)
    cdef real* out = element(p.out, row, 0)
    cdef int64_t step = p.out.row_step, b_step = p.b.row_step, left = p.columns
    cdef vec factors[16]
    cdef int i
    for i in range(rows * depth):
        place = place_of(p.a, row + i % rows, k + i // rows)
        factors[i] = (
            splat(from_bfloat16((<uint16_t*>place)[0])) if is_bfloat16(p.a) else splat(place[0])
        )
    while left >= LANES:
        stream_lanes(out, step, factors, b, b_step, rows, depth, LANES, bf16)
        out, b, left = out + LANES, advanced(b, LANES, bf16), left - LANES
    if left:
        stream_lanes(out, step, factors, b, b_step, rows, depth, left, bf16)


cdef inline void stream_steps(const Product* p, int64_t k, int depth, bint bf16) noexcept nogil:
    cdef int64_t row = 0
    while bf16 and row + 4 <= p.rows:
        stream_rows(p, row, k, 4, depth, bf16)
        row += 4
    if p.rows & 2:
        stream_rows(p, row, k, 2, depth, bf16)
    if p.rows & 1:
        stream_rows(p, p.rows - 1, k, 1, depth, bf16)


cdef void multiply_streamed(const Product* p) noexcept nogil:
    """Blocks of the depth are summed in as many rows below the output's."""
    cdef int64_t size = p.rows * p.out.row_step, k = 0, end, i
    cdef Product block = p[0]
    count_path("streamed: 1 row" if p.rows == 1 else "streamed: more rows")
    if p.depth > DEPTH_BLOCK:
        count_path("streamed: depth in blocks")
    block.out = submatrix(p.out, p.rows, 0)
    for i in range(size):
        p.out.data[i] = block.out.data[i] = 0
    while k < p.depth:
        end = min(k + DEPTH_BLOCK, p.depth)
        while k + 4 <= end:
            if is_bfloat16(p.b):
                stream_steps(&block, k, 4, True)
            else:
                stream_steps(&block, k, 4, False)
            k += 4
        while k < end:
            stream_steps(&block, k, 1, is_bfloat16(p.b))
            k += 1
        for i in range(size):
            p.out.data[i] += block.out.data[i]
            block.out.data[i] = 0


cdef inline void dot_step(
    vec* sums, const real** a, const real** b, int64_t k, int rows, int64_t lanes, bint bf16
) noexcept nogil:
    cdef vec line[4]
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
    """Inner products of up to four dense rows with four dense columns."""
    cdef vec sums[16]
    cdef const real* a[4]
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
        height = 2 if rows == 4 else min(rows, 3)
        if bf16 and rows == 4 and REGISTERS == 32:  # so that b is widened only once
            dot_tile(out, a, b, depth, 4, adding, bf16)
            return
        if height == 1:
            dot_tile(out, a, b, depth, 1, adding, bf16)
        elif height == 2:
            dot_tile(out, a, b, depth, 2, adding, bf16)
        else:
            dot_tile(out, a, b, depth, 3, adding, bf16)
        out.data, a.data, rows = element(out, height, 0), element(a, height, 0), rows - height


cdef void dot_bfloat16_columns(
    const Product* p, Matrix a, int64_t k, int64_t depth
) noexcept nogil:
    """A column from each quarter of b makes four long runs of memory.

    The processor fetches those much faster than four short neighbours.
    """
    cdef int64_t quarter = ceil_div(p.columns, 4), chunk, group, rows, first, row, c
    cdef const real* columns[4]
    cdef real sums[16]
    count_path("dots: bfloat16 columns")
    # Four rows stay in L1, while a chunk of the columns waits in L2 for the next four.
    for chunk in range(ceil_div(quarter, 8)):
        for group in range(ceil_div(p.rows, 4)):
            rows, left = min(p.rows - 4 * group, 4), submatrix(a, 4 * group, 0)
            for first in range(8 * chunk, min(8 * chunk + 8, quarter)):
                for c in range(4):
                    columns[c] = place_of(p.b, k, min(first + c * quarter, p.columns - 1))
                dot_columns(matrix(sums, 4, 1), left, columns, rows, depth, False, True)
                for c in range(4):
                    for row in range(rows if first + c * quarter < p.columns else 0):
                        out = element(p.out, 4 * group + row, first + c * quarter)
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
