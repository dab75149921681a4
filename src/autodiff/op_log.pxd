cimport cython
from libc.stdint cimport int64_t

from ..core.dispatch cimport Recorder
from ..core.tensor cimport Tensor


@cython.final
cdef class OpLog(Recorder):
    cdef OpLog outer
    cdef list steps
    cdef set made
    cdef dict given
    cdef list placeholders

    cdef object save(self, Tensor tensor)
    cdef recompute(self)


@cython.final
cdef class Placeholder:
    cdef OpLog log
    cdef int64_t version, id
    cdef Tensor value
    cdef object __weakref__


cdef object restored(object saved)
