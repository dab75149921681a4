# The piece of an elementwise map that a formula computes in one call.
from libc.stdint cimport int64_t

cdef enum:
    MAP_OPERANDS = 4  # the output, then up to three inputs

cdef struct Block:
    int64_t rows
    int64_t columns
    char* data[MAP_OPERANDS]  # each row is dense, or one value if `repeats`
    int64_t row_bytes[MAP_OPERANDS]
    bint repeats[MAP_OPERANDS]  # only for formulas that take scalars
    bint streaming  # the output is too large to stay in cache
    const double* parameters

ctypedef void (*BlockFunction)(const Block* block) noexcept nogil
