# A matrix that is packed once, and then multiplies a few rows at a time. Include this after
# matrices.pxi and tiles.pxi. Only these two functions know the order of its elements.
from ..gemm.rounding_tile cimport Packed


cdef void pack_columns(Packed b, int64_t column, Matrix source, int64_t count) noexcept nogil:
    """Fill the LANES columns from `column` on with `count` columns of the source, then zeros."""
    cdef int64_t start = column - column % PANEL, step = min(b.columns - start, PANEL), k
    cdef real* place = b.data + start * b.depth + (column - start)
    for k in range(b.depth if count < LANES else 0):
        store(place + k * step, splat(0))
    copy_block(place, step, &source, b.depth, count)


cdef void multiply_packed(
    real* sums, const real** rows, int64_t count, Packed b, int64_t first, int64_t end
) noexcept nogil:
    """Multiply up to TILE_ROWS dense rows by `b`, over the depth from `first` to `end`.

    The sums have `b.columns` to a row. They are added to, unless `first` is zero.
    """
    cdef int64_t rest = b.columns % PANEL, r
    cdef Strip strip
    for r in range(count):
        strip.a[r] = rows[r]
    strip.a_step, strip.run_offsets, strip.runs, strip.run_length = 1, &first, 1, end - first
    strip.b, strip.b_step, strip.panel_step = b.data + first * PANEL, PANEL, b.depth * PANEL
    strip.tail, strip.tail_step = b.data + (b.columns - rest) * b.depth + first * rest, rest
    strip.columns, strip.adding, strip.relu = b.columns, first > 0, False
    strip.out = matrix(sums, b.columns, 1)
    strip.addend = strip.mask = matrix(NULL, 0, 0)
    multiply_strip(&strip, count)
