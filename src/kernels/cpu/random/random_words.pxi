# The random words of a key: Threefry-2x32 with 20 rounds (Salmon et al., 2011), on a counter.
# Words come in blocks of 32. Word j of block b is output j // 16 for the counter 16 b + j % 16,
# so any stretch can be made alone, and is the same on every instruction set.
# Needs simd/vectors.pxd.
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef extern from * nogil:
    """
    typedef uint32_t hg_words __attribute__((vector_size(HG_VECTOR_BYTES)));
    static const uint32_t hg_word_numbers[16] = {
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    HG_INLINE hg_words hg_splat_words(uint32_t x) { return x + (hg_words){0}; }
    HG_INLINE hg_words hg_count_words(uint32_t x) {
        hg_words v;
        memcpy(&v, hg_word_numbers, sizeof v);
        return v + x;
    }
    HG_INLINE hg_words hg_rotate_words(hg_words v, int n) { return v << n | v >> (32 - n); }
    HG_INLINE void hg_store_words(uint32_t *p, hg_words v) { memcpy(p, &v, sizeof v); }
    """
    ctypedef unsigned int words "hg_words"
    words splat_words "hg_splat_words"(uint32_t value)
    words count_words "hg_count_words"(uint32_t first)
    words rotate_words "hg_rotate_words"(words value, int count)
    void store_words "hg_store_words"(uint32_t* place, words value)

cdef enum:
    BLOCK_WORDS = 32
    CHAINS = 4  # independent vectors, to hide the latency of a round
    BATCH_WORDS = 1024


cdef inline void mix_words(words* x, words* y, int rotation) noexcept nogil:
    cdef int i
    for i in range(CHAINS):
        x[i] = x[i] + y[i]
        y[i] = rotate_words(y[i], rotation) ^ x[i]


cdef inline void four_rounds(words* x, words* y, const uint32_t* keys, int number) noexcept nogil:
    cdef int i
    mix_words(x, y, 13 if number % 2 else 17)
    mix_words(x, y, 15 if number % 2 else 29)
    mix_words(x, y, 26 if number % 2 else 16)
    mix_words(x, y, 6 if number % 2 else 24)
    for i in range(CHAINS):
        x[i] = x[i] + splat_words(keys[number % 3])
        y[i] = y[i] + splat_words(keys[(number + 1) % 3] + number)


cdef void random_blocks(uint32_t* out, uint64_t key, uint64_t first, int64_t count) noexcept nogil:
    """Write `count` blocks, from block `first` on."""
    cdef uint32_t keys[3]
    cdef words x[CHAINS]
    cdef words y[CHAINS]
    cdef int64_t lanes = VECTOR_BYTES // 4, done = 0, at
    cdef uint64_t counter
    cdef int i
    keys[0], keys[1] = <uint32_t>key, <uint32_t>(key >> 32)
    keys[2] = keys[0] ^ keys[1] ^ 0x1BD11BDAu
    while done < 16 * count:
        for i in range(CHAINS):
            counter = 16 * first + done + i * lanes
            x[i] = count_words(<uint32_t>counter + keys[0])
            y[i] = splat_words(<uint32_t>(counter >> 32) + keys[1])
        four_rounds(x, y, keys, 1)
        four_rounds(x, y, keys, 2)
        four_rounds(x, y, keys, 3)
        four_rounds(x, y, keys, 4)
        four_rounds(x, y, keys, 5)
        for i in range(CHAINS):
            at = done + i * lanes
            if at < 16 * count:
                store_words(out + 2 * at - (at & 15), x[i])
                store_words(out + 2 * at - (at & 15) + 16, y[i])
        done += CHAINS * lanes


cdef inline uint64_t key_of(const char* draw) noexcept nogil:
    """The key of a draw: two adjacent int64, the seed and the number of draws before it."""
    cdef uint32_t block[BLOCK_WORDS]
    random_blocks(block, (<uint64_t*>draw)[0], (<uint64_t*>draw)[1], 1)
    return <uint64_t>block[16] << 32 | block[0]


cdef inline int32_t drop_threshold(double p) noexcept nogil:
    """An element is dropped if the top 24 bits of its word are below this."""
    return <int32_t>ceil(p * 16777216)


cdef inline void drop_run(
    real* out, const real* x, uint64_t key, int64_t first, int64_t count, double p
) noexcept nogil:
    """Dropout of `x`, which is elements `first` onwards of a row-major array. `out` may be `x`."""
    cdef uint32_t batch[BATCH_WORDS]
    cdef int32_t threshold = drop_threshold(p)
    cdef real scale = <real>(1 / (1 - p) if p < 1 else 0), value
    cdef int64_t skip, size, i
    while count > 0:
        skip = first % BLOCK_WORDS
        size = min(count, BATCH_WORDS - skip)
        random_blocks(batch, key, first // BLOCK_WORDS, (skip + size - 1) // BLOCK_WORDS + 1)
        for i in range(size):
            value = x[i] * scale
            out[i] = value if <int32_t>(batch[skip + i] >> 8) >= threshold else 0
        out, x, first, count = out + size, x + size, first + size, count - size
