"""Questions about the arrays that callers hand in, which the CPU's and the GPU's code share."""
cimport numpy as cnp
from libc.stdint cimport int64_t

from .._call cimport Layout, magnitude
from .array cimport Array

cnp.import_array()


cpdef bint is_on_gpu(object data) except -1:
    """Whether another library's array lies in CUDA memory, by either protocol."""
    if data is None or cnp.PyArray_CheckExact(data) or is_weak(data):
        return False
    if hasattr(data, "__dlpack_device__"):
        return data.__dlpack_device__()[0] in (2, 13)  # CUDA, and its managed memory
    return hasattr(data, "__cuda_array_interface__")


cpdef bint is_weak(object data) noexcept:
    """Whether `data` is a Python number or list, which takes the dtype of its partner."""
    return type(data) is float or type(data) is int or type(data) is list


cpdef bint overlaps_itself(Array array) except -1:
    """Whether elements may share memory. Not if each stride spans all the shorter ones' axes."""
    if array is None:
        raise TypeError("overlaps_itself: expected an array, not None")
    cdef const Layout* layout = &array.layout
    cdef int64_t reach
    cdef int axis, other
    for axis in range(0 if layout.contiguous else layout.ndim):
        reach = 0
        for other in range(layout.ndim):
            if other != axis and (
                magnitude(layout.strides[other]) <= magnitude(layout.strides[axis])
            ):
                reach += (layout.shape[other] - 1) * magnitude(layout.strides[other])
        if layout.shape[axis] > 1 and magnitude(layout.strides[axis]) <= reach:
            return True
    return False
