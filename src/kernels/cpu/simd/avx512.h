#ifdef HG_EMULATED
#include "avx512_emulation.h"
#else
#include <immintrin.h>
#endif

#define HG_REGISTERS 32
#define HG_ROUND HG_OP(roundscale)
#if HG_BITS == 32
#define HG_OP(name) _mm512_##name##_ps
#define HG_COMPARE _mm512_cmp_ps_mask
#define HG_LANE_NUMBERS ((hg_ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
typedef __mmask16 hg_mask;
#else
#define HG_OP(name) _mm512_##name##_pd
#define HG_COMPARE _mm512_cmp_pd_mask
#define HG_LANE_NUMBERS ((hg_ivec){0, 1, 2, 3, 4, 5, 6, 7})
typedef __mmask8 hg_mask;
#endif
#include "x86.h"

HG_INLINE hg_mask hg_less(hg_vec a, hg_vec b) { return HG_COMPARE(a, b, _CMP_LT_OQ); }
HG_INLINE hg_mask hg_less_equal(hg_vec a, hg_vec b) { return HG_COMPARE(a, b, _CMP_LE_OQ); }
HG_INLINE hg_mask hg_equal(hg_vec a, hg_vec b) { return HG_COMPARE(a, b, _CMP_EQ_OQ); }
HG_INLINE hg_mask hg_not_equal(hg_vec a, hg_vec b) { return HG_COMPARE(a, b, _CMP_NEQ_UQ); }
HG_INLINE hg_vec hg_select(hg_mask m, hg_vec a, hg_vec b) { return HG_OP(mask_blend)(m, b, a); }
HG_INLINE int hg_any(hg_mask m) { return m != 0; }
HG_INLINE hg_mask hg_first_lanes(int64_t n) { return (hg_mask)((1u << n) - 1); }

HG_INLINE hg_vec hg_load_first(const hg_real *p, int64_t n) {
    return HG_OP(maskz_loadu)(hg_first_lanes(n), p);
}
HG_INLINE void hg_store_first(hg_real *p, hg_vec v, int64_t n) {
    HG_OP(mask_storeu)(p, hg_first_lanes(n), v);
}
HG_INLINE hg_real hg_sum_lanes(hg_vec v) { return HG_OP(reduce_add)(v); }
HG_INLINE hg_real hg_max_lanes(hg_vec v) { return HG_OP(reduce_max)(v); }

HG_INLINE hg_vec hg_zip(hg_vec a, hg_vec b, const int upper) {
    hg_ivec from = (HG_LANE_NUMBERS >> 1) + (HG_LANE_NUMBERS & 1) * HG_LANES + upper * HG_LANES / 2;
    return HG_OP(permutex2var)(a, (__m512i)from, b);
}
#include "zip_transpose.h"
