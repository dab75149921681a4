"""A microkernel for tests alone, as unlike the usual one as it can be.

Its 32 by 32 sums live in memory, it reads nothing in place, and it packs in an order of its own.
A thread that multiplies without having entered gets NaN.
"""
from libc.math cimport NAN

include "../simd/matrices.pxi"
include "epilogue.pxi"

cdef extern from *:
    """
    static __thread int has_entered;
    """
    bint has_entered

cdef enum:
    SIDE = 32
    KR = 4


cdef void enter() noexcept nogil:
    global has_entered
    has_entered = True


cdef void leave() noexcept nogil:
    global has_entered
    has_entered = False


cdef inline int64_t offset(int64_t k, int64_t line) noexcept nogil:
    """In a strip or a panel, the lines of each KR steps run backwards."""
    return (k // KR * SIDE + SIDE - 1 - line) * KR + k % KR


cdef void pack_line(real* target, int64_t line, Matrix m, int64_t depth) noexcept nogil:
    cdef int64_t k
    for k in range(padded(depth, KR)):
        target[offset(k, line % SIDE)] = lane(read_row(m, 0, k, k < depth), 0)


cdef void pack_a(
    PackedRows* target, int64_t k, const Matrix* block, int64_t rows, int64_t depth
) noexcept nogil:
    cdef int64_t step = SIDE * padded(target.depth, KR), row
    target.rows, target.strip_bytes = matrix(target.rows.data, 0, 0), step * sizeof(real)
    for row in range(rows):
        strip = target.rows.data + row // SIDE * step + k * SIDE
        pack_line(strip, row, submatrix(block[0], row, 0), depth)


cdef void pack_b(
    const Packed* target, int64_t k, int64_t first, const Matrix* block, int64_t depth,
    int64_t columns,
) noexcept nogil:
    cdef int64_t column
    for column in range(columns):
        panel = <real*>panel_at(target, k, first + column)
        pack_line(panel, first + column, submatrix(transposed(block[0]), column, 0), depth)


cdef void multiply_strip(const Strip* strip, Lookahead* ahead) noexcept nogil:
    cdef real sums[SIDE * SIDE]
    cdef int64_t panel, columns, row, column, k
    cdef real line[SIDE]
    cdef real factor
    for panel in range(padded(strip.p.columns, SIDE) // SIDE):
        columns = min(strip.p.columns - panel * SIDE, SIDE)
        b = <real*>(strip.b.first + panel * strip.b.panel_bytes)
        for column in range(SIDE * SIDE):
            sums[column] = 0 if has_entered else NAN
        for k in range(padded(strip.p.depth, KR)):
            for column in range(SIDE):
                line[column] = b[offset(k, column)] if column < columns else 0
            for row in range(strip.p.rows):
                factor = strip.p.a.data[offset(k, row)]
                for column in range(SIDE):
                    sums[row * SIDE + column] += factor * line[column]
        finish_tile(strip, sums, SIDE, panel * SIDE, columns)


cdef Microkernel descriptor = Microkernel(
    mr=SIDE, nr=SIDE, kr=KR, row_unit=SIDE, column_unit=SIDE, item_bytes=sizeof(real),
    fewest_rows=0, row_block=SIDE, depth_block=256, cycles=0.25, in_place=NOTHING, pack_a=pack_a,
    pack_b=pack_b, multiply_strip=multiply_strip, enter=enter, leave=leave, multiply=NULL,
)
DESCRIPTOR = <size_t>&descriptor
