# What every microkernel does beside its sums: fetching ahead, and finishing a tile.
# Needs simd/matrices.pxi, and KR from its includer.
from ..gemm.microkernel cimport *


cdef extern from "simd/matrix.h" nogil:
    void prefetch_to_l2 "hg_prefetch_to_l2"(const void* place)


cdef inline void fetch_ahead(Lookahead* ahead) noexcept nogil:
    cdef const char* run = ahead.run
    cdef int64_t at = ahead.at, runs = ahead.runs, left = ahead.lines_per_tile
    while left and runs:
        if KR == 1:
            prefetch(run + at)
        else:  # these fetch a whole group of rows, which would push the strip out of L1
            prefetch_to_l2(run + at)
        at, left = at + LINE_BYTES, left - 1
        if at >= ahead.run_bytes:
            run, at, runs = run + ahead.run_step, 0, runs - 1
    ahead.run, ahead.at, ahead.runs = run, at, runs


cdef inline vec combined(vec sums, vec other, bint is_mask) noexcept nogil:
    return select(less_equal(other, splat(0)), splat(0), sums) if is_mask else sums + other


cdef inline void combine_as(
    vec* sums, Matrix other, int rows, int vectors, int64_t lanes, bint is_mask, bint bf16
) noexcept nogil:
    cdef int last = vectors - 1, r, v
    cdef vec value
    for r in range(rows):
        for v in range(last):
            value = load_any(advanced(other.data, v * LANES, bf16), LANES, bf16)
            sums[r * vectors + v] = combined(sums[r * vectors + v], value, is_mask)
        value = load_any(advanced(other.data, last * LANES, bf16), lanes, bf16)
        sums[r * vectors + last] = combined(sums[r * vectors + last], value, is_mask)
        other.data = advanced(other.data, other.row_step, bf16)


cdef inline void combine(
    vec* sums, Matrix other, int rows, int vectors, int64_t lanes, bint is_mask, bint is_mixed
) noexcept nogil:
    """Add a tile of another matrix to the sums, or mask them by it."""
    if is_mixed and is_bfloat16(other):
        combine_as(sums, other, rows, vectors, lanes, is_mask, True)
    else:
        combine_as(sums, other, rows, vectors, lanes, is_mask, False)


cdef inline void store_as(
    const vec* sums, Matrix out, int rows, int vectors, int64_t lanes, bint bf16
) noexcept nogil:
    cdef int last = vectors - 1, r, v
    for r in range(rows):
        for v in range(last):
            store_any(advanced(out.data, v * LANES, bf16), sums[r * vectors + v], LANES, bf16)
        store_any(advanced(out.data, last * LANES, bf16), sums[r * vectors + last], lanes, bf16)
        out.data = advanced(out.data, out.row_step, bf16)


cdef inline Matrix tile_at(Matrix m, int64_t row, int64_t column, bint is_mixed) noexcept nogil:
    m.column_step, m.bf16 = 1, is_mixed and m.bf16
    return submatrix(m, row, column)


cdef inline bint has_bfloat16_results(const Product* p) noexcept nogil:
    return is_bfloat16(p.out) or is_bfloat16(p.addend) or is_bfloat16(p.mask)


cdef inline void finish_vectors(
    vec* sums, const Strip* strip, int64_t row, int64_t column, int rows, int vectors,
    int64_t lanes, bint is_mixed,
) noexcept nogil:
    """Take sums in registers to the output. Only `lanes` of each row's last vector are wanted.

    Unless `is_mixed`, no result is bfloat16.
    """
    cdef Matrix out = tile_at(strip.p.out, row, column, is_mixed), other
    cdef const Product* p = &strip.p
    cdef int r, v
    if strip.adding:
        combine_as(sums, out, rows, vectors, lanes, False, False)
    if p.addend.data:
        other = tile_at(p.addend, row, column, is_mixed)
        combine(sums, other, rows, vectors, lanes, False, is_mixed)
    if p.relu:
        for r in range(rows):  # one long loop would not be unrolled, and would spill the sums
            for v in range(vectors):
                sums[r * vectors + v] = larger(splat(0), sums[r * vectors + v])
    if p.mask.data:
        other = tile_at(p.mask, row, column, is_mixed)
        combine(sums, other, rows, vectors, lanes, True, is_mixed)
    if is_mixed and is_bfloat16(out):
        store_as(sums, out, rows, vectors, lanes, True)
    else:
        store_as(sums, out, rows, vectors, lanes, False)


cdef void finish_tile(
    const Strip* strip, const real* sums, int64_t step, int64_t column, int64_t columns
) noexcept nogil:
    """The same for sums in memory, whose rows are `step` apart and can be read in whole vectors."""
    cdef int64_t rows = strip.p.rows, whole = columns & -2 * LANES, row = 0, at
    cdef vec some[8]
    cdef int height = 4, i
    while row + height <= rows:
        for at in range(whole // (2 * LANES)):
            for i in range(2 * height):
                some[i] = load(sums + (row + i // 2) * step + (2 * at + i % 2) * LANES)
            finish_vectors(some, strip, row, column + 2 * at * LANES, height, 2, LANES, True)
        row += height
    for row in range(row if whole == columns else 0, rows):
        at = whole if row < rows - rows % height else 0
        while at < columns:
            some[0] = load(sums + row * step + at)
            finish_vectors(some, strip, row, column + at, 1, 1, columns - at, True)
            at += LANES


cdef inline void prefetch_tile(Matrix m, int64_t column, int rows, int columns) noexcept nogil:
    cdef const char* end = <char*>tile_at(m, 0, column + columns, True).data - 1
    cdef int64_t step = m.row_step * item_bytes(m)
    cdef int r, line
    for r in range(rows):
        for line in range((columns * sizeof(real) - 1) // LINE_BYTES + 1):
            prefetch(end + r * step - line * LINE_BYTES)
