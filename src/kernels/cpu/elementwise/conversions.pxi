# Copies between float32 and bfloat16, as functions of a block with one input.
# Needs block.pxd and simd/matrices.pxi.
from ..._bfloat16 cimport from_bfloat16, to_bfloat16


cdef inline void convert_run(
    char* target, const char* source, int64_t step, int64_t count, bint from_bf16, bint to_bf16
) noexcept nogil:
    """The compiler vectorises this, and rounds two vectors into one store."""
    cdef int64_t i
    cdef float value
    for i in range(count):
        if from_bf16:
            value = from_bfloat16((<uint16_t*>source)[i * step])
        else:
            value = (<float*>source)[i * step]
        if to_bf16:
            (<uint16_t*>target)[i] = to_bfloat16(value)
        else:
            (<float*>target)[i] = value


cdef inline void convert_rows(const Block* block, bint from_bf16, bint to_bf16) noexcept nogil:
    cdef Block own = block[0]  # a copy that stores to the output cannot alias
    cdef int64_t row
    for row in range(own.rows):
        target, source = own.data[0] + row * own.row_bytes[0], own.data[1] + row * own.row_bytes[1]
        if own.repeats[1]:
            convert_run(target, source, 0, own.columns, from_bf16, to_bf16)
        elif from_bf16 == to_bf16:
            memmove(target, source, own.columns * (2 if to_bf16 else 4))
        else:
            convert_run(target, source, 1, own.columns, from_bf16, to_bf16)


cdef void copy_floats(const Block* block) noexcept nogil:
    convert_rows(block, False, False)


cdef void round_floats(const Block* block) noexcept nogil:
    convert_rows(block, False, True)


cdef void widen_bfloat16(const Block* block) noexcept nogil:
    convert_rows(block, True, False)


cdef void copy_bfloat16(const Block* block) noexcept nogil:
    convert_rows(block, True, True)


cdef inline BlockFunction conversion(bint from_bf16, bint to_bf16) noexcept nogil:
    if from_bf16:
        return copy_bfloat16 if to_bf16 else widen_bfloat16
    return round_floats if to_bf16 else copy_floats


cdef void convert_tile(
    char* target, const int64_t* to, char* source, const int64_t* by, int64_t rows,
    int64_t columns, bint rounding,
) noexcept nogil:
    """Round a dense tile into a block, or widen a block into one, given each side's steps."""
    cdef Matrix strided = Matrix(<real*>source, by[0], by[1], True)
    cdef int64_t row, column
    count_path("staging: rounded to bfloat16" if rounding else "staging: bfloat16 widened")
    if to[1] != 1:
        for row in range(rows):
            for column in range(columns):
                (<uint16_t*>target)[row * to[0] + column * to[1]] = to_bfloat16(
                    (<float*>source)[row * columns + column]
                )
    elif not 0 <= by[1] <= 1:
        widen_block(<real*>target, columns, &strided, rows, columns)
    else:
        if to[0] == by[0] and by[1]:
            rows, columns = 1, rows * columns
        for row in range(rows):
            if rounding:
                convert_run(target, source, 1, columns, False, True)
            elif by[1]:
                convert_run(target, source, 1, columns, True, False)
            else:
                convert_run(target, source, 0, columns, True, False)
            target += to[0] * (2 if rounding else 4)
            source += by[0] * (4 if rounding else 2)


# By whether the input is bfloat16, and then the output. Given the first as its formula, the map
# kernel picks the one that suits its operands.
CONVERSIONS = (
    (<size_t>copy_floats, <size_t>round_floats), (<size_t>widen_bfloat16, <size_t>copy_bfloat16),
)
