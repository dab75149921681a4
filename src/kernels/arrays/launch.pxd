cimport cython
from libc.stdint cimport int64_t

from .._call cimport DTYPE_COUNT, KernelFunction, Settings


@cython.final
cdef class Kernel:
    cdef readonly str name
    cdef KernelFunction functions[DTYPE_COUNT]
    cdef readonly str family
    cdef readonly object explain
    cdef bint takes_bfloat16
    cdef tuple fields  # of its settings

    cdef KernelFunction load(self, str op_name, int dtype) except NULL
    cdef object error(self, str op_name, const int64_t* fault)


@cython.final
cdef class Launch:
    cdef readonly Kernel kernel
    cdef readonly str op_name
    cdef readonly tuple operands
    cdef readonly str formula  # of a map
    cdef KernelFunction function
    cdef Settings packed_settings


cdef int launch(
    Kernel kernel, str op_name, int dtype, tuple operands, const Settings* settings
) except -1
