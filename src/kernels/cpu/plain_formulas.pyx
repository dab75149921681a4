"""Elementwise formulas that involve integers or booleans: plain loops, vectorised by the compiler.

Tables are indexed by dtype. A boolean is a byte, and true unless zero.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from .._call cimport BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8
from .block cimport Block

ctypedef fused integer:
    uint8_t
    int32_t
    int64_t

ctypedef fused number:
    uint8_t
    int32_t
    int64_t
    float
    double

ctypedef fused other_number:
    uint8_t
    int32_t
    int64_t
    float
    double

# The first parameter chooses the formula within a loop.
cdef enum:
    ADD, SUBTRACT, MULTIPLY, MAXIMUM, MINIMUM
    EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL


cdef inline void* row_of(const Block* block, int operand, int64_t row) noexcept nogil:
    return block.data[operand] + row * block.row_bytes[operand]


cdef inline void combine_row(
    integer* out, const integer* a, const integer* b, int64_t count, int formula
) noexcept nogil:
    cdef int64_t i
    # Unsigned arithmetic wraps around, as NumPy's does.
    if formula == ADD:
        for i in range(count):
            out[i] = <integer>(<uint64_t>a[i] + <uint64_t>b[i])
    elif formula == SUBTRACT:
        for i in range(count):
            out[i] = <integer>(<uint64_t>a[i] - <uint64_t>b[i])
    elif formula == MULTIPLY:
        for i in range(count):
            out[i] = <integer>(<uint64_t>a[i] * <uint64_t>b[i])
    elif formula == MAXIMUM:
        for i in range(count):
            out[i] = max(a[i], b[i])
    else:
        for i in range(count):
            out[i] = min(a[i], b[i])


cdef inline void compare_row(
    uint8_t* out, const number* a, const number* b, int64_t count, int formula
) noexcept nogil:
    cdef int64_t i
    cdef bint negated = formula == NOT_EQUAL
    if formula == GREATER or formula == GREATER_EQUAL:
        a, b = b, a
    if formula == LESS or formula == GREATER:
        for i in range(count):
            out[i] = a[i] < b[i]
    elif formula == LESS_EQUAL or formula == GREATER_EQUAL:
        for i in range(count):
            out[i] = a[i] <= b[i]
    else:
        for i in range(count):
            out[i] = (a[i] == b[i]) ^ negated


cdef inline void choose_row(
    integer* out, const uint8_t* condition, const integer* a, const integer* b, int64_t count
) noexcept nogil:
    cdef int64_t i
    cdef integer if_true, if_false
    for i in range(count):
        if_true, if_false = a[i], b[i]
        out[i] = if_true if condition[i] else if_false


cdef inline void cast_row(other_number* out, const number* a, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        out[i] = <other_number>a[i]


cdef inline void cast_from(
    void* out, const number* a, int64_t count, int dtype, bint truth
) noexcept nogil:
    cdef int64_t i
    if dtype == BOOL:
        for i in range(count):
            (<uint8_t*>out)[i] = a[i] != 0
    elif dtype == UINT8:
        cast_row(<uint8_t*>out, a, count)
    elif dtype == INT32:
        cast_row(<int32_t*>out, a, count)
    elif dtype == INT64:
        cast_row(<int64_t*>out, a, count)
    elif dtype == FLOAT32:
        cast_row(<float*>out, a, count)
    else:
        cast_row(<double*>out, a, count)


cdef void combine(const Block* block) noexcept nogil:
    """Parameters: the formula, and the dtype."""
    cdef int formula = <int>block.parameters[0], dtype = <int>block.parameters[1]
    cdef int64_t row, count = block.columns
    for row in range(block.rows):
        out, a, b = row_of(block, 0, row), row_of(block, 1, row), row_of(block, 2, row)
        if dtype == INT64:
            combine_row(<int64_t*>out, <int64_t*>a, <int64_t*>b, count, formula)
        elif dtype == INT32:
            combine_row(<int32_t*>out, <int32_t*>a, <int32_t*>b, count, formula)
        else:
            combine_row(<uint8_t*>out, <uint8_t*>a, <uint8_t*>b, count, formula)
