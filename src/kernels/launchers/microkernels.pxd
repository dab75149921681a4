cimport cython


@cython.final
cdef class Microkernel:
    cdef readonly str name
    cdef readonly size_t address  # of its descriptor
    cdef readonly Py_ssize_t mr, nr, lanes
    cdef Py_ssize_t kr, column_unit, item_bytes
    cdef readonly object module
    cdef readonly bint rounds, replaces_winograd
    cdef double least_rows, least_columns, least_depth, least_work


cdef Microkernel microkernel_for(
    int dtype, bint may_round, double rows, double columns, double depth
)
