"""The array that kernels work on: storage, with a shape and strides beside it."""
cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_INCREF, PyTypeObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t

from .buffers cimport Storage, allocate, foreign_storage, planned_storage, release
from .._bfloat16 cimport to_bfloat16
from .._call cimport (
    BFLOAT16, BOOL, DTYPE_COUNT, DTYPE_TABLE, FLOAT32, FLOAT64, INT32, INT64, MAX_RANK, NO_DTYPE,
    UINT8, Layout, is_float, item_size, known_dtype, magnitude, promote,
)
from ..system.platform cimport count_up, multiply_overflows

import operator
import threading

import numpy as np

from ..._imports import import_late

cnp.import_array()

cdef object per_thread = threading.local()
plans_open = 0

include "array_dtypes.pxi"


cdef tuple as_tuple(const int64_t* values, int count):
    if count <= 2:
        return (values[0], values[1]) if count == 2 else (values[0],) if count else ()
    return tuple([values[index] for index in range(count)])


cdef tuple shape_of(const Layout* layout):
    return as_tuple(layout.shape, layout.ndim)


cdef int check_rank(Py_ssize_t ndim) except -1:
    if ndim > MAX_RANK:
        raise ValueError(f"rank {ndim} is above the limit of {<int>MAX_RANK}")
    return 0


cdef int read_shape(object shape, Layout* layout) except -1:
    cdef int axis = 0, overflow
    cdef tuple sizes = tuple(shape)
    check_rank(len(sizes))
    layout.ndim = len(sizes)
    for size in sizes:
        layout.shape[axis] = PyLong_AsLongLongAndOverflow(size, &overflow)
        if layout.shape[axis] < 0:  # as it also is after an overflow
            raise ValueError(f"shape {sizes} has a size that is negative or too large")
        axis += 1
    return 0


cpdef object checked_nesting(str name, object data):
    """Return `data`, but refuse a list so deep or large that NumPy would hang on it."""
    cdef double size = 1
    cdef int depth = 0
    first = data
    while isinstance(first, (list, tuple)) and len(first):
        size, depth, first = size * len(first), depth + 1, first[0]
        if depth > MAX_RANK:
            raise ValueError(f"{name}: the data is nested beyond the rank limit of {<int>MAX_RANK}")
    if size > 2.0**40:
        raise MemoryError(f"{name}: cannot hold the {size:.3g} elements of these lists")
    return data


cpdef int normalize_axis(str name, object axis, int ndim) except -1:
    if type(axis) is not int:
        if isinstance(axis, bool) or not hasattr(axis, "__index__"):
            raise TypeError(f"{name}: axis must be an integer, not {axis!r}")
        axis = operator.index(axis)
    cdef int overflow
    cdef int64_t number = PyLong_AsLongLongAndOverflow(axis, &overflow)
    if overflow or not -ndim <= number < ndim:
        raise np.exceptions.AxisError(f"{name}: axis {axis} is out of range for rank {ndim}")
    return number + ndim if number < 0 else number


cdef int broadcast_into(Layout* result, const Layout* other, int ndim) noexcept:
    """Widen a shape to cover the first `ndim` axes of another. False if they do not fit."""
    cdef int extra = ndim - result.ndim, axis
    cdef int64_t* sizes
    if extra > 0:
        for axis in range(ndim - 1, -1, -1):
            result.shape[axis] = result.shape[axis - extra] if axis >= extra else 1
        result.ndim = ndim
    sizes = &result.shape[result.ndim - ndim]
    for axis in range(ndim):
        if sizes[axis] == 1:
            sizes[axis] = other.shape[axis]
        elif other.shape[axis] != 1 and other.shape[axis] != sizes[axis]:
            return False
    return True


cdef Array abstract_array(Array array):
    """The array's layout without its memory, which no kernel may be given."""
    cdef Array abstract = Array.__new__(Array)
    abstract.layout, abstract.device = array.layout, array.device
    return abstract


cdef inline Array shaped(int dtype, int ndim, const int64_t* shape):
    """An array with no strides or storage yet, whose size in bytes is known not to overflow."""
    check_rank(ndim)
    cdef Array array = Array.__new__(Array)
    cdef int64_t size = 1, nbytes = item_size(dtype)
    cdef int axis
    for axis in range(ndim):
        if multiply_overflows(nbytes, max(shape[axis], 1), &nbytes):
            raise MemoryError(f"an array of shape {as_tuple(shape, ndim)} is too large")
        array.layout.shape[axis] = shape[axis]
        size *= shape[axis]
    array.layout.dtype, array.layout.ndim, array.layout.size = dtype, ndim, size
    return array


cdef inline void set_strides(Layout* layout, const int64_t* strides) noexcept:
    cdef int64_t expected = 1
    cdef int axis
    layout.contiguous = True
    for axis in range(layout.ndim - 1, -1, -1):
        layout.strides[axis] = strides[axis]
        if layout.shape[axis] > 1 and strides[axis] != expected and layout.size:
            layout.contiguous = False
        expected *= layout.shape[axis]


cdef inline Array with_storage(Array array):
    cdef int64_t nbytes = array.layout.size * item_size(array.layout.dtype)
    cdef Storage storage
    if plans_open and current_plan() is not None:
        storage = planned_storage(nbytes)
    else:
        storage = allocate(nbytes)
    hold(array, storage, storage.start)
    return array


cdef inline Array row_major(int dtype, int ndim, const int64_t* shape):
    cdef Array array = shaped(dtype, ndim, shape)
    cdef int64_t stride = 1
    cdef int axis
    for axis in range(ndim - 1, -1, -1):
        array.layout.strides[axis] = stride
        stride *= max(shape[axis], 1)
    array.layout.contiguous = True
    return array


cdef Array new_array(int dtype, int ndim, const int64_t* shape):
    return with_storage(row_major(dtype, ndim, shape))


cdef Array device_array(object device, Array handle):
    """What a tensor holds for a device whose handles are arrays."""
    cdef Array array = row_major(handle.layout.dtype, handle.layout.ndim, handle.layout.shape)
    array.device, array.handle = device, handle
    return array


cdef Array new_array_like(int dtype, int ndim, const int64_t* shape, const int64_t* order):
    """A dense array whose axes lie in memory as those of the strides `order` do.

    An axis that says nothing of the order, being broadcast or of size one, keeps its place.
    """
    cdef Array array = shaped(dtype, ndim, shape)
    cdef int axes[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef int64_t stride = 1
    cdef int i, j
    for i in range(ndim):
        axes[i] = i
    for i in range(ndim):
        for j in range(i + 1, ndim):
            if (
                shape[axes[i]] > 1 and shape[axes[j]] > 1
                and 0 < magnitude(order[axes[i]]) < magnitude(order[axes[j]])
            ):
                axes[i], axes[j] = axes[j], axes[i]
    for i in range(ndim - 1, -1, -1):
        strides[axes[i]] = stride
        stride *= max(shape[axes[i]], 1)
    set_strides(&array.layout, strides)
    return with_storage(array)


cdef Array new_view(
    Array base, int ndim, const int64_t* shape, const int64_t* strides, int64_t offset
):
    """A view that starts `offset` elements from the base's first. The caller keeps it in bounds."""
    cdef Array view = shaped(base.layout.dtype, ndim, shape)
    set_strides(&view.layout, strides)
    if view.layout.size == 0:
        offset = 0
    hold(view, base.storage, base.offset + offset * item_size(base.layout.dtype))
    return view


cdef Array view_at(Array base, const Layout* layout, int64_t nbytes):
    """A view of any dtype, `nbytes` past the base's start. The caller keeps it in bounds."""
    cdef Array view = Array.__new__(Array)
    view.layout = layout[0]
    hold(view, base.storage, base.offset + nbytes)
    return view


cdef Array scalar_array(int dtype, object value):
    """A 0-d array. It has real memory even while planning, since no kernel fills it."""
    cdef Array array = row_major(dtype, 0, NULL)
    cdef Storage storage = allocate(8)
    hold(array, storage, storage.start)
    cdef char* place = address(array)
    try:
        if dtype == FLOAT32:
            (<float*>place)[0] = <float><double>value
        elif dtype == FLOAT64:
            (<double*>place)[0] = value
        elif dtype == BFLOAT16:
            (<uint16_t*>place)[0] = to_bfloat16(<float><double>value)
        elif dtype == INT64:
            (<int64_t*>place)[0] = value
        elif dtype == INT32:
            (<int32_t*>place)[0] = value
        elif dtype == UINT8 or dtype == BOOL:
            (<uint8_t*>place)[0] = value if dtype == UINT8 else bool(value)
        else:
            raise TypeError(f"a number cannot be converted to {numpy_dtype(dtype)}")
    except OverflowError:
        raise ValueError(f"{value} does not fit in {numpy_dtype(dtype)}") from None
    return array


cpdef Array matrix_transpose(Array array):
    cdef Layout layout = array.layout
    cdef int last = layout.ndim - 1
    layout.shape[last], layout.shape[last - 1] = layout.shape[last - 1], layout.shape[last]
    layout.strides[last], layout.strides[last - 1] = layout.strides[last - 1], layout.strides[last]
    return new_view(array, layout.ndim, layout.shape, layout.strides, 0)


cdef Array broadcast_view(str name, Array array, int ndim, const int64_t* shape):
    cdef int64_t strides[MAX_RANK]
    cdef int extra = ndim - array.layout.ndim, axis
    cdef bint fits = extra >= 0
    check_rank(ndim)
    for axis in range(ndim):
        strides[axis] = 0
        if fits and axis >= extra and array.layout.shape[axis - extra] != 1:
            fits = array.layout.shape[axis - extra] == shape[axis]
            strides[axis] = array.layout.strides[axis - extra]
    if not fits:
        raise ValueError(f"{name}: cannot broadcast shape {array.shape} to {as_tuple(shape, ndim)}")
    return new_view(array, ndim, shape, strides, 0)


cdef bint is_dense(const Layout* layout) noexcept nogil:
    """Whether the elements fill one run of memory forwards, in some order of the axes."""
    cdef int64_t filled = 1
    cdef int axis
    if layout.contiguous:
        return True
    while filled < layout.size:
        for axis in range(layout.ndim):
            if layout.shape[axis] > 1 and layout.strides[axis] == filled:
                filled *= layout.shape[axis]
                break
        else:
            return False
    return True


cdef bint is_sole_owner(Array array) noexcept:
    """Whether no other array shares this one's memory."""
    return (
        array.storage is not None and array.storage.holders == 1
        and array.storage.size_class >= 0 and is_dense(&array.layout)
    )


cdef void byte_span(const Layout* layout, int64_t* low, int64_t* high) noexcept nogil:
    """The range of bytes that the elements span, relative to the first element."""
    cdef int64_t reach, item = item_size(layout.dtype)
    cdef int axis
    low[0] = high[0] = 0
    if layout.size:
        high[0] = item
        for axis in range(layout.ndim):
            reach = (layout.shape[axis] - 1) * layout.strides[axis] * item
            low[0] += min(reach, 0)
            high[0] += max(reach, 0)


include "array_numpy.pxi"


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Array:
    """Elements in CPU memory. Strides and offsets count elements, not bytes."""

    def __init__(self):
        raise TypeError("arrays come from empty() or from_numpy()")

    def __dealloc__(self):
        if self.storage is not None:
            release(self.storage)

    @property
    def shape(self):
        return shape_of(&self.layout)

    @property
    def strides(self):
        return as_tuple(self.layout.strides, self.layout.ndim)

    @property
    def dtype(self):
        return numpy_dtype(self.layout.dtype)

    @property
    def ndim(self):
        return self.layout.ndim

    @property
    def size(self):
        return self.layout.size

    @property
    def contiguous(self):
        return self.layout.contiguous

    @property
    def dense(self):
        return is_dense(&self.layout)

    @property
    def start(self):
        """Where the first element lies, in bytes into the storage."""
        return self.offset - self.storage.start

    def numpy(self, writable=False):
        """A NumPy view of the same memory."""
        return to_numpy(self, writable)

    def view(self, shape, strides, int64_t offset=0):
        """Other elements of the same storage, starting `offset` elements from this one's first."""
        cdef Layout layout
        cdef int64_t low, high, start
        cdef int axis
        read_shape(shape, &layout)
        for axis in range(layout.ndim):
            layout.strides[axis] = strides[axis] if layout.shape[axis] > 1 else 0
        cdef Array view = new_view(self, layout.ndim, layout.shape, layout.strides, offset)
        byte_span(&view.layout, &low, &high)
        start = view.offset - self.storage.start
        if high and (start + low < 0 or start + high > self.storage.nbytes):
            raise ValueError(f"a view of shape {shape} and strides {strides} leaves its storage")
        return view

    def broadcast_to(self, shape, str name="broadcast_to"):
        cdef Layout layout
        read_shape(shape, &layout)
        return broadcast_view(name, self, layout.ndim, layout.shape)


cdef bint restride(const Layout* old, Layout* new) noexcept:
    """Find the strides of a reshape that needs no copy. False if there are none."""
    cdef int64_t left = 1, stride = 1
    cdef int source = old.ndim - 1, axis
    for axis in range(new.ndim - 1, -1, -1):
        while left % new.shape[axis]:
            if left == 1:
                stride = old.strides[source]
            elif old.shape[source] != 1 and old.strides[source] != stride * left:
                return False
            left *= old.shape[source]
            source -= 1
        new.strides[axis] = stride
        stride *= new.shape[axis]
        left //= new.shape[axis]
    return True


def empty(shape, dtype, order=None):
    """An uninitialised dense array, row-major or with its axes ordered as the strides `order`."""
    cdef Layout layout
    cdef int axis
    read_shape(shape, &layout)
    if order is None:
        return new_array(checked_dtype(dtype), layout.ndim, layout.shape)
    for axis in range(layout.ndim):
        layout.strides[axis] = order[axis]
    return new_array_like(checked_dtype(dtype), layout.ndim, layout.shape, layout.strides)


def scalar(value, dtype):
    return scalar_array(checked_dtype(dtype), value)


cdef object current_plan():
    return getattr(per_thread, "plan", None) if plans_open else None


cdef object swap_plan(object plan):
    """Set the list that collects this thread's launches, or None. Returns the previous one."""
    outer = current_plan()
    count_up(&plans_open, (plan is not None) - (outer is not None))
    per_thread.plan = plan
    return outer
