/* No intrinsics: the compiler maps 128-bit vectors to whatever the baseline processor has. */
#include "narrow.h"

#define HG_REGISTERS 16
#define HG_HAS_FMA 0

HG_INLINE hg_vec hg_fma(hg_vec a, hg_vec b, hg_vec c) { return a * b + c; }
HG_INLINE hg_vec hg_sqrt(hg_vec v) {
    for (int i = 0; i < HG_LANES; i++)
        v[i] = HG_BITS == 32 ? __builtin_sqrtf(v[i]) : __builtin_sqrt(v[i]);
    return v;
}
/* Beside this number a float has no room for a fraction, so adding it rounds to even. */
HG_INLINE hg_vec hg_round(hg_vec v) {
    hg_vec whole = hg_splat(HG_BITS == 32 ? 0x1p23 : 0x1p52), size = hg_abs(v);
    return hg_select(hg_less(size, whole), hg_copy_sign(size + whole - whole, v), v);
}
HG_INLINE hg_vec hg_floor(hg_vec v) {
    hg_vec near = hg_round(v);
    return hg_select(hg_less(v, near), near - 1, near);
}
HG_INLINE hg_vec hg_ceil(hg_vec v) { return -hg_floor(-v); }
