/* Primitives for copying and multiplying matrices. */
#ifndef HG_MATRIX_H
#define HG_MATRIX_H

#include "simd.h"

/* A tile of 6 rows leaves a quarter of the registers for its operands. */
#define HG_TILE_VECTORS (HG_REGISTERS / 8)
#define HG_PANEL (HG_TILE_VECTORS * HG_LANES)

/* Stops the compiler from loading a vector again for each of its uses. */
#if defined(__x86_64__) && !defined(HG_EMULATED)
#define hg_keep_in_register(v) __asm__("" : "+v"(v))
#else
#define hg_keep_in_register(v) ((void)0)
#endif

/* Stops the compiler from turning one index into a pointer for each row, each with its own add. */
#define hg_keep_as_index(i) __asm__("" : "+r"(i))

#define hg_prefetch_to_l2(p) __builtin_prefetch(p, 0, 2)

/* Every second element. It reads nothing past the last of them. */
HG_INLINE hg_vec hg_load_alternate(const hg_real *p) {
#if defined(HG_AVX512)
    hg_ivec from = 2 * HG_LANE_NUMBERS - (hg_ivec)(HG_LANE_NUMBERS >= HG_LANES / 2);
    return HG_OP(permutex2var)(hg_load(p), (__m512i)from, hg_load(p + HG_LANES - 1));
#elif defined(HG_AVX2)
    hg_vec mixed = HG_OP(shuffle)(hg_load(p), hg_load(p + HG_LANES - 1), HG_BITS == 32 ? 0xd8 : 10);
    return (hg_vec)_mm256_permute4x64_pd((__m256d)mixed, 0xd8);
#else
    hg_vec v = {0};
    for (int i = 0; i < HG_LANES; i++) v[i] = p[2 * i];
    return v;
#endif
}

typedef hg_real hg_four __attribute__((vector_size(HG_BITS / 2), aligned(1), may_alias));

/* Writes the sums of the lanes of four vectors to `place`, or adds them to what is there. */
HG_INLINE void hg_sum_four(hg_real *place, const hg_vec *v, int adding) {
#if defined(HG_AVX512) || defined(HG_AVX2)
    hg_vec ab = HG_OP(unpacklo)(v[0], v[1]) + HG_OP(unpackhi)(v[0], v[1]);
    hg_vec cd = HG_OP(unpacklo)(v[2], v[3]) + HG_OP(unpackhi)(v[2], v[3]);
#if HG_BITS == 32
    hg_vec mixed = HG_OP(shuffle)(ab, cd, 0x44) + HG_OP(shuffle)(ab, cd, 0xee);
#if defined(HG_AVX512)
    __m256 half = _mm512_castps512_ps256(mixed) + _mm512_extractf32x8_ps(mixed, 1);
#else
    __m256 half = mixed;
#endif
    hg_four sums = _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#else
#if defined(HG_AVX512)
    __m256d low = _mm512_castpd512_pd256(ab) + _mm512_extractf64x4_pd(ab, 1);
    __m256d high = _mm512_castpd512_pd256(cd) + _mm512_extractf64x4_pd(cd, 1);
#else
    __m256d low = ab, high = cd;
#endif
    hg_four sums = _mm256_permute2f128_pd(low, high, 0x21) + _mm256_blend_pd(low, high, 12);
#endif
#else
    hg_four sums = {hg_sum_lanes(v[0]), hg_sum_lanes(v[1]), hg_sum_lanes(v[2]), hg_sum_lanes(v[3])};
#endif
    if (adding) sums += *(hg_four *)place;
    *(hg_four *)place = sums;
}

#endif
