# Sharing memory with NumPy's arrays, in both directions.
# Needs array_dtypes.pxi.

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(
        PyTypeObject*, void*, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*
    )


cpdef bint has_stray_bytes(object booleans) except -1:
    """Whether NumPy's array stores True as a byte other than 1. Kernels assume 0 and 1."""
    cdef cnp.ndarray source = <cnp.ndarray?>booleans
    cdef const uint8_t* data = <uint8_t*>cnp.PyArray_DATA(source)
    cdef uint8_t seen = 0
    cdef int64_t size = cnp.PyArray_SIZE(source), at
    if size > 4096 or not cnp.PyArray_ISONESEGMENT(source):  # a short loop beats the calls
        distinct = booleans[tuple([slice(None if step else 1) for step in booleans.strides])]
        return np.asarray(distinct).view(np.uint8).max(initial=0) > 1
    for at in range(size):
        seen |= data[at]
    return seen > 1


cdef Array lend(object ndarray):
    """The memory of a NumPy array that the caller keeps alive, or None if kernels can't read it."""
    cdef cnp.ndarray source = <cnp.ndarray>ndarray
    cdef int number = cnp.PyArray_TYPE(source), ndim = cnp.PyArray_NDIM(source), dtype, axis
    cdef int64_t strides[MAX_RANK]
    if number == cnp.NPY_FLOAT or number == cnp.NPY_DOUBLE:
        dtype = FLOAT32 if number == cnp.NPY_FLOAT else FLOAT64
    elif cnp.PyTypeNum_ISSIGNED(number) and cnp.PyArray_ITEMSIZE(source) >= 4:
        dtype = INT32 if cnp.PyArray_ITEMSIZE(source) == 4 else INT64
    elif number == cnp.NPY_BOOL or number == cnp.NPY_UBYTE:
        dtype = BOOL if number == cnp.NPY_BOOL else UINT8
    elif cnp.PyTypeNum_ISUSERDEF(number) and dtype_code(ndarray.dtype) == BFLOAT16:
        dtype = BFLOAT16
    else:
        return None
    if not cnp.PyArray_ISBEHAVED_RO(source) or (dtype == BOOL and has_stray_bytes(ndarray)):
        return None
    cdef Array array = shaped(dtype, ndim, <int64_t*>cnp.PyArray_DIMS(source))
    for axis in range(ndim):
        strides[axis] = cnp.PyArray_STRIDE(source, axis) // item_size(dtype)
    set_strides(&array.layout, strides)
    array.offset = <int64_t>cnp.PyArray_DATA(source)
    return array


cdef object owner_of(object ndarray):
    """What to hold to keep a NumPy array's memory alive, however often it has been passed around.

    Each trip from a tensor to another library and back would add a link to a chain of owners.
    """
    cdef Storage storage
    base = ndarray
    while isinstance(base, cnp.ndarray) and cnp.PyArray_BASE(<cnp.ndarray>base) != NULL:
        base = <object>cnp.PyArray_BASE(<cnp.ndarray>base)
    if type(base) is Array:
        storage = (<Array>base).storage
        if storage is not None and storage.region.owner is not None:
            return storage.region.owner
    # Other links cannot be seen through. Python frees nested tuples without deep recursion.
    return (ndarray,)


cpdef Array from_numpy(object ndarray):
    """Share a NumPy array's memory, or copy it if kernels cannot read it as it is."""
    cdef Array array = lend(<cnp.ndarray?>ndarray)
    cdef int64_t low, high
    if array is None:
        dtype = numpy_dtype(checked_dtype(ndarray.dtype))
        ndarray = (ndarray.view(np.uint8) if dtype.kind == "b" else ndarray).astype(dtype)
        array = lend(ndarray)
    byte_span(&array.layout, &low, &high)
    hold(array, foreign_storage(<char*>array.offset + low, high - low, owner_of(ndarray)), -low)
    return array


cdef object to_numpy(Array array, bint writable):
    cdef cnp.npy_intp strides[MAX_RANK]
    cdef int axis
    if array.device is not None or (array.storage is not None and array.storage.region is None):
        raise RuntimeError("the array's values are not in the CPU's memory")
    for axis in range(array.layout.ndim):
        strides[axis] = array.layout.strides[axis] * item_size(array.layout.dtype)
    if array.storage is not None:
        array.storage.exports += 1
    dtype = public_dtype(array.layout.dtype)
    Py_INCREF(dtype)  # NumPy takes over this reference, and the one to the base below
    result = PyArray_NewFromDescr(
        &PyArray_Type, <void*>dtype, array.layout.ndim, <cnp.npy_intp*>array.layout.shape,
        strides, address(array), cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL,
    )
    cnp.set_array_base(<cnp.ndarray>result, array)
    return result
