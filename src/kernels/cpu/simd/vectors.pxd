# Cython is told that vectors are numbers, so that + - * / (and & | ^ ~ on bits and masks) pass
# through to C. Never mix one with a scalar: splat the scalar.
from libc.stdint cimport int64_t


cdef extern from "simd/simd.h" nogil:
    ctypedef float real "hg_real"  # double when BITS is 64
    ctypedef float vec "hg_vec"
    ctypedef int ivec "hg_ivec"  # signed lanes as wide as a real
    ctypedef int mask "hg_mask"

    enum:
        BITS "HG_BITS"
        LANES "HG_LANES"
        VECTOR_BYTES "HG_VECTOR_BYTES"
        REGISTERS "HG_REGISTERS"
        HAS_FMA "HG_HAS_FMA"

    vec load "hg_load"(const real* place)
    void store "hg_store"(real* place, vec value)
    # These touch only the first `count` lanes, 0 to LANES of them. The rest load as zero.
    vec load_first "hg_load_first"(const real* place, int64_t count)
    void store_first "hg_store_first"(real* place, vec value, int64_t count)
    # An aligned store past the cache. Call finish_streaming before another thread reads.
    void stream "hg_stream"(real* place, vec value)
    void finish_streaming "hg_finish_streaming"()
    void prefetch "hg_prefetch"(const void* place)

    vec splat "hg_splat"(double value)
    real lane "hg_lane"(vec value, int index)
    vec fma "hg_fma"(vec a, vec b, vec c)  # a * b + c, rounded once if HAS_FMA
    vec larger "hg_larger"(vec a, vec b)  # b if either is NaN
    vec smaller "hg_smaller"(vec a, vec b)  # b if either is NaN
    vec vabs "hg_abs"(vec value)
    vec copy_sign "hg_copy_sign"(vec size, vec sign)
    vec vsqrt "hg_sqrt"(vec value)
    vec vfloor "hg_floor"(vec value)
    vec vceil "hg_ceil"(vec value)
    vec vround "hg_round"(vec value)  # ties to even

    mask less "hg_less"(vec a, vec b)
    mask less_equal "hg_less_equal"(vec a, vec b)
    mask equal "hg_equal"(vec a, vec b)
    mask not_equal "hg_not_equal"(vec a, vec b)  # the only one that holds for NaN
    mask first_lanes "hg_first_lanes"(int64_t count)
    vec select "hg_select"(mask condition, vec if_true, vec if_false)
    bint any_lane "hg_any"(mask condition)

    real sum_lanes "hg_sum_lanes"(vec value)
    real max_lanes "hg_max_lanes"(vec value)  # may miss a NaN
    void transpose "hg_transpose"(vec* rows)  # LANES vectors, in place

    ivec splat_int "hg_splat_int"(int64_t value)
    ivec to_bits "hg_to_bits"(vec value)
    vec from_bits "hg_from_bits"(ivec bits)
    vec to_real "hg_to_real"(ivec value)
    ivec shift_left "hg_shift_left"(ivec bits, int count)
    ivec shift_right "hg_shift_right"(ivec bits, int count)  # fills with zeros

cdef extern from "simd/bfloat16.h" nogil:
    vec load_bfloat16 "hg_load_bfloat16"(const void* place, int64_t count)
    void store_bfloat16 "hg_store_bfloat16"(void* place, vec value, int64_t count)


cdef inline vec load_some(const real* place, int64_t count) noexcept nogil:
    """Load a whole vector, or only `count` lanes if that is fewer."""
    return load(place) if count >= LANES else load_first(place, count)


cdef inline void store_some(real* place, vec value, int64_t count) noexcept nogil:
    if count >= LANES:
        store(place, value)
    else:
        store_first(place, value, count)


cdef inline vec load_any(const void* place, int64_t count, bint bf16) noexcept nogil:
    """`load_some`, from elements that may be bfloat16."""
    return load_bfloat16(place, count) if BITS == 32 and bf16 else load_some(<real*>place, count)


cdef inline void store_any(void* place, vec value, int64_t count, bint bf16) noexcept nogil:
    if BITS == 32 and bf16:
        store_bfloat16(place, value, count)
    else:
        store_some(<real*>place, value, count)


cdef inline real* advanced(const real* place, int64_t elements, bint bf16) noexcept nogil:
    return <real*>(<char*>place + elements * (2 if BITS == 32 and bf16 else BITS // 8))


cdef inline vec keep_some(vec value, vec filler, int64_t count) noexcept nogil:
    return value if count >= LANES else select(first_lanes(count), value, filler)
