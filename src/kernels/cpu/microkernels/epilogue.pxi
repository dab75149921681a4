# What every microkernel does beside its sums: fetching ahead, and finishing a tile.
# Needs simd/matrices.pxi.
from ..gemm.microkernel cimport *


cdef inline void fetch_ahead(Lookahead* ahead) noexcept nogil:
    cdef const char* run = ahead.run
    cdef int64_t at = ahead.at, runs = ahead.runs, left = ahead.lines_per_tile
    while left and runs:
        prefetch(run + at)
        at, left = at + LINE_BYTES, left - 1
        if at >= ahead.run_bytes:
            run, at, runs = run + ahead.run_step, 0, runs - 1
    ahead.run, ahead.at, ahead.runs = run, at, runs


cdef inline void combine_as(
    vec* sums, Matrix other, int rows, int vectors, int64_t lanes, bint is_mask, bint bf16
) noexcept nogil:
    cdef vec zero = splat(0), value
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            value = load_any(
                advanced(other.data, v * LANES, bf16), lanes if v == vectors - 1 else LANES, bf16
            )
            if is_mask:
                sums[r * vectors + v] = select(less_equal(value, zero), zero, sums[r * vectors + v])
            else:
                sums[r * vectors + v] += value
        other.data = advanced(other.data, other.row_step, bf16)


cdef inline void combine(
    vec* sums, Matrix other, int rows, int vectors, int64_t lanes, bint is_mask
) noexcept nogil:
    """Add a tile of another matrix to the sums, or mask them by it."""
    if is_bfloat16(other):
        combine_as(sums, other, rows, vectors, lanes, is_mask, True)
    else:
        combine_as(sums, other, rows, vectors, lanes, is_mask, False)


cdef inline void store_as(
    const vec* sums, Matrix out, int rows, int vectors, int64_t lanes, bint bf16
) noexcept nogil:
    cdef int r, v
    for r in range(rows):
        for v in range(vectors):
            store_any(
                advanced(out.data, v * LANES, bf16), sums[r * vectors + v],
                lanes if v == vectors - 1 else LANES, bf16,
            )
        out.data = advanced(out.data, out.row_step, bf16)


cdef inline Matrix tile_at(Matrix m, int64_t row, int64_t column) noexcept nogil:
    m.column_step = 1
    return submatrix(m, row, column)


cdef inline void finish_vectors(
    vec* sums, const Strip* strip, int64_t row, int64_t column, int rows, int vectors, int64_t lanes
) noexcept nogil:
    """Take sums in registers to the output. Only `lanes` of each row's last vector are wanted."""
    cdef const Product* p = &strip.p
    cdef int i
    if strip.adding:
        combine_as(sums, tile_at(p.out, row, column), rows, vectors, lanes, False, False)
    if p.addend.data:
        combine(sums, tile_at(p.addend, row, column), rows, vectors, lanes, False)
    if p.relu:
        for i in range(rows * vectors):
            sums[i] = larger(splat(0), sums[i])
    if p.mask.data:
        combine(sums, tile_at(p.mask, row, column), rows, vectors, lanes, True)
    if is_bfloat16(p.out):
        store_as(sums, tile_at(p.out, row, column), rows, vectors, lanes, True)
    else:
        store_as(sums, tile_at(p.out, row, column), rows, vectors, lanes, False)


cdef inline void finish_tile(
    const Strip* strip, const real* sums, int64_t step, int64_t column, int64_t columns
) noexcept nogil:
    """The same for sums in memory, whose rows are `step` apart and can be read in whole vectors."""
    cdef int64_t rows = strip.p.rows, whole = columns & -2 * LANES, row = 0, at
    cdef vec some[16]
    cdef int height = REGISTERS // 4, i
    while row + height <= rows:
        for at in range(whole // (2 * LANES)):
            for i in range(2 * height):
                some[i] = load(sums + (row + i // 2) * step + (2 * at + i % 2) * LANES)
            finish_vectors(some, strip, row, column + 2 * at * LANES, height, 2, LANES)
        row += height
    for row in range(row if whole == columns else 0, rows):
        at = whole if row < rows - rows % height else 0
        while at < columns:
            some[0] = load(sums + row * step + at)
            finish_vectors(some, strip, row, column + at, 1, 1, columns - at)
            at += LANES


cdef inline void prefetch_tile(Matrix m, int64_t column, int rows, int columns) noexcept nogil:
    cdef const char* end = <char*>tile_at(m, 0, column + columns).data - 1
    cdef int64_t step = m.row_step * item_bytes(m)
    cdef int r, line
    for r in range(rows):
        for line in range((columns * sizeof(real) - 1) // LINE_BYTES + 1):
            prefetch(end + r * step - line * LINE_BYTES)
