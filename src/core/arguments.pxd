cimport cython


@cython.final
cdef class Arguments:
    cdef readonly tuple args
    cdef readonly dict kwargs
    cdef str name
    cdef dict converted
    cdef list copies

    cdef object with_tensors(self, object value, int depth)
    cpdef write_back(self)
