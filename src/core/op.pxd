cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

cdef enum:
    MAX_INPUTS = 16
    MAX_PARAMETERS = 24  # of a rule

cdef struct Parameter:
    int kind
    int index  # of the input or the attribute. -1 stands for the output


# What a rule can ask for: the values that a tape saved of one call of an op.
cdef struct Saved:
    PyObject* out
    PyObject** inputs
    Py_ssize_t count
    PyObject* attrs


cdef class OpRecord


@cython.final
cdef class Rule:
    cdef readonly object function
    cdef Parameter parameters[MAX_PARAMETERS]
    cdef int count
    cdef uint64_t saves  # bit 0 for the output, and then one for each input
    cdef bint may_overwrite_g
    cdef bint is_op

    cdef object call(self, object g, object needs, const Saved* saved)


cdef class OpRecord:
    cdef readonly str name
    cdef readonly str label
    cdef readonly object cpu
    cdef readonly tuple inputs
    cdef readonly tuple attributes
    cdef readonly dict defaults
    cdef readonly int arity
    cdef readonly tuple vjp
    cdef readonly Rule backward
    cdef readonly object jvp
    cdef readonly object batch
    cdef public object decomposition
    cdef readonly object primitive
    cdef readonly object result_specs
    cdef readonly object dtypes
    cdef readonly bint differentiable
    cdef readonly bint differentiated_by_decomposition
    cdef readonly bint on_host
    cdef readonly bint can_fail
    cdef readonly bint overwrites
    cdef readonly bint ignores_device_block
    cdef readonly bint handles_devices
    cdef readonly bint keeps_inputs
    cdef readonly object recipe
    cdef uint64_t saves[MAX_INPUTS]  # for the rule of each input
    cdef dict record_types

    cdef object apply_to(self, PyObject** inputs, Py_ssize_t count, tuple attrs)
    cpdef tuple attribute_values(self, tuple given, dict named)
