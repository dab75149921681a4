/* What AVX2 and AVX-512 spell alike. The includer defines HG_OP to name an intrinsic. */
#define HG_HAS_FMA 1

HG_INLINE hg_vec hg_fma(hg_vec a, hg_vec b, hg_vec c) { return HG_OP(fmadd)(a, b, c); }
HG_INLINE hg_vec hg_larger(hg_vec a, hg_vec b) { return HG_OP(max)(a, b); }
HG_INLINE hg_vec hg_smaller(hg_vec a, hg_vec b) { return HG_OP(min)(a, b); }
HG_INLINE hg_vec hg_sqrt(hg_vec v) { return HG_OP(sqrt)(v); }
HG_INLINE void hg_stream(hg_real *p, hg_vec v) { HG_OP(stream)(p, v); }
HG_INLINE void hg_finish_streaming(void) { _mm_sfence(); }
HG_INLINE hg_vec hg_floor(hg_vec v) { return HG_ROUND(v, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC); }
HG_INLINE hg_vec hg_ceil(hg_vec v) { return HG_ROUND(v, _MM_FROUND_CEIL | _MM_FROUND_NO_EXC); }
HG_INLINE hg_vec hg_round(hg_vec v) { return HG_ROUND(v, _MM_FROUND_NINT | _MM_FROUND_NO_EXC); }
