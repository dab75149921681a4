cimport cython
from libc.stdint cimport int64_t

from .context cimport Context


@cython.final
@cython.no_gc
cdef class Claim:
    cdef object variables
    cdef Context owner
    cdef bint queued

    cdef int take(self) except -1
    cdef int give_up(self) except -1
    cdef bint must_wait(self) except -1


cdef int64_t claims_open
cdef Claim claim(object variables)
cdef int wait_for_writers(object tensors) except -1
