"""The microkernel on a vector's dot products of bfloat16 pairs: AVX-512 BF16, or Arm's BFDOT.

Built for a target without the instruction, it runs an exact software model of x86's.
"""
from ..._tuning cimport FMA_CYCLES, ROW_GROUP

include "../simd/matrices.pxi"
include "epilogue.pxi"


cdef extern from "simd/bfloat16.h" nogil:
    bint bfloat16_is_fast "hg_bfloat16_is_fast"()
    vec splat_factor "hg_splat_pair"(const real* place)
    vec multiply_add "hg_dot_pairs"(vec a, vec b, vec sums)

cdef enum:
    KR = 2
    KC = 512  # the depth that is summed in registers at a time (bits)
    # Up to this depth, or these columns, transposing a costs more than it saves (Zen 5).
    SHALLOW = 256
    NARROW = 64

include "register_tile.pxi"
include "bfloat16_packing.pxi"


cdef void pack_a(
    PackedRows* target, int64_t k, const Matrix* block, int64_t rows, int64_t depth
) noexcept nogil:
    cdef int64_t width = padded(rows, LANES)
    cdef Packed panel = Packed(<char*>target.rows.data, padded(target.depth, KR), width, 64, 2, 0)
    if block.row_step == 1 and (target.depth <= SHALLOW or target.columns <= NARROW):
        count_path("bfloat16 packing: a by columns")
        pack_lines(&panel, k, 0, block[0], rows, depth)
        target.rows, target.strip_bytes = Matrix(target.rows.data, KR, width, True), 0
    else:
        pack_a_by_rows(target, k, block, rows, depth)


cdef Microkernel descriptor = Microkernel(
    mr=MR, nr=NR, kr=KR, row_unit=2, column_unit=LANES, item_bytes=2, fewest_rows=FEWEST_ROWS,
    row_block=ROW_GROUP, depth_block=KC, cycles=FMA_CYCLES / (KR * LANES), in_place=BFLOAT16_ROWS,
    pack_a=pack_a, pack_b=pack_b, multiply_strip=multiply_strip, enter=NULL, leave=NULL,
    multiply=NULL,
)
DESCRIPTOR = <size_t>&descriptor
# The least rows, columns, depth and multiply-adds at which it beat float32 by 1.2 times, on Zen 5.
LEAST_SIZES = 24, 48, 32, 2097152
IS_FAST = bfloat16_is_fast()
