cimport cython
from libc.stdint cimport int64_t

from ..core.dispatch cimport Recorder
from ..core.tensor cimport Tensor


@cython.final
cdef class OpLog(Recorder):
    cdef OpLog outer
    cdef object builder
    cdef dict values, given
    cdef list placeholders

    cdef bint made(self, Tensor tensor) except -1
    cdef object save(self, Tensor tensor)
    cdef recompute(self)


@cython.final
cdef class Placeholder:
    cdef OpLog log
    cdef object value
    cdef int64_t id
    cdef Tensor tensor
    cdef object __weakref__


cdef object restored(object saved)
