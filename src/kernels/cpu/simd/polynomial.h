/* What vector_math.pxi needs beyond the primitives. */
#ifndef HG_POLYNOMIAL_H
#define HG_POLYNOMIAL_H

#include "simd.h"

HG_INLINE hg_vec hg_horner(hg_vec x, const double *coefficients, const int count) {
    hg_vec total = hg_splat(coefficients[count - 1]);
    _Pragma("GCC unroll 32") for (int i = count - 2; i >= 0; i--)
        total = hg_fma(total, x, hg_splat(coefficients[i]));
    return total;
}
#define hg_polynomial(x, ...) \
    hg_horner(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

/* Where one instruction multiplies by a power of two. Elsewhere the macro is never reached. */
#ifdef HG_AVX512
#define HG_HAS_SCALE 1
#define hg_scale(v, power) HG_OP(scalef)(v, power)
#else
#define HG_HAS_SCALE 0
#define hg_scale(v, power) (v)
#endif

#endif
