cimport cython


@cython.final
cdef class Guards:
    cdef readonly tuple guards
    cdef tuple distinct

    cdef list values_until_failure(self, object call)
    cdef Py_ssize_t first_repeated(self, list slots) except -1
    cpdef list read(self, object call)
