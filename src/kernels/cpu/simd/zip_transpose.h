/* Interleaving the first half of the rows with the second, log2(lanes) times, transposes them. */
HG_INLINE void hg_transpose(hg_vec *rows) {
    hg_vec zipped[HG_LANES];
    _Pragma("GCC unroll 4") for (int round = 0; round < __builtin_ctz(HG_LANES); round++) {
        _Pragma("GCC unroll 16") for (int i = 0; i < HG_LANES; i++)
            zipped[i] = hg_zip(rows[i / 2], rows[i / 2 + HG_LANES / 2], i % 2);
        _Pragma("GCC unroll 16") for (int i = 0; i < HG_LANES; i++) rows[i] = zipped[i];
    }
}
