/* AVX-512's intrinsics for a processor that has none, so that tests can run that source anywhere.
 * SIMDe supplies most. The rest are those that Debian's version lacks, or gets wrong. */
#include <math.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512/blend.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#define __mmask8 simde__mmask8
#define __mmask16 simde__mmask16
#ifndef _MM_FROUND_NO_EXC
#define _MM_FROUND_NO_EXC SIMDE_MM_FROUND_NO_EXC
#endif

static inline hg_vec emulated_maskz_loadu(unsigned lanes, const hg_real *p) {
    hg_vec v = {0};
    for (int i = 0; i < HG_LANES; i++)
        if (lanes >> i & 1) v[i] = p[i];
    return v;
}

static inline void emulated_mask_storeu(hg_real *p, unsigned lanes, hg_vec v) {
    for (int i = 0; i < HG_LANES; i++)
        if (lanes >> i & 1) p[i] = v[i];
}

/* The real one faults at an address that is not aligned. */
static inline void emulated_stream(hg_real *p, hg_vec v) {
    if ((uintptr_t)p % HG_VECTOR_BYTES) __builtin_trap();
    hg_store(p, v);
}

/* The upper half of the lanes is folded onto the lower, again and again. */
static inline hg_real emulated_reduce(hg_vec v, int adding) {
    for (int half = HG_LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            v[i] = adding ? v[i + half] + v[i] : v[i + half] > v[i] ? v[i + half] : v[i];
    return v[0];
}

/* SIMDe works out the power of two first, which can overflow where the product does not. */
static inline hg_vec emulated_scalef(hg_vec v, hg_vec power) {
    for (int i = 0; i < HG_LANES; i++)
        v[i] = isfinite(power[i]) ? ldexp(v[i], fmax(fmin(floor(power[i]), 9999), -9999))
                                  : v[i] * exp2(power[i]);
    return v;
}

/* SIMDe's macro misreads a mode that is written as `a | b`. The low two bits give the direction. */
static inline hg_vec emulated_roundscale(hg_vec v, int mode) {
    static double (*const rounded[])(double) = {nearbyint, floor, ceil, trunc};
    for (int i = 0; i < HG_LANES; i++) v[i] = rounded[mode & 3](v[i]);
    return v;
}

#define _mm512_maskz_loadu_ps emulated_maskz_loadu
#define _mm512_maskz_loadu_pd emulated_maskz_loadu
#define _mm512_mask_storeu_ps emulated_mask_storeu
#define _mm512_mask_storeu_pd emulated_mask_storeu
#define _mm512_stream_ps emulated_stream
#define _mm512_stream_pd emulated_stream
#define _mm512_reduce_add_ps(v) emulated_reduce(v, 1)
#define _mm512_reduce_add_pd(v) emulated_reduce(v, 1)
#define _mm512_reduce_max_ps(v) emulated_reduce(v, 0)
#define _mm512_reduce_max_pd(v) emulated_reduce(v, 0)
#define _mm512_roundscale_ps emulated_roundscale
#define _mm512_roundscale_pd emulated_roundscale
#define _mm512_scalef_ps emulated_scalef
#define _mm512_scalef_pd emulated_scalef
#define _mm512_extractf32x8_ps(v, half) ((__m256)_mm512_extractf64x4_pd((__m512d)(v), half))

/* Without the instruction SIMDe rounds twice, and the kernels count on once. */
#ifndef __FMA__
static inline hg_vec emulated_fmadd(hg_vec a, hg_vec b, hg_vec c) {
    for (int i = 0; i < HG_LANES; i++)
        c[i] = HG_BITS == 32 ? fmaf(a[i], b[i], c[i]) : fma(a[i], b[i], c[i]);
    return c;
}
#undef _mm512_fmadd_ps
#undef _mm512_fmadd_pd
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_fmadd_pd emulated_fmadd
#endif
