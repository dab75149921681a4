/* Comparisons where a mask is a vector whose lanes are all ones or all zeros. */
typedef hg_ivec hg_mask;

HG_INLINE hg_mask hg_less(hg_vec a, hg_vec b) { return (hg_mask)(a < b); }
HG_INLINE hg_mask hg_less_equal(hg_vec a, hg_vec b) { return (hg_mask)(a <= b); }
HG_INLINE hg_mask hg_equal(hg_vec a, hg_vec b) { return (hg_mask)(a == b); }
HG_INLINE hg_mask hg_not_equal(hg_vec a, hg_vec b) { return (hg_mask)(a != b); }
HG_INLINE hg_mask hg_first_lanes(int64_t n) { return (hg_mask)(HG_LANE_NUMBERS < (hg_int)n); }
