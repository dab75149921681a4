cimport cython
from libc.stdint cimport int64_t

from ..kernels.arrays.array cimport Array
from ..kernels._call cimport Call, KernelFunction, Layout, Settings
from .kept_packs cimport KeptPacks

# The first two bases. Those of the arguments, Variables, kept packs and results follow.
cdef enum:
    FIXED = 0
    ARENA = 1

cdef struct Place:
    int64_t base
    int64_t offset

cdef struct Step:
    KernelFunction function  # NULL for a host call
    Settings* settings
    int64_t first  # of its operands
    int count
    int strands  # at the first step of a group, how many it has
    const int64_t* strand_starts  # their first steps, and then the group's end


@cython.final
cdef class Plan:
    cdef Step* steps
    cdef Place* places
    cdef const Layout** layouts
    cdef Settings* chain_settings
    cdef int64_t* strand_starts
    cdef readonly dict groups  # by its first step: each group's `strand_starts`
    cdef int most_operands
    cdef readonly list calls  # the launch, chain or host call behind each step
    cdef readonly int64_t arena_bytes
    cdef list arguments, variables, starts, written, fresh_bytes, commits, results
    cdef list changed  # the Variables that it writes or assigns
    cdef KeptPacks kept  # None if it has no weights to keep
    cdef dict births  # the arena's (offset, size) pairs, by the step that first uses them
    cdef dict homes  # of each planned storage: (base, offset of the storage from that base)

    cdef find_homes(self, list weights)
    cdef Place place_of(self, Array array) except *
    cdef bind(self)
    cdef Array actual(self, Array planned, list bases)
    cdef call_host(self, object call, list bases, list log)
    cdef inline int run_step(self, int64_t number, char** bases, Call* call) noexcept nogil
    cdef int run_steps(self, int64_t* at, int64_t end, char** bases, Call* call) noexcept nogil
    cdef list gather_bases(self, list arguments)
    cdef list run_fitted(self, list arguments, object report, list log)
