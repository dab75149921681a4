cimport cython
from cpython.object cimport PyObject

from ..core.tensor cimport Variable
from ..kernels.arrays.array cimport Array, count_references
from ..kernels.cuda.runtime.stream cimport Buffer


cdef inline bint is_unshared(Variable variable) noexcept:
    cdef PyObject* handle = <PyObject*>variable.array.handle
    return (
        count_references(<PyObject*>variable.array) == 1 and (<Array>handle).storage.holders == 1
        and type((<Array>handle).storage.buffer) is Buffer
    )


@cython.final
cdef class KeptCopies:
    cdef object gpu, recording
    cdef dict places
    cdef list weights, recorded

    cdef int bring_up_to_date(self, list variables) except -1
    cdef int note_step(self, dict versions) except -1
