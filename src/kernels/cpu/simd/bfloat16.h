/* Loading and storing bfloat16, and primitives on pairs of them. A pair fills one 32-bit lane, with
 * its first in the low half. */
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

typedef uint16_t hg_halves __attribute__((vector_size(2 * HG_LANES), aligned(1), may_alias));

/* Floats from a vector's worth of bfloat16, or from only `n` if that is fewer. */
HG_INLINE hg_vec hg_load_bfloat16(const void *p, int64_t n) {
#if defined(HG_AVX512) && !defined(HG_EMULATED) && HG_BITS == 32
    __m256i halves = n >= HG_LANES ? _mm256_loadu_si256((const __m256i *)p)
                                   : _mm256_maskz_loadu_epi16(hg_first_lanes(n), p);
    return (hg_vec)((hg_uvec)_mm512_cvtepu16_epi32(halves) << 16);
#else
    hg_halves halves = {0};
    if (n >= HG_LANES) halves = *(const hg_halves *)p;
    else memcpy(&halves, p, 2 * n);
#if defined(HG_AVX2) && HG_BITS == 32
    return (hg_vec)((hg_uvec)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    return (hg_vec)(__builtin_convertvector(halves, hg_uvec) << 16);
#endif
#endif
}

/* To the nearest even, in the high half of each lane. A NaN is cut short and kept quiet. */
HG_INLINE hg_uvec hg_round_bits(hg_vec v) {
    hg_uvec bits = (hg_uvec)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (hg_uvec)hg_select(hg_not_equal(v, v), (hg_vec)(bits | 0x400000), (hg_vec)rounded);
}

HG_INLINE void hg_store_bfloat16(void *p, hg_vec v, int64_t n) {
#if defined(HG_BFLOAT16_X86)
    hg_halves halves = (hg_halves)_mm512_cvtneps_pbh(v);
#else
    hg_halves halves = __builtin_convertvector(hg_round_bits(v) >> 16, hg_halves);
#endif
    if (n >= HG_LANES) *(hg_halves *)p = halves;
#if defined(HG_AVX512) && !defined(HG_EMULATED) && HG_BITS == 32
    else _mm256_mask_storeu_epi16(p, hg_first_lanes(n), (__m256i)halves);
#else
    else memcpy(p, &halves, 2 * n);
#endif
}

#if HG_BITS == 32
#if !HG_HAS_BFLOAT16
/* As x86 rounds a factor: a subnormal becomes zero. */
HG_INLINE hg_uvec hg_round_lanes(hg_vec v) {
    hg_uvec bits = (hg_uvec)v;
    return hg_round_bits((hg_vec)(bits & ~((hg_uvec)((bits & 0x7F800000) == 0) >> 1))) & 0xFFFF0000;
}
#endif

/* A step of x86's VDPBF16PS or TDPBF16PS: a fused multiply-add that rounds to the nearest even,
 * and takes any subnormal input or result for zero. The product is exact in a double, whose sum
 * has bits enough that rounding it again does no harm. Scaling keeps all of a tiny result's bits. */
static inline float hg_model_step(uint32_t a, uint32_t b, float sum) {
    union { uint32_t bits; float value; } left = {a}, right = {b};
    float x = a & 0x7F800000 ? left.value : left.value * 0;
    float y = b & 0x7F800000 ? right.value : right.value * 0;
    double exact = (double)x * y + (__builtin_fabsf(sum) < 0x1p-126f ? sum * 0 : sum);
    return __builtin_fabsf((float)(exact * 0x1p64)) < 0x1p-62f ? (float)(exact * 0) : (float)exact;
}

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

#endif
