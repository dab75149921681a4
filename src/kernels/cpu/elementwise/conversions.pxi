# Copies between float32 and bfloat16, as functions of a block with one input.
# Needs block.pxd and simd/matrices.pxi.
from ..._bfloat16 cimport from_bfloat16, to_bfloat16


cdef inline void convert_rows(const Block* block, bint from_bf16, bint to_bf16) noexcept nogil:
    cdef Block own = block[0]  # a copy that stores to the output cannot alias
    cdef const real* source
    cdef real* target
    cdef vec value = splat(0)
    cdef int64_t row, at
    for row in range(own.rows):
        target = <real*>(own.data[0] + row * own.row_bytes[0])
        source, at = <real*>(own.data[1] + row * own.row_bytes[1]), 0
        if own.repeats[1]:
            value = splat(from_bfloat16((<uint16_t*>source)[0]) if from_bf16 else source[0])
        elif from_bf16 == to_bf16:
            memmove(target, source, own.columns * (2 if to_bf16 else 4))
            continue
        while at + LANES <= own.columns:
            if not own.repeats[1]:
                value = load_any(advanced(source, at, from_bf16), LANES, from_bf16)
            store_any(advanced(target, at, to_bf16), value, LANES, to_bf16)
            at += LANES
        if at < own.columns:
            if not own.repeats[1]:
                value = load_any(advanced(source, at, from_bf16), own.columns - at, from_bf16)
            store_any(advanced(target, at, to_bf16), value, own.columns - at, to_bf16)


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
    cdef Block block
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
        block.rows, block.columns, block.repeats[1] = rows, columns, by[1] == 0
        block.data[0], block.row_bytes[0] = target, to[0] * (2 if rounding else 4)
        block.data[1], block.row_bytes[1] = source, by[0] * (4 if rounding else 2)
        conversion(not rounding, rounding)(&block)


# By whether the input is bfloat16, and then the output. Given the first as its formula, the map
# kernel picks the one that suits its operands.
CONVERSIONS = (
    (<size_t>copy_floats, <size_t>round_floats), (<size_t>widen_bfloat16, <size_t>copy_bfloat16),
)
