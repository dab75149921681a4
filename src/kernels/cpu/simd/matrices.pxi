# Strided matrices, and copies of their blocks. Include this after `from .simd cimport *`.
from libc.stdint cimport int64_t

from ..._call cimport magnitude
from ...system.debug cimport count_path
from ..gemm.product cimport Matrix, Product


cdef extern from "simd/matrix.h" nogil:
    vec load_alternate "hg_load_alternate"(const real* place)


cdef inline Matrix matrix(const real* data, int64_t row_step, int64_t column_step) noexcept nogil:
    cdef Matrix result
    result.data, result.row_step, result.column_step = <real*>data, row_step, column_step
    return result


cdef inline Matrix transposed(Matrix m) noexcept nogil:
    return matrix(m.data, m.column_step, m.row_step)


cdef inline real* element(Matrix m, int64_t row, int64_t column) noexcept nogil:
    return m.data + row * m.row_step + column * m.column_step


cdef inline Matrix submatrix(Matrix m, int64_t row, int64_t column) noexcept nogil:
    """What lies below and to the right of an element. An absent matrix has no steps."""
    return matrix(element(m, row, column), m.row_step, m.column_step)


cdef inline Product bare_product(
    int64_t rows, int64_t columns, int64_t depth, Matrix a, Matrix b, Matrix out
) noexcept nogil:
    cdef Product p
    p.rows, p.columns, p.depth, p.a, p.b, p.out = rows, columns, depth, a, b, out
    p.addend = p.mask = matrix(NULL, 0, 0)
    p.relu = False
    return p


cdef inline void copy_line(
    real* target, const real* source, int64_t step, int64_t count
) noexcept nogil:
    cdef int64_t i = 0
    if step == 1:
        while i + LANES <= count:
            store(target + i, load(source + i))
            i += LANES
        if i < count:
            store_first(target + i, load_first(source + i, count - i), count - i)
        return
    if step == 2 and count >= LANES:
        while i + LANES < count:
            store(target + i, load_alternate(source + 2 * i))
            i += LANES
        store(target + count - LANES, load_alternate(source + 2 * (count - LANES)))
        return
    for i in range(count):
        target[i] = source[i * step]


cdef inline void transpose_square(
    real* target, int64_t to, const real* source, int64_t by, int64_t rows, int64_t columns
) noexcept nogil:
    """Write at most LANES rows and columns, from a source whose columns are dense."""
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load(source) if rows == LANES else load_first(source, rows)
        source += by if i + 1 < columns else 0
    transpose(square)
    for i in range(LANES):
        if i < rows:
            store_first(target, square[i], columns)
        target += to


cdef void copy_block(
    real* target, int64_t row_step, const Matrix* block, int64_t rows, int64_t columns
) noexcept nogil:
    """Copy a block with any steps to dense rows."""
    cdef Matrix source = block[0]
    cdef int64_t row = 0, column = 0
    if source.column_step == 1 or (
        columns > 2 and magnitude(source.column_step) <= max(magnitude(source.row_step), 2)
    ):
        count_path(
            "block copy: dense rows" if source.column_step == 1
            else "block copy: every second element" if source.column_step == 2 and columns >= LANES
            else "block copy: strided rows"
        )
        for row in range(rows):
            copy_line(target + row * row_step, element(source, row, 0), source.column_step, columns)
    elif source.row_step == 1 and min(rows, LANES) * min(columns, LANES) > 2 * LANES:
        count_path("block copy: transposed in registers")
        while column < columns:
            row = 0
            while row + LANES <= rows and column + LANES <= columns:
                transpose_square(
                    target + row * row_step + column, row_step, element(source, row, column),
                    source.column_step, LANES, LANES,
                )
                row += LANES
            while row < rows:
                transpose_square(
                    target + row * row_step + column, row_step, element(source, row, column),
                    source.column_step, min(rows - row, LANES), min(columns - column, LANES),
                )
                row += LANES
            column += LANES
    else:
        count_path("block copy: column by column")
        for column in range(columns):
            for row in range(rows):
                target[row * row_step + column] = element(source, row, column)[0]


cdef inline vec read_lanes(const real* place, int64_t step, int64_t count) noexcept nogil:
    cdef real values[LANES]
    cdef int64_t i
    if step == 1:
        return load(place) if count == LANES else load_first(place, count)
    if step == 0:
        return splat(place[0])
    store(values, splat(0))
    for i in range(count):
        values[i] = place[i * step]
    return load(values)
