cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from .buffers cimport Storage
from .._call cimport Layout
from ..system.platform cimport count_up


@cython.final
@cython.no_gc
cdef class Array:
    cdef readonly Storage storage  # None for a NumPy array that is lent for one call
    cdef readonly int64_t offset  # of the first element, in bytes into the storage's region
    cdef Layout layout
    cdef public bint donated  # its holder is done with it after this op, which may overwrite it
    # Off the CPU there is no storage, and the layout gives only the shape and the dtype.
    cdef readonly object device
    cdef readonly object handle


cdef inline char* address(Array array) noexcept:
    if array.storage is None:
        return <char*>array.offset
    return <char*>&array.storage.region.memory[array.offset]


cdef inline void hold(Array array, Storage storage, int64_t offset) noexcept:
    array.storage, array.offset = storage, offset
    if storage is not None:
        count_up(&storage.holders, 1)


cdef inline bint same_shape(const Layout* a, const Layout* b) noexcept nogil:
    cdef int axis
    if a.ndim != b.ndim:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


cdef inline bint lie_alike(const Layout* a, const Layout* b) noexcept:
    cdef int axis
    if a.dtype != b.dtype or not same_shape(a, b):
        return False
    for axis in range(0 if a.contiguous and b.contiguous else a.ndim):
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return True


cdef object numpy_dtype(int dtype)
cdef int dtype_code(object dtype) except -2
cdef tuple shape_of(const Layout* layout)
cdef int read_shape(object shape, Layout* layout) except -1
cpdef int normalize_axis(str name, object axis, int ndim) except -1

cdef int checked_dtype(object dtype) except -1
cdef int broadcast_into(Layout* result, const Layout* other, int ndim) noexcept

cdef Array abstract_array(Array array)
cdef Array new_array(int dtype, int ndim, const int64_t* shape)
cdef Array device_array(object device, Array handle)
cdef Array new_array_like(int dtype, int ndim, const int64_t* shape, const int64_t* order)
cdef Array new_view(
    Array base, int ndim, const int64_t* shape, const int64_t* strides, int64_t offset
)
cdef Array view_at(Array base, const Layout* layout, int64_t nbytes)
cdef Array scalar_array(int dtype, object value)
cpdef object checked_nesting(str name, object data)
cpdef Array matrix_transpose(Array array)
cdef Array broadcast_view(str name, Array array, int ndim, const int64_t* shape)
cdef bint restride(const Layout* old, Layout* new) noexcept
cdef bint is_sole_owner(Array array) noexcept
cdef bint is_dense(const Layout* layout) noexcept nogil
cdef void byte_span(const Layout* layout, int64_t* low, int64_t* high) noexcept nogil

cdef Array lend(object ndarray)
cpdef Array from_numpy(object ndarray)
cdef object to_numpy(Array array, bint writable)

cdef int64_t plans_open
cdef object current_plan()
cdef object swap_plan(object plan)


cdef extern from "Python.h":
    PyObject** items_of "PySequence_Fast_ITEMS"(object sequence)
    Py_ssize_t count_references "Py_REFCNT"(PyObject* held)


cdef inline tuple tuple_of(PyObject** items, Py_ssize_t count):
    return tuple([<object>items[index] for index in range(count)])
