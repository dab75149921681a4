"""The microkernel on Intel's AMX: 32 by 32 sums in four tile registers, from bfloat16 factors.

Built for a target without the instructions, it runs the exact software model of simd/amx.h.
"""
from libc.string cimport memset

import os

include "../simd/matrices.pxi"
include "epilogue.pxi"


cdef extern from "simd/amx.h" nogil:
    enum:
        HAS_AMX "HG_HAS_AMX"
    int ask_for_tiles "hg_ask_for_tiles"()
    void configure_tiles "hg_configure_tiles"()
    void release_tiles "hg_release_tiles"()
    void tiles_read_memory "hg_tiles_read_memory"()
    void zero_tile "hg_zero_tile"(int tile)
    void load_tile "hg_load_tile"(int tile, const void* place, int64_t step)
    void stream_tile "hg_stream_tile"(int tile, const void* place, int64_t step)  # past L1
    void store_tile "hg_store_tile"(int tile, void* place, int64_t step)
    void multiply_tiles "hg_multiply_tiles"(int sums, int a, int b)

cdef enum:
    HALF = 16  # the rows and the columns of sums in one register
    SIDE = 32
    KR = 32
    KC = 512  # a strip of this depth fills two thirds of L1 (bits)

include "bfloat16_packing.pxi"

# For benchmarks, in a model only: the tile instructions are left out, and their work is counted.
cdef bint is_stubbed = False
cdef int64_t wanted_terms = 0, tile_terms = 0


cdef inline void sum_tiles(
    real* sums, const char* a, int64_t a_step, const char* b, int64_t b_step, int64_t depth,
    bint tall, bint wide,
) noexcept nogil:
    """Registers 0 to 3 are the sums, 4 and 5 are a, and 6 and 7 are b. Steps are in bytes."""
    cdef const char* end = a + 2 * depth
    zero_tile(0)
    zero_tile(1)
    zero_tile(2)
    zero_tile(3)
    tiles_read_memory()
    while a < end:
        load_tile(4, a, a_step)
        if tall:
            load_tile(5, a + HALF * a_step, a_step)
        stream_tile(6, b, b_step)  # so that a stays in L1
        if wide:
            stream_tile(7, b + 4 * HALF, b_step)
        multiply_tiles(0, 4, 6)
        if wide:
            multiply_tiles(1, 4, 7)
        if tall:
            multiply_tiles(2, 5, 6)
        if tall and wide:
            multiply_tiles(3, 5, 7)
        a, b = a + 2 * KR, b + KR // 2 * b_step
    store_tile(0, sums, 4 * SIDE)
    if wide:
        store_tile(1, sums + <int>HALF, 4 * SIDE)
    if tall:
        store_tile(2, sums + HALF * SIDE, 4 * SIDE)
    if tall and wide:
        store_tile(3, sums + HALF * SIDE + <int>HALF, 4 * SIDE)
    tiles_read_memory()


cdef void multiply_strip(const Strip* strip, Lookahead* ahead) noexcept nogil:
    global wanted_terms, tile_terms
    cdef const Product* p = &strip.p
    cdef char room[4 * SIDE * SIDE + LINE_BYTES]
    cdef real* sums = <real*>padded(<size_t>&room[0], LINE_BYTES)
    cdef const char* a = <char*>p.a.data
    cdef const char* b = strip.b.first
    cdef int64_t a_step = 2 * p.a.row_step, b_step = 4 * strip.b.step, column = 0, columns
    cdef bint tall = p.rows > HALF
    count_path("amx: 32 rows" if tall else "amx: 16 rows")
    if not HAS_AMX and is_stubbed:
        memset(sums, 0, 4 * SIDE * SIDE)
        wanted_terms += p.rows * p.columns * p.depth
        tile_terms += padded(p.rows, HALF) * padded(p.columns, HALF) * padded(p.depth, KR)
    while column < p.columns:
        columns = min(p.columns - column, SIDE)
        if columns < SIDE:
            count_path("amx: a tail of two registers" if columns > HALF else "amx: a narrow tail")
            b, b_step = strip.b.tail, 4 * strip.b.tail_step
        if ahead:
            fetch_ahead(ahead)
        if p.depth > 4 * KR:  # a shallower tile is over before the lines could come
            prefetch_tile(p.out, column, p.rows, SIDE)
        if not HAS_AMX and is_stubbed:
            pass
        elif tall and columns > HALF:
            sum_tiles(sums, a, a_step, b, b_step, p.depth, True, True)
        else:
            sum_tiles(sums, a, a_step, b, b_step, p.depth, tall, columns > HALF)
        finish_tile(strip, sums, SIDE, column, columns)
        b, column = b + strip.b.panel_bytes, column + SIDE


cdef void enter() noexcept nogil:
    """For each task, since another library on this thread may have loaded a shape of its own."""
    if HAS_AMX or not is_stubbed:
        configure_tiles()


cdef void leave() noexcept nogil:
    release_tiles()


cdef Microkernel descriptor = Microkernel(
    mr=SIDE, nr=SIDE, kr=KR, row_unit=HALF, column_unit=HALF, item_bytes=2, fewest_rows=0,
    # The instruction does 512 multiply-adds in a cycle, and a product gets about half of that.
    row_block=SIDE, depth_block=KC, cycles=1.0 / 256, in_place=BFLOAT16_ROWS,
    pack_a=pack_a_by_rows, pack_b=pack_b, multiply_strip=multiply_strip, enter=enter, leave=leave,
    multiply=NULL,
)
DESCRIPTOR = <size_t>&descriptor
# The least rows, columns, depth and multiply-adds at which it should beat float32. By hand.
LEAST_SIZES = 12, 16, 16, 131072
IS_FAST, REPLACES_WINOGRAD = bool(HAS_AMX), True


def enable():
    """Ask the system for the tiles. It returns the reason if they cannot be had."""
    error = ask_for_tiles()
    if error < 0:
        return "hotgrad uses AMX only on Linux"
    return f"Linux refused to enable AMX ({os.strerror(error)})" if error else None


def stub_tiles(bint enabled):
    """For benchmarks: leave out a model's tile instructions, so that every sum is zero.

    It returns the multiply-adds that were wanted of them since the last call, and those that they
    would have done with their padding. Only a single thread counts them all.
    """
    global is_stubbed, wanted_terms, tile_terms
    counts = wanted_terms, tile_terms
    is_stubbed, wanted_terms, tile_terms = enabled, 0, 0
    return counts


def run_instruction(size_t sums, size_t a, size_t b, bint configures=True):
    """For tests: one `tdpbf16ps` on the dense tiles at these addresses."""
    if configures:
        configure_tiles()
    tiles_read_memory()
    load_tile(0, <void*>sums, 64)
    load_tile(4, <void*>a, 64)
    load_tile(6, <void*>b, 64)
    multiply_tiles(0, 4, 6)
    store_tile(0, <void*>sums, 64)
    release_tiles()
