cimport cython
from libc.stdint cimport int64_t

from ..kernels.arrays.array cimport Array


@cython.no_gc
cdef class Tensor:
    cdef readonly int64_t id
    """The number that tapes know it by. No other tensor ever gets it."""
    cdef int64_t version  # names the value: a Variable keeps its id, and gets a new version
    cdef Array array
    cdef bint is_abstract  # the array has a layout and no memory
    cdef public dict _tangents
    cdef object __weakref__


@cython.no_gc
cdef class Variable(Tensor):
    cdef public bint _trainable


@cython.no_gc
cdef class Deferred(Tensor):
    pass


@cython.no_gc
cdef class Transformed(Tensor):
    pass


cdef class Binary:
    cdef object call(self, object a, object b)


cdef dict installed
cpdef int64_t next_id() noexcept
cpdef Tensor wrap(Array array)
cpdef Tensor stand_in(Tensor tensor, Tensor values)
cdef Tensor snapshot(Tensor tensor)
cdef Tensor abstract_tensor(Tensor tensor)
