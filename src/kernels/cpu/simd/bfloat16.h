/* Primitives on pairs of bfloat16. A pair fills one 32-bit lane, with its first in the low half. */
#ifndef HG_BFLOAT16_H
#define HG_BFLOAT16_H

#include "simd.h"

#if defined(__AVX512BF16__) && defined(HG_AVX512) && !defined(HG_EMULATED)
#define HG_BFLOAT16_X86
#define HG_HAS_BFLOAT16 1
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(HG_NEON)
#include <arm_neon.h>
#define HG_BFLOAT16_ARM
#define HG_HAS_BFLOAT16 1
#else
#define HG_HAS_BFLOAT16 0
#endif

/* Intel's processors run the instruction more slowly than the two multiply-adds that it replaces. */
HG_INLINE int hg_bfloat16_is_fast(void) {
#if defined(HG_BFLOAT16_X86)
    return !__builtin_cpu_is("intel");
#else
    return HG_HAS_BFLOAT16;
#endif
}

typedef uint16_t hg_halves __attribute__((vector_size(HG_VECTOR_BYTES / 2), aligned(1), may_alias));

#define hg_prefetch_to_l2(p) __builtin_prefetch(p, 0, 2)

/* A vector of floats from as many bfloat16. */
HG_INLINE hg_vec hg_load_bfloat16(const void *p) {
#if defined(HG_AVX512) && !defined(HG_EMULATED)
    return (hg_vec)((hg_uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)p)) << 16);
#elif defined(HG_AVX2)
    return (hg_vec)((hg_uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)p)) << 16);
#else
    return (hg_vec)(__builtin_convertvector(*(const hg_halves *)p, hg_uvec) << 16);
#endif
}

#if !HG_HAS_BFLOAT16
/* To the nearest even, in the high half of each lane. A subnormal becomes zero, as on x86. */
HG_INLINE hg_uvec hg_round_lanes(hg_vec v) {
    hg_uvec bits = (hg_uvec)v, is_nan = (hg_uvec)(v != v);
    bits &= ~((hg_uvec)((bits & 0x7F800000) == 0) >> 1);
    hg_uvec rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (((bits | 0x400000) & is_nan) | (rounded & ~is_nan)) & 0xFFFF0000;
}

/* One of the two steps of x86's VDPBF16PS: a fused multiply-add that rounds to the nearest even,
 * and takes any subnormal input or result for zero. The product is exact in a double, whose sum
 * has bits enough that rounding it again does no harm. Scaling keeps all of a tiny result's bits. */
static inline float hg_model_step(uint32_t a, uint32_t b, float sum) {
    union { uint32_t bits; float value; } left = {a}, right = {b};
    float x = a & 0x7F800000 ? left.value : left.value * 0;
    float y = b & 0x7F800000 ? right.value : right.value * 0;
    double exact = (double)x * y + (__builtin_fabsf(sum) < 0x1p-126f ? sum * 0 : sum);
    return __builtin_fabsf((float)(exact * 0x1p64)) < 0x1p-62f ? (float)(exact * 0) : (float)exact;
}
#endif

/* Rounds two vectors, and pairs each element with its neighbour. */
HG_INLINE hg_vec hg_pair_along(hg_vec low, hg_vec high) {
#if defined(HG_BFLOAT16_X86)
    return (hg_vec)_mm512_cvtne2ps_pbh(high, low);
#elif defined(HG_BFLOAT16_ARM)
    return (hg_vec)vcvtq_high_bf16_f32(vcvtq_low_bf16_f32((float32x4_t)low), (float32x4_t)high);
#else
    hg_uvec first = hg_round_lanes(low), second = hg_round_lanes(high), pairs = {0};
    for (int i = 0; i < HG_LANES / 2; i++) {
        pairs[i] = first[2 * i] >> 16 | first[2 * i + 1];
        pairs[HG_LANES / 2 + i] = second[2 * i] >> 16 | second[2 * i + 1];
    }
    return (hg_vec)pairs;
#endif
}

/* Rounds two vectors, and pairs their elements lane by lane. */
HG_INLINE hg_vec hg_pair_across(hg_vec first, hg_vec second) {
#if defined(HG_BFLOAT16_X86)
    hg_ivec from = HG_LANE_NUMBERS | (HG_LANE_NUMBERS + HG_LANES) << 16;
    return (hg_vec)_mm512_permutexvar_epi16((__m512i)from, (__m512i)hg_pair_along(first, second));
#elif defined(HG_BFLOAT16_ARM)
    return (hg_vec)vzip1q_u16((uint16x8_t)vcvtq_low_bf16_f32((float32x4_t)first),
                              (uint16x8_t)vcvtq_low_bf16_f32((float32x4_t)second));
#else
    return (hg_vec)(hg_round_lanes(first) >> 16 | hg_round_lanes(second));
#endif
}

/* The pair at `p`, in every lane. */
HG_INLINE hg_vec hg_splat_pair(const hg_real *p) {
    hg_int bits;
    memcpy(&bits, p, sizeof bits);
    return (hg_vec)hg_splat_int(bits);
}

/* Adds the dot product of each lane's two pairs to its sum. Without the instruction, this is an
 * exact model of x86's. Arm's differs in the last bit, since it rounds to odd. */
#if HG_HAS_BFLOAT16
HG_INLINE hg_vec hg_dot_pairs(hg_vec a, hg_vec b, hg_vec sums) {
#if defined(HG_BFLOAT16_X86)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    return (hg_vec)vbfdotq_f32((float32x4_t)sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
#endif
}
#else
static __attribute__((noinline)) hg_vec hg_dot_pairs(hg_vec a, hg_vec b, hg_vec sums) {
    hg_uvec left = (hg_uvec)a, right = (hg_uvec)b;
    for (int i = 0; i < HG_LANES; i++) {
        float sum = hg_model_step(left[i] & 0xFFFF0000, right[i] & 0xFFFF0000, sums[i]);
        sums[i] = hg_model_step(left[i] << 16, right[i] << 16, sum);
    }
    return sums;
}
#endif

#endif
