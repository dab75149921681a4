"""The microkernel of every processor: multiply-adds of vectors, in the factors' own precision."""
from libc.string cimport memcpy

from ..._tuning cimport DEPTH_BLOCK, FMA_CYCLES, PACKING_AHEAD, ROW_GROUP

include "../simd/matrices.pxi"
include "epilogue.pxi"


cdef extern from "simd/simd.h" nogil:
    vec multiply_add "hg_fma"(vec a, vec b, vec sums)

cdef enum:
    KR = 1


cdef inline vec splat_factor(const real* place) noexcept nogil:
    return splat(place[0])


include "register_tile.pxi"


cdef inline void pack_whole_panels(
    real* target, int64_t panel_step, Matrix b, int64_t depth, int64_t panels, bint bf16
) noexcept nogil:
    """Each row of b is read from end to end."""
    cdef const real* source
    cdef real* place
    cdef int64_t k, _panel
    cdef vec values
    cdef int v
    for k in range(depth):
        source, place = advanced(b.data, k * b.row_step, bf16), target + k * NR
        for _panel in range(panels):
            if b.column_step == 1:
                for v in range(TILE_VECTORS):
                    prefetch(advanced(source, PACKING_AHEAD * b.row_step + v * LANES, bf16))
                    values = load_any(advanced(source, v * LANES, bf16), LANES, bf16)
                    store(place + v * LANES, values)
            else:
                for v in range(TILE_VECTORS):
                    store(place + v * LANES, load_alternate(source + 2 * v * LANES))
            source, place = advanced(source, NR * b.column_step, bf16), place + panel_step


cdef void pack_b(
    const Packed* target, int64_t first, int64_t column, const Matrix* block, int64_t depth,
    int64_t columns,
) noexcept nogil:
    cdef Matrix b = block[0], rest
    cdef real* place = <real*>panel_at(target, first, column)
    cdef int64_t done = 0, width, step, k, v
    if column % NR == 0 and columns >= NR and 1 <= b.column_step <= 2 - is_bfloat16(b):
        count_path("packing b: dense panels" if b.column_step == 1 else "packing b: every second")
        done = columns - columns % NR
        if is_bfloat16(b):
            pack_whole_panels(place, target.depth * NR, b, depth, done // NR, True)
        else:
            pack_whole_panels(place, target.depth * NR, b, depth, done // NR, False)
    while done < columns:
        rest, width = submatrix(b, 0, done), min(columns - done, NR - (column + done) % NR)
        place = <real*>panel_at(target, first, column + done) + (column + done) % NR
        step, done = panel_width(target, column + done), done + width
        count_path("packing b: dense tail" if b.column_step == 1 else "packing b: strided")
        if b.column_step == 1:
            for k in range(depth):
                for v in range(padded(width, LANES) // LANES):
                    store(
                        place + k * step + v * LANES,
                        load_any(place_of(rest, k, v * LANES), width - v * LANES, b.bf16),
                    )
            continue
        # Stale bytes in the spare lanes could be subnormal numbers, which are slow.
        for k in range(depth if width % LANES else 0):
            store(place + k * step + width // LANES * LANES, splat(0))
        widen_block(place, step, &rest, depth, width)


cdef void pack_a(
    PackedRows* packed, int64_t first, const Matrix* block, int64_t rows, int64_t depth
) noexcept nogil:
    """A strip holds MR values for one step of the depth after another, unless they are widened."""
    cdef Matrix a = block[0]
    cdef real* target = packed.rows.data + first * MR
    cdef int64_t strip_step = packed.depth * MR, whole = 0, row, height, strip, k, r
    if is_bfloat16(a):
        count_path("packing a: widened")
        packed.rows = matrix(packed.rows.data, padded(packed.depth, LANES) + LANES, 1)
        packed.strip_bytes = 0
        widen_block(packed.rows.data + first, packed.rows.row_step, block, rows, depth)
        return
    packed.rows, packed.strip_bytes = matrix(packed.rows.data, 1, MR), strip_step * sizeof(real)
    if a.row_step == 1:
        while strip_height(&descriptor, rows - whole * MR) == MR:
            whole += 1
    count_path("packing a: dense columns" if whole else "packing a: strided")
    for k in range(depth if whole else 0):
        prefetch(element(a, 0, k + 8))
        prefetch(element(a, whole * MR // 2, k + 8))
        prefetch(element(a, whole * MR - 1, k + 8))
        for strip in range(whole):
            memcpy(
                target + strip * strip_step + k * MR, element(a, strip * MR, k),
                MR * sizeof(real),
            )
    row = whole * MR
    target += whole * strip_step
    while row < rows:
        height = strip_height(&descriptor, rows - row)
        for k in range(depth):
            for r in range(MR):
                target[k * MR + r] = element(a, row + min(r, height - 1), k)[0]
        target += strip_step
        row += height


cdef Microkernel descriptor = Microkernel(
    mr=MR, nr=NR, kr=KR, row_unit=2, column_unit=LANES, item_bytes=sizeof(real),
    fewest_rows=FEWEST_ROWS, row_block=ROW_GROUP, depth_block=DEPTH_BLOCK,
    cycles=FMA_CYCLES / LANES, in_place=ANYTHING, pack_a=pack_a, pack_b=pack_b,
    multiply_strip=multiply_strip, enter=NULL, leave=NULL, multiply=NULL,
)
DESCRIPTOR = <size_t>&descriptor
