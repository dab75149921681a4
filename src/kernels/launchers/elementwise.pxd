cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ..arrays.array cimport Array
from .._call cimport DTYPE_COUNT


cdef struct Entry:
    size_t function
    int arity
    int cost
    bint vectors  # takes scalars as they are, and parameters from its caller
    bint predicate
    double code


@cython.final
cdef class Formula:
    cdef readonly str name
    cdef readonly str formula
    cdef readonly int arity
    cdef Entry entries[DTYPE_COUNT]

    cdef int load(self, int dtype) except -1
    cdef Array evaluate(self, tuple arrays, tuple parameters, Array out)
    cdef Array evaluate_at(self, PyObject** arrays, tuple parameters, Array out)


cpdef Array copy(Array array, Array out=*)
cpdef Array cast(Array array, object dtype)
cpdef Array contiguous(Array array)
cpdef Array writable(Array array)
cdef Array filled(int dtype, int ndim, const int64_t* shape, object value)
cdef Array along_axis(str name, Array x, Array bias, object axis)
