"""What stands behind `v1.pxd`."""
cimport numpy as cnp

from . import _standalone as kernels

cnp.import_array()


cdef object viewed(_Matrix x, int number=-1):
    cdef cnp.npy_intp[2] shape = [x.rows, x.columns]
    cdef cnp.npy_intp[2] strides = [x.row_bytes, x.column_bytes]
    if number < 0:
        number = cnp.NPY_FLOAT32 if x.itemsize == 4 else cnp.NPY_FLOAT64
    return cnp.PyArray_New(
        cnp.ndarray, 2, shape, number, strides if x.data else NULL, <void*>x.data, 0,
        cnp.NPY_ARRAY_WRITEABLE if x.data else 0, None,
    )


cdef int _matmul(_Matrix a, _Matrix b, _Matrix out) except -1 nogil:
    with gil:
        kernels.matmul(viewed(a), viewed(b), out=viewed(out))
    return 0


cdef int _bias_add(_Matrix x, _Matrix bias, _Matrix out) except -1 nogil:
    with gil:
        kernels.bias_add(viewed(x), viewed(bias)[0], out=viewed(out))
    return 0


cdef int _broadcast_mul(_Matrix a, _Matrix b, _Matrix out) except -1 nogil:
    with gil:
        kernels.broadcast_mul(viewed(a), viewed(b), out=viewed(out))
    return 0


cdef int _cross_entropy(_Matrix x, _Matrix labels, _Matrix loss, _Matrix backprop) except -1 nogil:
    with gil:
        targets = viewed(loss)[0], viewed(backprop)
        results = kernels.softmax_cross_entropy(viewed(x), viewed(labels, cnp.NPY_INT64)[0])
        if (targets[0].shape, targets[1].shape) != (results[0].shape, results[1].shape):
            raise ValueError(
                f"softmax_cross_entropy: loss and backprop must have shapes {results[0].shape} "
                f"and {results[1].shape}, not {targets[0].shape} and {targets[1].shape}"
            )
        targets[0][...], targets[1][...] = results
    return 0
