/* The vector type and its primitives, for the instruction set and float width being compiled.
 * Arithmetic and bit operators come from the compiler's vector extension. */
#ifndef HG_SIMD_H
#define HG_SIMD_H

#include <stdint.h>
#include <string.h>

#ifdef HG_EMULATED /* inlining all of that would take minutes to compile */
#define HG_INLINE static inline
#else
#define HG_INLINE static inline __attribute__((always_inline))

/* Kernels specialise an inline function by calling it with constants, so it must be inlined. */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif

#if HG_BITS == 32
typedef float hg_real;
typedef int32_t hg_int;
typedef uint32_t hg_uint;
#else
typedef double hg_real;
typedef int64_t hg_int;
typedef uint64_t hg_uint;
#endif

#if defined(HG_AVX512)
#define HG_VECTOR_BYTES 64
#elif defined(HG_AVX2)
#define HG_VECTOR_BYTES 32
#else
#define HG_VECTOR_BYTES 16
#endif
#define HG_LANES (HG_VECTOR_BYTES * 8 / HG_BITS)

typedef hg_real hg_vec __attribute__((vector_size(HG_VECTOR_BYTES)));
typedef hg_int hg_ivec __attribute__((vector_size(HG_VECTOR_BYTES)));
typedef hg_uint hg_uvec __attribute__((vector_size(HG_VECTOR_BYTES)));
typedef hg_vec hg_loose_vec __attribute__((aligned(1), may_alias));

HG_INLINE hg_vec hg_load(const hg_real *p) { return *(const hg_loose_vec *)p; }
HG_INLINE void hg_store(hg_real *p, hg_vec v) { *(hg_loose_vec *)p = v; }
HG_INLINE hg_vec hg_splat(hg_real x) { return x - (hg_vec){0}; }
HG_INLINE hg_ivec hg_splat_int(hg_int x) { return x + (hg_ivec){0}; }
HG_INLINE hg_ivec hg_to_bits(hg_vec v) { return (hg_ivec)v; }
HG_INLINE hg_vec hg_from_bits(hg_ivec v) { return (hg_vec)v; }
HG_INLINE hg_vec hg_to_real(hg_ivec v) { return __builtin_convertvector(v, hg_vec); }
HG_INLINE hg_vec hg_abs(hg_vec v) { return (hg_vec)((hg_ivec)v & ~(hg_ivec)hg_splat(-0.0)); }
HG_INLINE hg_vec hg_copy_sign(hg_vec size, hg_vec sign) {
    return (hg_vec)((hg_ivec)hg_abs(size) | ((hg_ivec)sign & (hg_ivec)hg_splat(-0.0)));
}
#define hg_shift_left(v, n) ((hg_ivec)((hg_uvec)(v) << (n)))
#define hg_shift_right(v, n) ((hg_ivec)((hg_uvec)(v) >> (n)))
#define hg_lane(v, i) ((v)[i])
#define hg_prefetch(p) __builtin_prefetch(p)

#if defined(HG_AVX512)
#include "avx512.h"
#elif defined(HG_AVX2)
#include "avx2.h"
#elif defined(HG_NEON)
#include "neon.h"
#else
#include "generic.h"
#endif

#endif
