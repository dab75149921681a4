"""Random numbers. Element i of a draw depends on the draw and on i alone.

Operands: a row-major output, then the draw. Of several draws, each fills an equal part.
"""
from ..._call cimport BFLOAT16, Call, Layout, ceil_div, item_size
from ...system.debug cimport count_path
from ..sharing cimport Share, for_shares
from ..simd.vectors cimport *

include "../simd/vector_math.pxi"
include "random_words.pxi"


cdef extern from * nogil:
    """
    /* 128 random bits, scaled to below `range`. */
    static inline uint64_t hg_below(uint64_t high, uint64_t low, uint64_t range) {
        return ((unsigned __int128)high * range + ((unsigned __int128)low * range >> 64)) >> 64;
    }
    """
    uint64_t below "hg_below"(uint64_t high, uint64_t low, uint64_t range)

cdef enum:
    BATCH = 256  # elements


cdef inline uint64_t wide_word(const uint32_t* batch, int64_t index) noexcept nogil:
    return <uint64_t>batch[2 * index] << 32 | batch[2 * index + 1]


cdef inline int64_t fractions(
    const Call* call, real* out, uint64_t key, int64_t number
) noexcept nogil:
    """A whole batch from [0, 1), in the finest even steps. Returns how many the output wants."""
    cdef uint32_t batch[2 * BATCH]
    cdef int64_t blocks = BATCH * (BITS // 32) // BLOCK_WORDS, i
    random_blocks(batch, key, number * blocks, blocks)
    for i in range(BATCH):
        if BITS == 32:
            out[i] = <real><int32_t>(batch[i] >> 8) * <real>(2.0 ** -24)
        else:
            out[i] = <real><int64_t>(wide_word(batch, i) >> 11) * <real>(2.0 ** -53)
    return min(BATCH, call.layouts[0].size - number * BATCH)


cdef void uniform_batches(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    cdef real low = call.settings.uniform.low, width = call.settings.uniform.width
    cdef real most = call.settings.uniform.largest
    cdef uint64_t key = key_of(call.data[1])
    cdef real values[BATCH]
    cdef int64_t number, i
    for number in range(first, end):
        out = <real*>call.data[0] + number * BATCH
        for i in range(fractions(call, values, key, number)):
            out[i] = min(low + width * values[i], most)


cdef void normal_batches(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """Box and Muller's method, on the two halves of a batch."""
    cdef real mean = call.settings.normal.mean, deviation = call.settings.normal.std
    cdef uint64_t key = key_of(call.data[1])
    cdef real values[BATCH]
    cdef int64_t number, count, i
    cdef vec radius, angle
    for number in range(first, end):
        out, count = <real*>call.data[0] + number * BATCH, fractions(call, values, key, number)
        for i in range(BATCH // 2 // LANES):
            one, other = values + i * LANES, values + i * LANES + BATCH // 2
            radius = vsqrt(splat(-2) * vlog(splat(1) - load(one)))
            angle = load(other) * splat(6.283185307179586)
            store(one, radius * vcos(angle))
            store(other, radius * vsin(angle))
        for i in range(count):
            out[i] = mean + deviation * values[i]


cdef void integer_batches(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """Into int64."""
    cdef uint64_t low = call.settings.integers.lowest
    cdef uint64_t span = <uint64_t>call.settings.integers.highest - low + 1
    cdef uint64_t key = key_of(call.data[1]), bits
    cdef uint32_t batch[4 * BATCH]
    cdef int64_t number, i
    for number in range(first, end):
        random_blocks(batch, key, number * (4 * BATCH // BLOCK_WORDS), 4 * BATCH // BLOCK_WORDS)
        for i in range(min(BATCH, call.layouts[0].size - number * BATCH)):
            bits = wide_word(batch, 2 * i)
            if span:
                bits = below(bits, wide_word(batch, 2 * i + 1), span)
            (<uint64_t*>call.data[0])[number * BATCH + i] = low + bits


cdef void dropout_batches(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """A third operand is the row-major input. Setting: the chance of a zero."""
    first, end = first * BATCH, min(end * BATCH, call.layouts[0].size)
    drop_run(
        <real*>call.data[0] + first, <real*>call.data[2] + first, key_of(call.data[1]), first,
        end - first, call.settings.dropout.p,
    )


cdef void copy_run(
    char* target, bint to_bf16, const char* source, bint from_bf16, int64_t count
) noexcept nogil:
    cdef int64_t at = 0
    cdef vec values
    while at < count:
        values = load_any(advanced(<real*>source, at, from_bf16), count - at, from_bf16)
        store_any(advanced(<real*>target, at, to_bf16), values, count - at, to_bf16)
        at += LANES


cdef void mixed_dropout_batches(
    const Call* call, int64_t first, int64_t end, char* scratch
) noexcept nogil:
    """The same where the input or the output is bfloat16."""
    cdef int out_type = call.layouts[0].dtype, x_type = call.layouts[2].dtype
    cdef int64_t count
    first, end = first * BATCH, min(end * BATCH, call.layouts[0].size)
    while first < end:
        x, count = call.data[2] + first * item_size(x_type), min(end - first, 8 * BATCH)
        copy_run(scratch, False, x, x_type == BFLOAT16, count)
        drop_run(
            <real*>scratch, <real*>scratch, key_of(call.data[1]), first, count,
            call.settings.dropout.p,
        )
        copy_run(
            call.data[0] + first * item_size(out_type), out_type == BFLOAT16, scratch, False, count
        )
        first += count


cdef int fill(Call* call, Share share) noexcept nogil:
    cdef int64_t draws = call.layouts[1].size // 2, _draw
    cdef Layout part = call.layouts[0][0]
    cdef const Layout* layouts[3]
    cdef char* data[3]
    cdef Call one = call[0]
    part.size //= max(draws, 1)
    data[0], data[1], data[2] = call.data[0], call.data[1], call.data[call.count - 1]
    layouts[0], layouts[1], layouts[2] = &part, call.layouts[1], call.layouts[call.count - 1]
    one.data, one.layouts = data, layouts
    count_path("random: several batches" if part.size > BATCH else "random: one batch")
    for _draw in range(draws):
        for_shares(&one, share, ceil_div(part.size, BATCH), 8 * part.size)
        data[0] += part.size * item_size(part.dtype)
        data[1] += 2 * sizeof(int64_t)
        data[2] += part.size * item_size(layouts[2].dtype)
    return 0


cdef int uniform(Call* call) noexcept nogil:
    count_path("random: uniform")
    return fill(call, uniform_batches)


cdef int normal(Call* call) noexcept nogil:
    count_path("random: normal")
    return fill(call, normal_batches)


cdef int integers(Call* call) noexcept nogil:
    count_path("random: integers")
    return fill(call, integer_batches)


cdef int dropout(Call* call) noexcept nogil:
    if BITS == 32 and BFLOAT16 in (call.layouts[0].dtype, call.layouts[2].dtype):
        count_path("random: dropout of bfloat16")
        return fill(call, mixed_dropout_batches)
    count_path("random: dropout")
    return fill(call, dropout_batches)


KERNELS = {
    "uniform": <size_t>uniform,
    "normal": <size_t>normal,
    "integers": <size_t>integers,
    "dropout": <size_t>dropout,
}
