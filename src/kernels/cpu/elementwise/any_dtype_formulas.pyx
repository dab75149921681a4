"""Elementwise formulas that involve integers or booleans: plain loops, vectorised by the compiler.

A boolean is a byte, and true unless zero.
"""
from libc.math cimport floor
from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint8_t, uint64_t

from ..._call cimport BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, item_size
from ...system.debug cimport count_path
from ..elements cimport integer, number
from .block cimport Block


cdef extern from *:
    """
    #ifdef __AVX512DQ__
    #define HG_HAS_WIDE_CASTS 1
    #else
    #define HG_HAS_WIDE_CASTS 0
    #endif
    #define hg_high_product(a, b) ((uint64_t)((unsigned __int128)(a) * (b) >> 64))
    """
    uint64_t high_product "hg_high_product"(uint64_t a, uint64_t b) nogil
    const bint HAS_WIDE_CASTS "HG_HAS_WIDE_CASTS"  # between vectors of int64 and of double

ctypedef fused other_number:
    uint8_t
    int32_t
    int64_t
    float
    double

# The first parameter chooses the formula within a loop.
cdef enum:
    ADD, SUBTRACT, MULTIPLY, MAXIMUM, MINIMUM, POW, FLOOR_DIVIDE, REMAINDER, COPY
    AND, OR, XOR, LEFT_SHIFT, RIGHT_SHIFT
    EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, IS_NAN, IS_INF, IS_FINITE, IS_ZERO

cdef enum:
    DIVISION_RUN = 512


cdef inline void* row_of(const Block* block, int operand, int64_t row) noexcept nogil:
    return block.data[operand] + row * block.row_bytes[operand]


cdef inline uint64_t power(int64_t base, int64_t exponent) noexcept nogil:
    """A negative power is the true one with its fraction dropped, as in PyTorch."""
    cdef uint64_t result = 1, factor = base, left = exponent
    if exponent < 0 and base != 1 and base != -1:
        return 0
    while left:
        result *= factor if left & 1 else 1
        factor *= factor
        left >>= 1
    return result


cdef inline int64_t divide_whole(int64_t a, int64_t b, bint remainder) noexcept nogil:
    """Python's // or %. Dividing by zero gives zero, as in NumPy."""
    if b == 0 or b == -1:
        return 0 if remainder or b == 0 else <int64_t>(0 - <uint64_t>a)
    cdef int64_t rest = a % b
    cdef bint rounded_up = rest != 0 and (rest < 0) != (b < 0)
    return rest + b * rounded_up if remainder else a // b - rounded_up


cdef union Word:
    int64_t bits
    double real


cdef inline double small_to_double(int64_t x) noexcept nogil:
    """Below 2**51 in size. Only AVX-512 can vectorise the cast."""
    cdef Word word
    word.real = 1.5 * 2.0 ** 52  # whose last bit is worth 1
    word.bits += x
    return word.real - 1.5 * 2.0 ** 52


cdef inline int64_t small_to_integer(double whole) noexcept nogil:
    cdef Word word, origin
    word.real, origin.real = whole + 1.5 * 2.0 ** 52, 1.5 * 2.0 ** 52
    return word.bits - origin.bits


cdef inline int64_t divide_small(int64_t a, int64_t b, bint remainder) noexcept nogil:
    """The same in steps that vectorise, up to 2**51 in size and for a divisor that is not zero.

    Below 2**53, a rounded quotient never crosses a whole number.
    """
    cdef double dividend = small_to_double(a), divisor = small_to_double(b)
    cdef double quotient = floor(dividend / divisor)
    return small_to_integer(dividend - quotient * divisor if remainder else quotient)


cdef inline int64_t divide_large(int64_t a, int64_t b, bint remainder) noexcept nogil:
    """For any dividend. An estimate that is a little too small, so that it cannot overflow, brings
    it down to where doubles are exact.
    """
    if not HAS_WIDE_CASTS:
        return divide_whole(a, b, remainder)
    cdef int64_t estimate = <int64_t>(<double>a / <double>b * (1 - 2.0 ** -50))
    a -= estimate * b
    cdef int64_t quotient = <int64_t>(<double>a / <double>b), rest = a - quotient * b
    cdef int64_t rounded_up = (rest != 0) & ((rest ^ b) < 0)
    return rest + (b & -rounded_up) if remainder else estimate + quotient - rounded_up


cdef inline void divide_by_one_number(
    integer* out, const integer* a, int64_t b, int64_t count, bint remainder
) noexcept nogil:
    """Multiply by a positive divisor's reciprocal, which gives the quotient or one less."""
    cdef uint64_t reciprocal = UINT64_MAX // <uint64_t>b, size, quotient
    cdef int64_t i, flip
    for i in range(count):
        flip = <int64_t>a[i] >> 63  # a // b is ~(~a // b)
        size = a[i] ^ flip
        quotient = high_product(size, reciprocal)
        quotient = (quotient + (size - quotient * b >= <uint64_t>b)) ^ flip
        out[i] = <integer>(a[i] - quotient * b if remainder else quotient)


cdef inline void divide_row(
    integer* out, const integer* a, const integer* b, int64_t count, bint remainder
) noexcept nogil:
    cdef uint64_t limit = <uint64_t>1 << 51, dividends = 0, divisors = 0, differences = 0
    cdef int64_t i
    for i in range(count):
        dividends |= <uint64_t>a[i] + limit
        divisors |= <uint64_t>b[i] + limit | <uint64_t>(b[i] == 0) << 63
        differences |= b[i] ^ b[0]
    if divisors >= 2 * limit:
        count_path("integer division: one by one")
        for i in range(count):
            out[i] = <integer>divide_whole(a[i], b[i], remainder)
    elif dividends < 2 * limit:
        for i in range(count):
            out[i] = <integer>divide_small(a[i], b[i], remainder)
    elif not (HAS_WIDE_CASTS or differences) and b[0] > 0:
        count_path("integer division: large dividends by one number")
        divide_by_one_number(out, a, b[0], count, remainder)
    else:
        count_path("integer division: large dividends")
        for i in range(count):
            out[i] = <integer>divide_large(a[i], b[i], remainder)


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
    elif formula == MINIMUM:
        for i in range(count):
            out[i] = min(a[i], b[i])
    elif formula == COPY:
        for i in range(count):
            out[i] = a[i]
    elif formula == AND:
        for i in range(count):
            out[i] = a[i] & b[i]
    elif formula == OR:
        for i in range(count):
            out[i] = a[i] | b[i]
    elif formula == XOR:
        for i in range(count):
            out[i] = a[i] ^ b[i]
    # As in NumPy, a count that is negative or too large shifts every bit out.
    elif formula == LEFT_SHIFT:
        for i in range(count):
            out[i] = <integer>(<uint64_t>a[i] << b[i]) if <uint64_t>b[i] < 64 else 0
    elif formula == RIGHT_SHIFT:
        for i in range(count):
            out[i] = <integer>(<int64_t>a[i] >> min(<uint64_t>b[i], <uint64_t>63))
    elif formula == POW:
        for i in range(count):
            out[i] = <integer>power(a[i], b[i])
    else:
        while count > 0:  # in runs that stay in L1 between being checked and being divided
            if formula == REMAINDER:
                divide_row(out, a, b, min(count, DIVISION_RUN), True)
            else:
                divide_row(out, a, b, min(count, DIVISION_RUN), False)
            out, a, b = out + <int>DIVISION_RUN, a + <int>DIVISION_RUN, b + <int>DIVISION_RUN
            count -= DIVISION_RUN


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
    elif formula == IS_NAN:
        for i in range(count):
            out[i] = a[i] != a[i]
    elif formula == IS_ZERO:
        for i in range(count):
            out[i] = a[i] == 0
    elif formula == IS_FINITE:
        for i in range(count):
            out[i] = a[i] - a[i] == 0
    elif formula == IS_INF:
        for i in range(count):
            out[i] = (a[i] - a[i] != 0) & (a[i] == a[i])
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


cdef inline void cast_from(void* out, const number* a, int64_t count, int dtype) noexcept nogil:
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
    cdef int formula = <int>block.parameters[0], dtype = <int>block.parameters[1]
    cdef int64_t row, count = block.columns
    for row in range(block.rows):
        out, a = row_of(block, 0, row), row_of(block, 1, row)
        b = a if formula == COPY else row_of(block, 2, row)
        if dtype == INT64:
            combine_row(<int64_t*>out, <int64_t*>a, <int64_t*>b, count, formula)
        elif dtype == INT32:
            combine_row(<int32_t*>out, <int32_t*>a, <int32_t*>b, count, formula)
        else:
            combine_row(<uint8_t*>out, <uint8_t*>a, <uint8_t*>b, count, formula)


cdef void compare(const Block* block) noexcept nogil:
    cdef int formula = <int>block.parameters[0], dtype = <int>block.parameters[1]
    cdef int64_t row, count = block.columns
    for row in range(block.rows):
        out, a = <uint8_t*>row_of(block, 0, row), row_of(block, 1, row)
        b = a if formula >= IS_NAN else row_of(block, 2, row)
        if dtype == FLOAT32:
            compare_row(out, <float*>a, <float*>b, count, formula)
        elif dtype == FLOAT64:
            compare_row(out, <double*>a, <double*>b, count, formula)
        elif dtype == INT64:
            compare_row(out, <int64_t*>a, <int64_t*>b, count, formula)
        elif dtype == INT32:
            compare_row(out, <int32_t*>a, <int32_t*>b, count, formula)
        else:
            compare_row(out, <uint8_t*>a, <uint8_t*>b, count, formula)


cdef void choose(const Block* block) noexcept nogil:
    cdef int64_t size = item_size(<int>block.parameters[1]), row, count = block.columns
    for row in range(block.rows):
        out, condition = row_of(block, 0, row), <uint8_t*>row_of(block, 1, row)
        a, b = row_of(block, 2, row), row_of(block, 3, row)
        if size == 8:
            choose_row(<int64_t*>out, condition, <int64_t*>a, <int64_t*>b, count)
        elif size == 4:
            choose_row(<int32_t*>out, condition, <int32_t*>a, <int32_t*>b, count)
        else:
            choose_row(<uint8_t*>out, condition, <uint8_t*>a, <uint8_t*>b, count)


cdef void cast(const Block* block) noexcept nogil:
    """The first parameter is the output's dtype."""
    cdef int target = <int>block.parameters[0], dtype = <int>block.parameters[1]
    cdef int64_t row, count = block.columns
    for row in range(block.rows):
        out, a = row_of(block, 0, row), row_of(block, 1, row)
        if dtype == FLOAT32:
            cast_from(out, <float*>a, count, target)
        elif dtype == FLOAT64:
            cast_from(out, <double*>a, count, target)
        elif dtype == INT64:
            cast_from(out, <int64_t*>a, count, target)
        elif dtype == INT32:
            cast_from(out, <int32_t*>a, count, target)
        else:
            cast_from(out, <uint8_t*>a, count, target)


# name: (function, arity, first parameter). The second parameter is the last input's dtype.
WHOLE = {
    "add": (<size_t>combine, 2, ADD),
    "subtract": (<size_t>combine, 2, SUBTRACT),
    "multiply": (<size_t>combine, 2, MULTIPLY),
    "maximum": (<size_t>combine, 2, MAXIMUM),
    "minimum": (<size_t>combine, 2, MINIMUM),
    "pow": (<size_t>combine, 2, POW),
    "floor_divide": (<size_t>combine, 2, FLOOR_DIVIDE),
    "remainder": (<size_t>combine, 2, REMAINDER),
    "bitwise_and": (<size_t>combine, 2, AND),
    "bitwise_or": (<size_t>combine, 2, OR),
    "bitwise_xor": (<size_t>combine, 2, XOR),
    "bitwise_left_shift": (<size_t>combine, 2, LEFT_SHIFT),
    "bitwise_right_shift": (<size_t>combine, 2, RIGHT_SHIFT),
    "copy": (<size_t>combine, 1, COPY),
}
PREDICATES = {
    "equal": (<size_t>compare, 2, EQUAL),
    "not_equal": (<size_t>compare, 2, NOT_EQUAL),
    "less": (<size_t>compare, 2, LESS),
    "less_equal": (<size_t>compare, 2, LESS_EQUAL),
    "greater": (<size_t>compare, 2, GREATER),
    "greater_equal": (<size_t>compare, 2, GREATER_EQUAL),
    "logical_not": (<size_t>compare, 1, IS_ZERO),
    "isnan": (<size_t>compare, 1, IS_NAN),
    "isinf": (<size_t>compare, 1, IS_INF),
    "isfinite": (<size_t>compare, 1, IS_FINITE),
}
ANY_DTYPE = {"where": (<size_t>choose, 3, 0), "cast": (<size_t>cast, 1, 0)}
