"""Each kernel's checks and work, for Python and for Numba. With an `out`, the result is None."""
from .arrays.array cimport Array


cdef Array cpu_matmul(object a, object b, object out)
cdef Array cpu_bias_add(object x, object bias, object axis, object out)
cdef Array cpu_bias_add_grad(object grad, object axis)
cdef Array cpu_broadcast_mul(object a, object b, object out)
cdef tuple cpu_cross_entropy(object logits, object labels, object ignore_index, double smoothing)
