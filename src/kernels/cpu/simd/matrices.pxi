# Strided matrices, and copies of their blocks.
from libc.stdint cimport int64_t, uint16_t

from ..._call cimport magnitude
from ...system.debug cimport count_path
from ..gemm.product cimport LINE_BYTES, Matrix, Product
from ..simd.vectors cimport *


cdef extern from "simd/matrix.h" nogil:
    vec load_alternate "hg_load_alternate"(const real* place)


cdef inline Matrix matrix(const real* data, int64_t row_step, int64_t column_step) noexcept nogil:
    return Matrix(<real*>data, row_step, column_step, False)


cdef inline Matrix transposed(Matrix m) noexcept nogil:
    return Matrix(m.data, m.column_step, m.row_step, m.bf16)


cdef inline bint is_bfloat16(Matrix m) noexcept nogil:
    """Known to be false in a float64 module, which then has no code for it."""
    return BITS == 32 and m.bf16


cdef inline int64_t item_bytes(Matrix m) noexcept nogil:
    return 2 if is_bfloat16(m) else sizeof(real)


cdef inline real* element(Matrix m, int64_t row, int64_t column) noexcept nogil:
    """Of a matrix that is not bfloat16."""
    return m.data + row * m.row_step + column * m.column_step


cdef inline real* place_of(Matrix m, int64_t row, int64_t column) noexcept nogil:
    """The same for any matrix."""
    return advanced(m.data, row * m.row_step + column * m.column_step, m.bf16)


cdef inline Matrix submatrix(Matrix m, int64_t row, int64_t column) noexcept nogil:
    """What lies below and to the right of an element. An absent matrix has no steps."""
    return Matrix(place_of(m, row, column), m.row_step, m.column_step, m.bf16)


cdef inline Product bare_product(
    int64_t rows, int64_t columns, int64_t depth, Matrix a, Matrix b, Matrix out
) noexcept nogil:
    cdef Product p
    p.rows, p.columns, p.depth, p.a, p.b, p.out = rows, columns, depth, a, b, out
    p.addend = p.mask = matrix(NULL, 0, 0)
    p.relu = False
    return p


cdef inline void move_output(Product* p, int64_t rows, int64_t columns) noexcept nogil:
    """Move the output, the addend and the mask on together."""
    p.out.data = place_of(p.out, rows, columns)
    p.addend.data = place_of(p.addend, rows, columns)
    p.mask.data = place_of(p.mask, rows, columns)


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
    real* target, int64_t to, const real* source, int64_t by, int64_t rows, int64_t columns,
    bint bf16,
) noexcept nogil:
    """Write at most LANES rows and columns, from a source whose columns are dense."""
    cdef vec square[LANES]
    cdef int i
    for i in range(LANES):
        square[i] = load_any(source, rows, bf16)
        source = advanced(source, by if i + 1 < columns else 0, bf16)
    transpose(square)
    for i in range(LANES):
        if i < rows:
            store_first(target, square[i], columns)
        target += to


cdef inline void transpose_block(
    real* target, int64_t to, Matrix source, int64_t rows, int64_t columns, bint bf16
) noexcept nogil:
    cdef int64_t row, column = 0
    source.bf16 = bf16
    while column < columns:
        row = 0
        while row + LANES <= rows and column + LANES <= columns:
            transpose_square(
                target + row * to + column, to, place_of(source, row, column), source.column_step,
                LANES, LANES, bf16,
            )
            row += LANES
        while row < rows:
            transpose_square(
                target + row * to + column, to, place_of(source, row, column), source.column_step,
                min(rows - row, LANES), min(columns - column, LANES), bf16,
            )
            row += LANES
        column += LANES


cdef void copy_block(
    real* target, int64_t row_step, const Matrix* block, int64_t rows, int64_t columns
) noexcept nogil:
    """Copy a block with any steps to dense rows."""
    cdef Matrix source = block[0]
    cdef int64_t row, column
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
        transpose_block(target, row_step, source, rows, columns, False)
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


cdef inline vec read_row(Matrix m, int64_t row, int64_t column, int64_t count) noexcept nogil:
    """Up to a vector of a row of any matrix, and then zeros."""
    cdef const real* place = place_of(m, row, column)
    cdef uint16_t halves[LANES]
    cdef int64_t i
    count = min(max(count, 0), LANES)
    if m.column_step == 1 or count == 0:
        return load_any(place, count, m.bf16)
    if not is_bfloat16(m):
        return keep_some(read_lanes(place, m.column_step, count), splat(0), count)
    for i in range(count):
        halves[i] = (<uint16_t*>place)[i * m.column_step]
    return load_bfloat16(halves, count)


cdef void widen_block(
    real* target, int64_t row_step, const Matrix* block, int64_t rows, int64_t columns
) noexcept nogil:
    """`copy_block`, for a block that may be bfloat16."""
    cdef Matrix source = block[0]
    cdef int64_t row, at
    cdef vec values
    if not is_bfloat16(source):
        copy_block(target, row_step, block, rows, columns)
    elif source.row_step == 1 and source.column_step != 1:
        count_path("block copy: bfloat16 transposed")
        transpose_block(target, row_step, source, rows, columns, True)
    else:
        count_path("block copy: bfloat16 rows")
        for row in range(rows):
            at = 0
            while at < columns:
                values = read_row(source, row, at, columns - at)
                store_some(target + row * row_step + at, values, columns - at)
                at += LANES
