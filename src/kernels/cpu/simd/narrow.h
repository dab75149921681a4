/* What the 128-bit targets share. They have no masked memory access. */
#if HG_BITS == 32
#define HG_LANE_NUMBERS ((hg_ivec){0, 1, 2, 3})
#else
#define HG_LANE_NUMBERS ((hg_ivec){0, 1})
#endif
#include "lane_masks.h"

HG_INLINE hg_vec hg_select(hg_mask m, hg_vec a, hg_vec b) {
    return (hg_vec)((m & (hg_ivec)a) | (~m & (hg_ivec)b));
}
HG_INLINE int hg_any(hg_mask m) {
    uint64_t halves[2];
    memcpy(halves, &m, sizeof halves);
    return (halves[0] | halves[1]) != 0;
}
HG_INLINE hg_vec hg_larger(hg_vec a, hg_vec b) { return hg_select(hg_less(b, a), a, b); }
HG_INLINE hg_vec hg_smaller(hg_vec a, hg_vec b) { return hg_select(hg_less(a, b), a, b); }
HG_INLINE void hg_stream(hg_real *p, hg_vec v) { hg_store(p, v); }
HG_INLINE void hg_finish_streaming(void) {}

HG_INLINE hg_vec hg_load_first(const hg_real *p, int64_t n) {
    hg_vec v = {0};
    for (int i = 0; i < HG_LANES; i++)
        if (i < n) v[i] = p[i];
    return v;
}
HG_INLINE void hg_store_first(hg_real *p, hg_vec v, int64_t n) {
    for (int i = 0; i < HG_LANES; i++)
        if (i < n) p[i] = v[i];
}

#if HG_BITS == 32
HG_INLINE hg_real hg_sum_lanes(hg_vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
HG_INLINE hg_vec hg_zip(hg_vec a, hg_vec b, const int upper) {
    return upper ? (hg_vec){a[2], b[2], a[3], b[3]} : (hg_vec){a[0], b[0], a[1], b[1]};
}
#else
HG_INLINE hg_real hg_sum_lanes(hg_vec v) { return v[0] + v[1]; }
HG_INLINE hg_vec hg_zip(hg_vec a, hg_vec b, const int upper) { return (hg_vec){a[upper], b[upper]}; }
#endif
HG_INLINE hg_real hg_max_lanes(hg_vec v) {
    hg_real largest = v[0];
    for (int i = 1; i < HG_LANES; i++) largest = v[i] > largest ? v[i] : largest;
    return largest;
}
#include "zip_transpose.h"
