# Work that each task of a product does on its block of the output, which its core has just written.
from libc.stdint cimport int64_t

cdef struct Follower:
    # It may use the first megabyte of the scratch space.
    void (*run)(
        const void* context, int64_t row, int64_t rows, int64_t column, int64_t columns,
        char* scratch,
    ) noexcept nogil
    const void* context
    bint is_taken  # set by a product that runs it. Otherwise that is left to the caller
