#include <arm_neon.h>

#include "narrow.h"

#define HG_REGISTERS 32
#define HG_HAS_FMA 1
#if HG_BITS == 32
#define HG_OP(name) name##_f32
#else
#define HG_OP(name) name##_f64
#endif

HG_INLINE hg_vec hg_fma(hg_vec a, hg_vec b, hg_vec c) { return HG_OP(vfmaq)(c, a, b); }
HG_INLINE hg_vec hg_sqrt(hg_vec v) { return HG_OP(vsqrtq)(v); }
HG_INLINE hg_vec hg_floor(hg_vec v) { return HG_OP(vrndmq)(v); }
HG_INLINE hg_vec hg_ceil(hg_vec v) { return HG_OP(vrndpq)(v); }
HG_INLINE hg_vec hg_round(hg_vec v) { return HG_OP(vrndnq)(v); }
