cimport cython
from libc.stdint cimport uint64_t

from ...arrays.array cimport Array

ctypedef uint64_t Handle  # one of the driver's, or an address on the GPU

# The driver's functions that are called for each op. The others go through ctypes.
cdef struct Entries:
    int (*push_context)(Handle) noexcept nogil
    int (*pop_context)(Handle*) noexcept nogil
    int (*launch_kernel)(
        Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
        void*, void*,
    ) noexcept nogil
    int (*launch_graph)(Handle, Handle) noexcept nogil
    int (*copy_from_host)(Handle, const void*, size_t, Handle) noexcept nogil
    int (*copy_within)(Handle, Handle, size_t, Handle) noexcept nogil
    int (*fill)(Handle, unsigned short, size_t, Handle) noexcept nogil
    int (*record_event)(Handle, Handle) noexcept nogil
    int (*query_event)(Handle) noexcept nogil


@cython.final
@cython.no_gc
cdef class Buffer:
    cdef readonly Handle address
    cdef list free_list


cdef class CudaStream:
    cdef Entries entries
    cdef Handle context
    cdef object lock, held
    cdef list spare_events, borrowed
    cdef readonly object driver
    cdef public bint may_have_failed
    cdef public set touched  # if not None, it collects the buffers' addresses that are asked for

    cdef int check_status(self, str name, int status) except -1
    cdef int enter(self) except -1
    cdef int leave(self) except -1
    cdef int hand_back(self) except -1
    cpdef Handle address(self, Array array) except? 0
    cpdef hold(self, owner)
    cpdef let_go(self)
    cpdef write(self, Handle target, Array source)
    cdef int copy_within(self, Handle target, Handle source, size_t nbytes) except -1
    cdef int launch_graph(self, Handle graph) except -1
