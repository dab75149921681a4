cimport cython


@cython.final
cdef class Guards:
    cdef readonly tuple guards
    cdef tuple tensor_slots

    cdef list values_until_failure(self, object call)
    cdef Py_ssize_t first_repeated_tensor(self, list slots) except -1
    cpdef list read(self, object call)
