cimport cython
from libc.stdint cimport int64_t

from ..kernels._call cimport Call, KernelFunction, Settings
from ..kernels.arrays.launch cimport Launch
from ..kernels.cpu.elementwise.block cimport MAP_OPERANDS, BlockFunction

cdef enum:
    MAX_LINKS = 16

# One elementwise launch, as a matrix of the chain's shape.
cdef struct Link:
    BlockFunction function
    int operands
    int64_t row_steps[MAP_OPERANDS]
    bint repeats[MAP_OPERANDS]
    bint bf16[MAP_OPERANDS]  # in memory. A tile is never rounded
    bint converts  # some operand is so
    int tiles[MAP_OPERANDS]  # for a value that never leaves the chain, its place in scratch; or -1
    double parameters[3]

cdef struct Links:
    int count
    int64_t rows
    int64_t columns
    int64_t item_size
    int64_t cost
    Link links[MAX_LINKS]
    KernelFunction product  # whose tasks run the links on their own blocks, or NULL
    const Settings* product_settings


@cython.final
cdef class Chain:
    cdef Links links
    cdef readonly list launches  # those of the links, and then any product
    cdef readonly Launch product
    cdef readonly tuple operands

    cdef keep_in_tiles(self, dict tiles)


cdef int run_chain(Call* call) noexcept nogil
