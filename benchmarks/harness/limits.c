/* Loops that do nothing but multiply-add, or read memory, to find the machine's limits. */
#include <stddef.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif
enum { LANES = VECTOR_BYTES / sizeof(float), STREAMS = 4 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

/* Stores to this keep the compiler from dropping the loops. */
static volatile vector sink = {0.5f};

/* Runs enough independent chains to hide the latency. Returns the operations done. */
double multiply_add(size_t repeats) {
    vector factor = sink, term = sink, chains[CHAINS];
    for (int c = 0; c < CHAINS; c++) chains[c] = sink;
    for (size_t i = 0; i < repeats; i++) {
#pragma GCC unroll 24
        for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * factor + term;
    }
    volatile vector result;
    for (int c = 0; c < CHAINS; c++) result = chains[c];
    return 2.0 * LANES * CHAINS * repeats;
}

#if defined(__AVX512BF16__)
#include <immintrin.h>
#define DOT_PAIRS(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#define DOT_PAIRS(sums, a, b) vbfdotq_f32(sums, (bfloat16x8_t)(a), (bfloat16x8_t)(b))
#endif

/* The same on pairs of bfloat16. Returns zero on a processor that cannot multiply them. */
double multiply_add_pairs(size_t repeats) {
#ifdef DOT_PAIRS
    vector left = sink, right = sink, chains[CHAINS];
    for (int c = 0; c < CHAINS; c++) chains[c] = sink;
    for (size_t i = 0; i < repeats; i++) {
#pragma GCC unroll 24
        for (int c = 0; c < CHAINS; c++) chains[c] = DOT_PAIRS(chains[c], left, right);
    }
    volatile vector result;
    for (int c = 0; c < CHAINS; c++) result = chains[c];
    return 4.0 * LANES * CHAINS * repeats;
#else
    return 0;
#endif
}

/* Reads several streams at once, which keeps more loads in flight. Returns the bytes read. */
double read_memory(const vector *data, size_t bytes) {
    size_t length = bytes / sizeof(vector) / STREAMS;
    vector sums[STREAMS] = {0};
    for (size_t i = 0; i < length; i++)
        for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + i];
    volatile vector result;
    for (int s = 0; s < STREAMS; s++) result = sums[s];
    return (double)length * STREAMS * sizeof(vector);
}

/* Reads the first half and writes the second. Returns the bytes read and written. */
double scale_memory(vector *data, size_t bytes) {
    size_t length = bytes / sizeof(vector) / 2;
    for (size_t i = 0; i < length; i++) data[length + i] = data[i] * 2.0f;
    return 2.0 * length * sizeof(vector);
}
