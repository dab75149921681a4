cimport cython
from cpython.object cimport PyObject

from ..kernels.arrays.array cimport Array
from .op cimport OpRecord
from .tensor cimport Tensor, Variable


@cython.final
cdef class Op(OpRecord):
    cdef void* vectorcall


@cython.final
@cython.no_gc
cdef class Partial:
    cdef readonly Op op
    cdef readonly tuple inputs
    cdef readonly tuple attrs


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
cpdef Tensor moved(Tensor tensor, device)
cdef object rebind(Variable variable, Array array)
cdef bint is_unshared(Tensor tensor) noexcept
cpdef Array read(Tensor tensor, str how)
cpdef bint is_differentiated(Tensor tensor) except -1


cdef inline object apply_pair(Op op, object a, object b, tuple attrs):
    cdef PyObject* operands[2]
    operands[0], operands[1] = <PyObject*>a, <PyObject*>b
    return apply_at(op, operands, 2, attrs)
