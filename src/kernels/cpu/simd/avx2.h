#include <immintrin.h>

#define HG_REGISTERS 16
#define HG_ROUND HG_OP(round)
#if HG_BITS == 32
#define HG_OP(name) _mm256_##name##_ps
#define HG_LANE_NUMBERS ((hg_ivec){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define HG_OP(name) _mm256_##name##_pd
#define HG_LANE_NUMBERS ((hg_ivec){0, 1, 2, 3})
#endif
#include "lane_masks.h"
#include "x86.h"

HG_INLINE hg_vec hg_select(hg_mask m, hg_vec a, hg_vec b) { return HG_OP(blendv)(b, a, (hg_vec)m); }
HG_INLINE int hg_any(hg_mask m) { return HG_OP(movemask)((hg_vec)m) != 0; }

HG_INLINE hg_vec hg_load_first(const hg_real *p, int64_t n) {
    return HG_OP(maskload)(p, (__m256i)hg_first_lanes(n));
}
/* In pieces, because AMD's masked store takes tens of cycles. */
HG_INLINE void hg_store_first(hg_real *p, hg_vec v, int64_t n) {
    if (n == HG_LANES) {
        hg_store(p, v);
        return;
    }
    int64_t bytes = n * sizeof(hg_real);
    char *place = (char *)p;
    __m128 part = _mm256_castps256_ps128((__m256)v);
    if (bytes & 16) {
        _mm_storeu_ps((float *)place, part);
        part = _mm256_extractf128_ps((__m256)v, 1);
        place += 16;
    }
    if (bytes & 8) {
        memcpy(place, &part, 8);
        part = _mm_movehl_ps(part, part);
        place += 8;
    }
    if (bytes & 4) memcpy(place, &part, 4);
}

#if HG_BITS == 32
#define HG_FOLD(combine, v)                                     \
    v = combine(v, _mm256_permute2f128_ps(v, v, 1));            \
    v = combine(v, _mm256_permute_ps(v, 0x4e));                 \
    return combine(v, _mm256_permute_ps(v, 0xb1))[0]
#else
#define HG_FOLD(combine, v)                                     \
    v = combine(v, _mm256_permute2f128_pd(v, v, 1));            \
    return combine(v, _mm256_permute_pd(v, 5))[0]
#endif
HG_INLINE hg_real hg_sum_lanes(hg_vec v) { HG_FOLD(HG_OP(add), v); }
HG_INLINE hg_real hg_max_lanes(hg_vec v) { HG_FOLD(HG_OP(max), v); }

/* Transposes the four square quarters within 128-bit halves, then exchanges two of them. */
HG_INLINE void hg_transpose(hg_vec *rows) {
    enum { HALF = HG_LANES / 2 };
    hg_vec zipped[HG_LANES];
    _Pragma("GCC unroll 2") for (int round = 0; round < __builtin_ctz(HALF); round++) {
        _Pragma("GCC unroll 8") for (int i = 0; i < HG_LANES; i++) {
            const hg_vec *from = rows + i / HALF * HALF + i % HALF / 2;
            zipped[i] = i % 2 ? HG_OP(unpackhi)(from[0], from[HALF / 2])
                              : HG_OP(unpacklo)(from[0], from[HALF / 2]);
        }
        _Pragma("GCC unroll 8") for (int i = 0; i < HG_LANES; i++) rows[i] = zipped[i];
    }
    _Pragma("GCC unroll 4") for (int i = 0; i < HALF; i++) {
        rows[i] = HG_OP(permute2f128)(zipped[i], zipped[i + HALF], 0x20);
        rows[i + HALF] = HG_OP(permute2f128)(zipped[i], zipped[i + HALF], 0x31);
    }
}
