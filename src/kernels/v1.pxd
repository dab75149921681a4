"""The four hot kernels for other Cython modules: `from hotgrad.kernels cimport v1`.

Name the type, as in `v1.matmul[float](a, b, out)`. Each writes to its last arguments, raises on bad
input, and can be called without the GIL. Only plain structs cross into hotgrad, so the Cython
versions on the two sides need not match. This file never changes: another interface is `v2.pxd`.
"""
from cython cimport floating
from libc.stdint cimport int64_t


# A vector has one row.
cdef struct _Matrix:
    const void* data
    Py_ssize_t itemsize
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t row_bytes
    Py_ssize_t column_bytes

cdef int _matmul(_Matrix a, _Matrix b, _Matrix out) except -1 nogil
cdef int _bias_add(_Matrix x, _Matrix bias, _Matrix out) except -1 nogil
cdef int _broadcast_mul(_Matrix a, _Matrix b, _Matrix out) except -1 nogil
cdef int _cross_entropy(_Matrix x, _Matrix labels, _Matrix loss, _Matrix backprop) except -1 nogil

ctypedef fused _element:
    float
    double
    int64_t


cdef inline _Matrix _matrix(const floating[:, :] x) noexcept nogil:
    cdef const void* data = NULL
    if x.shape[0] and x.shape[1]:
        data = &x[0, 0]
    return _Matrix(data, sizeof(floating), x.shape[0], x.shape[1], x.strides[0], x.strides[1])


cdef inline _Matrix _vector(const _element[:] x) noexcept nogil:
    cdef const void* data = NULL
    if x.shape[0]:
        data = &x[0]
    return _Matrix(data, sizeof(_element), 1, x.shape[0], 0, x.strides[0])


cdef inline int matmul(
    const floating[:, :] a, const floating[:, :] b, floating[:, :] out
) except -1 nogil:
    return _matmul(_matrix[floating](a), _matrix[floating](b), _matrix[floating](out))


cdef inline int bias_add(
    const floating[:, :] x, const floating[:] bias, floating[:, :] out
) except -1 nogil:
    return _bias_add(_matrix[floating](x), _vector[floating](bias), _matrix[floating](out))


cdef inline int broadcast_mul(
    const floating[:, :] a, const floating[:, :] b, floating[:, :] out
) except -1 nogil:
    return _broadcast_mul(_matrix[floating](a), _matrix[floating](b), _matrix[floating](out))


cdef inline int softmax_cross_entropy(
    const floating[:, :] logits, const int64_t[:] labels, floating[:] loss, floating[:, :] backprop
) except -1 nogil:
    return _cross_entropy(
        _matrix[floating](logits), _vector[int64_t](labels), _vector[floating](loss),
        _matrix[floating](backprop),
    )
