cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ..kernels.arrays.array cimport Array
from .tensor cimport Tensor, Variable

cdef enum:
    MAX_ARITY = 8


@cython.final
cdef class Op:
    cdef readonly str name
    cdef readonly object cpu
    cdef readonly int arity
    cdef readonly int attributes
    cdef readonly tuple vjp
    cdef readonly object backward
    cdef readonly object jvp
    cdef readonly object decomposition
    cdef readonly bint differentiable
    cdef readonly bint on_host
    cdef readonly bint can_fail
    cdef readonly bint overwrites
    cdef readonly bint ignores_device_block
    cdef readonly bint handles_devices
    cdef readonly object recipe
    cdef readonly bint keeps_inputs
    cdef uint64_t saves[MAX_ARITY]  # for each input's rule: bit 0 the output, then the inputs


@cython.final
@cython.no_gc
cdef class Partial:
    cdef readonly Op op
    cdef readonly tuple inputs
    cdef readonly tuple attrs


@cython.final
cdef class Via:
    cdef Op op
    cdef int partner

    cdef object pull(self, Op own, object g, object partner)


cdef class Recorder:
    cdef int record_at(
        self, Op op, PyObject** inputs, Py_ssize_t count, tuple attrs, object result
    ) except -1
    cpdef record(self, Op op, tuple inputs, tuple attrs, object result)
    cpdef bint tracks(self, Tensor tensor) except -1
    cpdef assigning(self, Variable variable)


cdef class Runner:
    cdef readonly Runner inner

    cpdef run(self, Op op, tuple inputs, tuple attrs)
    cpdef update(self, Op op, tuple variables, tuple inputs, tuple attrs)
    cpdef assign(self, Variable variable, Tensor value)
    cpdef reading(self, Tensor tensor, str how)


cdef object apply_at(Op op, PyObject** inputs, Py_ssize_t count, tuple attrs)
cpdef apply(Op op, tuple inputs, tuple attrs)
cdef object rebind(Variable variable, Array array)
cdef bint is_unshared(Tensor tensor) noexcept
cpdef Array read(Tensor tensor, str how)
cpdef bint is_differentiated(Tensor tensor) except -1


cdef inline object apply_pair(Op op, object a, object b, tuple attrs):
    cdef PyObject* operands[2]
    operands[0], operands[1] = <PyObject*>a, <PyObject*>b
    return apply_at(op, operands, 2, attrs)
