cimport cython


@cython.final
cdef class KeptPacks:
    cdef list weights

    cdef add_copies(self, list bases)
