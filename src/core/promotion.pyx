"""Turning what users pass into tensors of the dtype that an op works in.

NumPy arrays are copied, so that no later write to one changes a result or a gradient. Python
numbers and lists are weak: they take the dtype of the tensors beside them.
"""
cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject

from ..kernels.arrays.array cimport (
    Array, checked_nesting, current_plan, dtype_code, from_numpy, lend, numpy_dtype, scalar_array,
    swap_plan,
)
from ..kernels._bfloat16 cimport from_bfloat16, to_bfloat16
from ..kernels._call cimport (
    BFLOAT16, BOOL, FLOAT32, FLOAT64, INT32, INT64, MAX_RANK, NO_DTYPE, is_float, is_integer,
    promote_weak, promote as promote_dtypes,
)
from ..kernels.launchers.elementwise cimport copy
from .context cimport context, guard_attribute
from .dispatch cimport Op, apply, apply_at, apply_pair
from .tensor cimport Binary, Deferred, Tensor, installed, wrap

import numpy as np

from ..kernels.arrays.array import listed_dtypes
from ..kernels.arrays.dlpack import to_ndarray
from .dispatch import ASTYPE
from .frames import frame_values, is_frame

cnp.import_array()


@cython.final
cdef class Defaults:
    """An object of its own, so that a trace can guard its attribute."""

    cdef readonly int float_code
    cdef object __weakref__


cdef Defaults defaults = Defaults()
defaults.float_code = FLOAT32


cdef int default_float() except -1:
    """A trace that asks holds only until the answer changes."""
    guard_attribute(defaults, "float_code")
    return defaults.float_code


def default_dtype():
    """The dtype of floats that nothing else gives one."""
    return numpy_dtype(default_float())


def set_default_dtype(dtype):
    """Choose float32 or float64 for Python floats, creation ops, random ops and new layers.

    It holds for every thread. Tensors and layers that exist keep their dtypes.
    """
    cdef int code = dtype_code(as_dtype("set_default_dtype", dtype))
    if code != FLOAT32 and code != FLOAT64:
        raise TypeError(f"set_default_dtype: expected float32 or float64, not {numpy_dtype(code)}")
    runner = context().runner
    if runner is not None:
        runner.refuse("it calls hotgrad.set_default_dtype")
    defaults.float_code = code


cdef bint holds_tensors(str name, object data, int depth) except -1:
    """Also refuses a list that is nested too deep, or contains itself."""
    if depth >= MAX_RANK:
        raise ValueError(f"{name}: the data is nested beyond the rank limit of {<int>MAX_RANK}")
    cdef bint found = False
    for item in data:
        if isinstance(item, (list, tuple)):
            found |= holds_tensors(name, item, depth + 1)
        else:
            found |= isinstance(item, Tensor)
    return found


cdef object as_ndarray(str name, object data):
    try:
        ndarray = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    except TypeError:  # PyTorch gives its bfloat16 to NumPy only by DLPack
        if not (hasattr(data, "__dlpack__") and "bfloat16" in str(getattr(data, "dtype", ""))):
            raise
        ndarray = to_ndarray(data)
    if ndarray.dtype.kind not in "biuf" and dtype_code(ndarray.dtype) != BFLOAT16:
        what = ndarray.dtype if hasattr(data, "dtype") else f"{type(data).__name__} {data!r:.60}"
        if ndarray.dtype == object and isinstance(data, np.ndarray):
            what = "object. If this came from a DataFrame, pass the DataFrame itself"
        raise TypeError(f"{name}: expected booleans, int64 integers or real numbers, not {what}")
    if ndarray.ndim > MAX_RANK:
        raise ValueError(f"{name}: rank {ndarray.ndim} is above the limit of {<int>MAX_RANK}")
    if type(data) is not np.ndarray and np.any(getattr(data, "_mask", False)):
        raise ValueError(f"{name}: the array has masked values; fill them first")
    return ndarray


cdef object converted(str name, object ndarray, int dtype):
    """The values in another dtype. Integers that would change are refused."""
    if dtype_code(ndarray.dtype) == dtype:
        return ndarray
    with np.errstate(over="ignore", invalid="ignore"):
        values = ndarray.astype(numpy_dtype(dtype))  # first, since it refuses an absurd size
    if ndarray.dtype.kind in "iu" and is_integer(dtype) and ndarray.size:
        limits = np.iinfo(numpy_dtype(dtype))
        for extreme in (int(ndarray.min()), int(ndarray.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{name}: {extreme} does not fit in {numpy_dtype(dtype)}")
    return values


cdef int widened(str name, object ndarray) except -1:
    """The dtype that a tensor holds an array's values in."""
    cdef int code = dtype_code(ndarray.dtype)
    dtype = ndarray.dtype
    if code != NO_DTYPE:
        return code
    if dtype.kind != "f":
        return INT32 if dtype.itemsize < 4 else INT64
    if dtype.itemsize > 8 and not np.array_equal(ndarray, ndarray.astype(float), equal_nan=True):
        raise ValueError(f"{name}: these {dtype} values do not fit in float64")
    return FLOAT32 if dtype.itemsize < 4 else FLOAT64


cdef Tensor copied_now(Array array):
    """Even while ops are only being planned, since a constant's values come from no op."""
    if current_plan() is None:
        return wrap(copy(array))
    plan = swap_plan(None)
    try:
        return wrap(copy(array))
    finally:
        swap_plan(plan)


cdef object from_frame(str name, object frame, int dtype):
    """For integers, unlike columns are converted one by one, since a float could round an id."""
    if dtype == NO_DTYPE or is_float(dtype):
        return frame_values(name, frame, True)
    if frame.ndim == 1 or len(set(frame.dtypes)) < 2:
        return frame_values(name, frame, False)
    columns = [converted(name, frame_values(name, x, False), dtype) for _, x in frame.items()]
    return np.stack(columns).T


cdef Tensor from_array(str name, object data, int dtype, bint share):
    cdef Array array
    if cnp.PyArray_CheckExact(data) and cnp.PyArray_NDIM(<cnp.ndarray>data) <= MAX_RANK:
        array = lend(data)
        if array is not None and not share and (dtype == NO_DTYPE or dtype == array.layout.dtype):
            return copied_now(array)
    elif hasattr(type(data), "iloc") and is_frame(data):
        data = from_frame(name, data, dtype)
    ndarray = as_ndarray(name, data)
    values = converted(name, ndarray, widened(name, ndarray) if dtype == NO_DTYPE else dtype)
    array = lend(values)
    if share or array is None:
        return wrap(from_numpy(values))
    return copied_now(array)


cdef inline bint is_number(object data) noexcept:
    return type(data) is float or type(data) is int or type(data) is bool


cdef inline bint is_weak(object data) noexcept:
    return is_number(data) or isinstance(data, (list, tuple, range))


cdef object settle(str name, object data):
    """A tensor, or else for weak data a Python number or a NumPy array."""
    if isinstance(data, Tensor):
        return data._dense() if isinstance(data, Deferred) else data
    if is_number(data):
        return data
    if not is_weak(data):
        return from_array(name, data, NO_DTYPE, False)
    if not isinstance(data, range) and holds_tensors(name, checked_nesting(name, data), 0):
        return installed["_stack"](name, data)
    first = data
    while isinstance(first, (list, tuple)) and len(first):
        first = first[0]
    if isinstance(first, cnp.ndarray):  # a list of arrays keeps their dtype
        return from_array(name, data, NO_DTYPE, True)
    return as_ndarray(name, data)


cdef inline int weak_kind(object data) except -1:
    if isinstance(data, cnp.ndarray):
        return INT64 if data.dtype.kind in "iu" else BOOL if data.dtype.kind == "b" else FLOAT32
    return FLOAT32 if type(data) is float else BOOL if type(data) is bool else INT64


cdef Tensor in_dtype(str name, object settled, int dtype):
    if type(settled) is float and is_float(dtype):
        return wrap(scalar_array(dtype, settled))
    if isinstance(settled, Tensor):
        if (<Tensor>settled).array.layout.dtype == dtype:
            return <Tensor>settled
        return apply(<Op>ASTYPE, (settled,), (numpy_dtype(dtype),))
    if isinstance(settled, cnp.ndarray):
        return from_array(name, settled, dtype, True)
    try:
        return wrap(scalar_array(dtype, int(settled) if is_integer(dtype) else settled))
    except (ValueError, OverflowError):
        raise ValueError(f"{name}: {settled} does not fit in {numpy_dtype(dtype)}") from None


cdef inline int joined(int strong, int weak, int least) noexcept:
    """`least` is the dtype that the op needs, and counts as one more weak operand."""
    return promote_weak(promote_weak(strong, weak), least)


cdef tuple promote_all(str name, tuple operands, int least, bint optional):
    cdef int strong = NO_DTYPE, weak = NO_DTYPE
    cdef list settled = []
    for operand in operands:
        if operand is not None or not optional:
            operand = settle(name, operand)
            if isinstance(operand, Tensor):
                strong = promote_dtypes(strong, (<Tensor>operand).array.layout.dtype)
            else:
                weak = promote_dtypes(weak, weak_kind(operand))
        settled.append(operand)
    cdef int dtype = joined(strong, weak, least)
    if dtype == FLOAT32 and strong != FLOAT32:  # no tensor has said which float
        dtype = default_float()
    return tuple([None if each is None else in_dtype(name, each, dtype) for each in settled])


cdef inline tuple promote_to(str name, tuple operands, int least, bint optional):
    cdef int dtype = NO_DTYPE
    for operand in operands:
        if operand is None and optional:
            continue
        if not isinstance(operand, Tensor) or (<Tensor>operand).is_abstract or (
            dtype != NO_DTYPE and (<Tensor>operand).array.layout.dtype != dtype
        ):
            return promote_all(name, operands, least, optional)
        dtype = (<Tensor>operand).array.layout.dtype
    if dtype == joined(dtype, NO_DTYPE, least):
        return operands
    return promote_all(name, operands, least, optional)


def promote(str name, *operands):
    """The operands as tensors of one dtype."""
    return promote_to(name, operands, BOOL, False)


def promote_floats(str name, *operands):
    return promote_to(name, operands, FLOAT32, False)


def promote_optional(str name, first, *others):
    """`promote_floats`, where any but the first may be None."""
    return promote_to(
        name, (as_tensor(name, first) if first is None else first, *others), FLOAT32, True
    )


cdef bint has_bfloat16(object data) except -1:
    if isinstance(data, Tensor):
        return (<Tensor>data).array.layout.dtype == BFLOAT16
    if type(data) is list or type(data) is tuple:
        first = data[0] if data else None
        return isinstance(first, (Tensor, cnp.ndarray)) and has_bfloat16(first)
    return isinstance(data, cnp.ndarray) and (
        cnp.PyTypeNum_ISUSERDEF(cnp.PyArray_TYPE(<cnp.ndarray>data))
        and dtype_code(data.dtype) == BFLOAT16
    )


def holds_bfloat16(tuple args, dict kwargs):
    """Whether an argument is a bfloat16 tensor or array, or a list that starts with one."""
    for each in args:
        if has_bfloat16(each):
            return True
    for each in kwargs.values():
        if has_bfloat16(each):
            return True
    return False


def as_tensor(str name, data):
    if type(data) is Tensor:
        return data
    return promote_to(name, (data,), BOOL, False)[0]


def as_float(str name, data):
    if type(data) is Tensor and is_float((<Tensor>data).array.layout.dtype):
        return data
    return promote_to(name, (data,), FLOAT32, False)[0]


def as_dtype(str name, dtype):
    """One of the NumPy dtypes that tensors have. Python's `float` means float64, as in NumPy."""
    try:
        code = dtype_code(dtype) if dtype is not None else NO_DTYPE
    except TypeError:
        raise TypeError(f"{name}: {dtype!r} is not a dtype") from None
    if code == NO_DTYPE:
        raise TypeError(f"{name}: dtype {dtype and np.dtype(dtype)} is none of {listed_dtypes()}")
    return numpy_dtype(code)


def convert(str name, data, dtype=None, bint share=False):
    """`data` as a tensor of `dtype`, with no rounding on the way. It may be `data` itself."""
    cdef int code = NO_DTYPE if dtype is None else dtype_code(as_dtype(name, dtype))
    if not (is_weak(data) or isinstance(data, Tensor)):
        return from_array(name, data, code, share)
    settled = settle(name, data)
    if code == NO_DTYPE:
        if isinstance(settled, Tensor):
            return settled
        code = weak_kind(settled)
        code = default_float() if code == FLOAT32 else code
    return in_dtype(name, settled, code)


def as_indices(str name, data):
    """Integers, as int64. An empty list, or a list of those, counts as integers."""
    tensor = convert(name, data, None)
    if isinstance(data, (list, tuple)) and not tensor.size:
        return in_dtype(name, tensor, INT64)
    if not is_integer((<Tensor>tensor).array.layout.dtype):
        raise TypeError(f"{name}: indices must be integers, not {tensor.dtype}")
    return in_dtype(name, tensor, INT64)


cdef inline int dtype_if_ready(object operand) noexcept:
    if isinstance(operand, Tensor) and not (<Tensor>operand).is_abstract:
        return (<Tensor>operand).array.layout.dtype
    return NO_DTYPE


cdef inline bint would_round(object operand) except -1:
    """Whether this is a Python number that bfloat16 cannot hold."""
    if type(operand) is not float and type(operand) is not int:
        return False
    return not -1e38 < operand < 1e38 or from_bfloat16(to_bfloat16(operand)) != operand


@cython.final
cdef class Promoting(Binary):
    """An op of two operands, called on anything that can be promoted to its dtype."""

    cdef Op op
    cdef int least

    def __init__(self, Op op not None, least):
        self.op, self.least = op, dtype_code(least)

    cdef object call(self, object a, object b):
        cdef int left = dtype_if_ready(a), right = dtype_if_ready(b)
        if (
            (left == BFLOAT16 and would_round(b)) or (right == BFLOAT16 and would_round(a))
        ) and self.op.differentiable:
            return self.call_in_float32(a, b)
        if is_float(left) and (type(b) is float or type(b) is int):
            b = in_dtype(self.op.label, b, left)
        elif is_float(right) and (type(a) is float or type(a) is int):
            a = in_dtype(self.op.label, a, right)
        elif left != right or not is_float(left):
            a, b = promote_to(self.op.label, (a, b), self.least, False)
        return apply_pair(self.op, a, b, ())

    cdef object call_in_float32(self, object a, object b):
        """So that `x / 1001` is rounded once, and does not become `x / 1000`."""
        label = self.op.label
        result = apply_pair(self.op, in_dtype(label, a, FLOAT32), in_dtype(label, b, FLOAT32), ())
        return in_dtype(label, result, BFLOAT16)


def apply_to_float(Op op not None, x):
    """An op of one operand, on anything that can be made a float tensor."""
    if not is_float(dtype_if_ready(x)):
        x = promote_to(op.label, (x,), FLOAT32, False)[0]
    cdef PyObject* operand = <PyObject*>x
    return apply_at(op, &operand, 1, ())
