# Transposing items of 8 bytes, which the float32 vectors of an any_dtype family cannot.

cdef extern from * nogil:
    """
    typedef uint64_t hg_two_items __attribute__((vector_size(16), aligned(1), may_alias));

    static inline void hg_transpose_2x2(
        uint64_t *target, int64_t to, const uint64_t *source, int64_t by
    ) {
        hg_two_items a = *(const hg_two_items *)source, b = *(const hg_two_items *)(source + by);
        *(hg_two_items *)target = (hg_two_items){a[0], b[0]};
        *(hg_two_items *)(target + to) = (hg_two_items){a[1], b[1]};
    }
    """
    void transpose_2x2 "hg_transpose_2x2"(
        uint64_t* target, int64_t to, const uint64_t* source, int64_t by
    )


cdef void transpose_wide(
    uint64_t* target, int64_t to, const uint64_t* source, int64_t by, int64_t rows, int64_t columns
) noexcept nogil:
    """From dense columns to dense rows, at least 8 by 2. A ragged end overlaps the one before."""
    cdef int64_t row = 0, column, pair
    while row < rows:
        row, column = min(row, rows - 8), 0
        while column < columns:
            column = min(column, columns - 2)
            for pair in range(row, row + 8, 2):
                transpose_2x2(target + pair * to + column, to, source + column * by + pair, by)
            column += 2
        row += 8
