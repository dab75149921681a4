"""The C function through which Numba's compiled code calls the kernels. See `interop/numba.py`.

Numba's cache outlives an upgrade of hotgrad. So if `Value`, `KERNELS`, `ERRORS` or a kernel's
parameters change, the capsule must get a new name.
"""
cimport numpy as cnp
from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from .arrays.array cimport Array, address, new_view
from ._call cimport FLOAT32, FLOAT64, MAX_RANK, item_size
from ._standalone cimport (
    cpu_bias_add, cpu_bias_add_grad, cpu_broadcast_mul, cpu_cross_entropy, cpu_matmul,
)
from .launchers.elementwise cimport contiguous
from .launchers.softmax cimport loss_options

import sys

import numpy as np

cnp.import_array()

cdef extern from "Python.h":
    void* PyEval_GetFrame()


# An argument or a result. Each field is as wide as a pointer.
cdef struct Value:
    PyObject* held  # an argument that is not an array, or what owns a result's memory
    char* data
    int64_t* shape
    int64_t* strides  # in bytes
    int64_t ndim
    int64_t number  # of its NumPy dtype
    int64_t flags  # NumPy's: whether an argument is writeable, or a result must be contiguous


KERNELS = "matmul", "bias_add", "bias_add_grad", "broadcast_mul", "softmax_cross_entropy"
cdef enum:
    MATMUL
    BIAS_ADD
    BIAS_ADD_GRAD
    BROADCAST_MUL

# A status is 0, or an error's place here, counted from 1. The next number stands for any other.
cdef tuple ERRORS = (TypeError, ValueError, np.exceptions.AxisError, MemoryError)


cdef Array without_memory(int dtype):
    cdef Array array = Array.__new__(Array)
    array.layout.dtype = dtype
    return array


cdef Array FLOATS = without_memory(FLOAT32), DOUBLES = without_memory(FLOAT64)


cdef object as_python(const Value* x):
    if x.held != NULL:
        return <object>x.held
    return cnp.PyArray_New(
        cnp.ndarray, x.ndim, <cnp.npy_intp*>x.shape, x.number, <cnp.npy_intp*>x.strides, x.data, 0,
        x.flags, None,
    )


cdef object as_operand(const Value* x):
    """Aligned floats skip the NumPy array, which would take as long to make as a small kernel."""
    cdef bint is_single = x.number == cnp.NPY_FLOAT32
    if x.held != NULL or x.ndim > MAX_RANK or not (is_single or x.number == cnp.NPY_FLOAT64):
        return as_python(x)
    cdef int64_t[MAX_RANK] strides
    cdef int64_t bits = <int64_t>x.data
    cdef int shift = 2 if is_single else 3, axis
    for axis in range(x.ndim):
        strides[axis] = x.strides[axis] >> shift
        bits |= x.strides[axis]
    if bits & ((1 << shift) - 1):
        return as_python(x)
    cdef Array array = new_view(FLOATS if is_single else DOUBLES, x.ndim, x.shape, strides, 0)
    array.offset = <int64_t>x.data
    return array


cdef object as_out(const Value* x):
    return as_operand(x) if x.flags else as_python(x)


cdef int hand_over(Array array, Value* result) except -1:
    cdef int dtype = FLOAT32 if result.number == cnp.NPY_FLOAT32 else FLOAT64, axis
    if array.layout.dtype != dtype or array.layout.ndim != result.ndim:
        raise TypeError(f"Numba did not expect a {array.dtype} result of shape {array.shape}")
    if result.flags and not array.layout.contiguous:
        array = contiguous(array)
    for axis in range(result.ndim):
        result.shape[axis] = array.layout.shape[axis]
        result.strides[axis] = array.layout.strides[axis] * item_size(dtype)
    Py_INCREF(array)
    result.held, result.data = <PyObject*>array, address(array)
    return 0


cdef int run(int64_t kernel, const Value* x, Value* results) except -1:
    cdef Array result, backprop
    first = as_operand(&x[0])
    if kernel == MATMUL:
        result = cpu_matmul(first, as_operand(&x[1]), as_out(&x[2]))
    elif kernel == BIAS_ADD:
        result = cpu_bias_add(first, as_operand(&x[1]), as_python(&x[2]), as_out(&x[3]))
    elif kernel == BIAS_ADD_GRAD:
        result = cpu_bias_add_grad(first, as_python(&x[1]))
    elif kernel == BROADCAST_MUL:
        result = cpu_broadcast_mul(first, as_operand(&x[1]), as_out(&x[2]))
    else:
        ignore_index, smoothing = loss_options(as_python(&x[2]), as_python(&x[3]))
        result, backprop = cpu_cross_entropy(first, as_operand(&x[1]), ignore_index, smoothing)
        hand_over(backprop, &results[1])
    return 0 if result is None else hand_over(result, &results[0])


cdef int64_t report(object error, PyObject** message) except -1:
    cdef int64_t status = len(ERRORS) + 1
    for number, kind in enumerate(ERRORS, 1):
        if isinstance(error, kind):
            status = number
    text = repr(error) if status > len(ERRORS) else str(error)
    if PyEval_GetFrame() == NULL:  # a worker of `prange`, whose errors Numba drops without a word
        sys.excepthook(type(error), error, error.__traceback__)
    Py_INCREF(text)
    message[0] = <PyObject*>text
    return status


cdef int64_t attempt(int64_t kernel, const Value* x, Value* results, PyObject** message) except -1:
    try:
        return run(kernel, x, results)
    except BaseException as error:
        return report(error, message)


cdef int64_t call(int64_t kernel, const Value* x, Value* results, PyObject** message) except -1:
    """Needs the GIL. It returns a status, and unless that is 0, sets the error's `message`."""
    cdef PyObject* kind
    cdef PyObject* pending
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &pending, &traceback)  # `prange` goes on after an iteration has raised
    cdef int64_t status = attempt(kernel, x, results, message)
    PyErr_Restore(kind, pending, traceback)
    return status


call_v1 = PyCapsule_New(<void*>call, "hotgrad.kernels._numba_calls.call_v1", NULL)
