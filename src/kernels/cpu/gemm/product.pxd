# One matrix product, as pointers and steps.
from libc.stdint cimport int64_t

from ..simd.vectors cimport real

cdef enum:
    PRODUCT_SCRATCH = 2097152  # how much of a thread's scratch space a serial product may use
    LINE_BYTES = 64  # of the cache

cdef struct Matrix:
    real* data
    int64_t row_step  # in elements; may be zero or negative
    int64_t column_step
    bint bf16  # its elements are bfloat16, whatever the type of `data` says

# out = a @ b + addend, through relu if asked, and zero where mask <= 0.
cdef struct Product:
    int64_t rows
    int64_t columns
    int64_t depth
    Matrix a
    Matrix b
    Matrix out
    Matrix addend  # absent if its data is NULL. It may be `out` itself
    Matrix mask  # likewise
    bint relu
