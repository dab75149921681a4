cimport cython

from ..core.dispatch cimport Op
from ..core.tensor cimport Tensor


@cython.final
cdef class GraphBuilder:
    cdef public object graph
    cdef readonly dict values  # by each tensor's version

    cpdef find(self, Tensor tensor)
    cpdef new_value(self, Tensor tensor)
    cpdef value_of(self, Tensor tensor)
    cpdef tuple add_node(self, Op op, tuple inputs, tuple attrs, results, tuple variables=*)
