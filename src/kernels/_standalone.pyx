"""The four hot kernels for use on their own: any buffer in, NumPy arrays out, or CUDA arrays."""
cimport numpy as cnp
from libc.stdint cimport int64_t

from .arrays.array cimport (
    Array, address, broadcast_into, byte_span, checked_nesting, dtype_code, from_numpy, lend,
    lie_alike, new_array, normalize_axis, numpy_dtype, same_shape, scalar_array, shape_of, to_numpy,
)
from .arrays.foreign cimport is_on_gpu, is_weak, overlaps_itself
from ._call cimport BFLOAT16, FLOAT32, FLOAT64, NO_DTYPE, Layout, is_float, promote
from .launchers.elementwise cimport Formula, along_axis, cast
from .launchers.products cimport multiply_into, product_shape
from .launchers.reductions cimport reduce_axes
from .launchers.softmax cimport cross_entropy, loss_options
from .cpu.reduce.kinds cimport SUM

import numpy as np

from .._imports import import_late

cnp.import_array()

cdef Formula ADD = Formula("bias_add", 2, "add"), MULTIPLY = Formula("broadcast_mul", 2, "multiply")


cdef object as_ndarray(str name, object data):
    checked_nesting(name, data)
    try:
        ndarray = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if ndarray.ndim > 16:
        raise ValueError(f"{name}: rank {ndarray.ndim} is above the limit of 16")
    return ndarray


cdef object on_gpu():
    return import_late(f"{__package__}.cuda.standalone")


cdef inline Array lend_quickly(object data):
    if cnp.PyArray_CheckExact(data) and cnp.PyArray_NDIM(<cnp.ndarray>data) <= 16:
        return lend(data)
    return data if type(data) is Array else None  # as Numba's arrays of floats arrive


cdef Array floats(str name, object data):
    cdef Array array = lend_quickly(data)
    if array is not None and is_float(array.layout.dtype):
        return array
    data = as_ndarray(name, data)
    if not is_float(dtype_code(data.dtype)):
        raise TypeError(f"{name}: expected float32 or float64, not {data.dtype}")
    return from_numpy(data)


cdef inline Array widened(Array array):
    return cast(array, numpy_dtype(FLOAT32)) if array.layout.dtype == BFLOAT16 else array


cdef inline Array rounded_as(Array operand, Array result):
    """What was worked out from a `widened` operand, in that operand's dtype."""
    return cast(result, numpy_dtype(BFLOAT16)) if operand.layout.dtype == BFLOAT16 else result


cdef inline tuple float_pair(str name, object a, object b):
    """Both in the wider dtype. A Python number or list takes its partner's."""
    cdef Array left = None if is_weak(a) else floats(name, a)
    cdef Array right = None if is_weak(b) else floats(name, b)
    cdef int dtype = promote(
        NO_DTYPE if left is None else left.layout.dtype,
        NO_DTYPE if right is None else right.layout.dtype,
    )
    if dtype == NO_DTYPE:
        dtype = FLOAT64
    return in_dtype(name, left, a, dtype), in_dtype(name, right, b, dtype)


cdef inline Array in_dtype(str name, Array array, object data, int dtype):
    if array is not None:
        return array if array.layout.dtype == dtype else cast(array, numpy_dtype(dtype))
    if type(data) is not list:
        return scalar_array(dtype, data)
    data = as_ndarray(name, data)
    return floats(name, data.astype(numpy_dtype(dtype)) if data.dtype.kind in "iuf" else data)


cdef bint overlap(Array a, Array b) noexcept:
    cdef int64_t a_low, a_high, b_low, b_high
    byte_span(&a.layout, &a_low, &a_high)
    byte_span(&b.layout, &b_low, &b_high)
    return address(a) + a_low < address(b) + b_high and address(b) + b_low < address(a) + a_high


cdef object checked_out(str name, object out, const Layout* shape, int dtype):
    """The caller's `out`, as a NumPy array of the same memory, or as the Array that Numba gave."""
    if type(out) is Array:
        if (<Array>out).layout.dtype == dtype and same_shape(&(<Array>out).layout, shape):
            return out
        out = to_numpy(out, True)
    if not isinstance(out, cnp.ndarray):
        try:
            out = np.asarray(memoryview(out))
        except TypeError:
            raise TypeError(f"{name}: out must be an array, not {type(out).__name__}") from None
    if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out):
        raise ValueError(f"{name}: out is read-only")
    if dtype_code(out.dtype) != dtype:
        raise TypeError(f"{name}: out must be {numpy_dtype(dtype)}, not {out.dtype}")
    if out.shape != shape_of(shape):
        raise ValueError(f"{name}: out must have shape {shape_of(shape)}, not {out.shape}")
    return out


cdef Array direct_target(object out, Array a, Array b, bint elementwise):
    """`out` as a kernel can write it while it reads `a` and `b`, or None."""
    cdef Array target = out if type(out) is Array else lend(out), operand
    if target is None or overlaps_itself(target):
        return None
    for operand in (a, b):
        if overlap(target, operand) and not (
            elementwise and address(target) == address(operand)
            and lie_alike(&target.layout, &operand.layout)
        ):
            return None
    return target


cdef int copy_into(object out, Array result) except -1:
    (to_numpy(out, True) if type(out) is Array else out)[...] = to_numpy(result, False)
    return 0


cdef Array combine(Formula formula, Array a, Array b, object out):
    cdef Layout shape = a.layout
    if out is None or not broadcast_into(&shape, &b.layout, b.layout.ndim):
        return formula.evaluate((a, b), (), None)
    given = checked_out(formula.name, out, &shape, a.layout.dtype)
    cdef Array target = direct_target(given, a, b, True)
    cdef Array result = formula.evaluate((a, b), (), target)
    if target is None:
        copy_into(given, result)
    return None


cdef Array cpu_matmul(object a, object b, object out):
    cdef Array left, right, target = None
    cdef Layout shape
    left, right = float_pair("matmul", a, b)
    product_shape("matmul", left, right, &shape)
    if out is not None:
        given = checked_out("matmul", out, &shape, left.layout.dtype)
        target = direct_target(given, left, right, False)
    cdef Array result = target
    if target is None:
        result = new_array(left.layout.dtype, shape.ndim, shape.shape)
    multiply_into("matmul", result, left, right, None, None, False)
    if out is None:
        return result
    if target is None:
        copy_into(given, result)
    return None


cdef Array cpu_bias_add(object x, object bias, object axis, object out):
    cdef Array values, offsets
    values, offsets = float_pair("bias_add", x, bias)
    return combine(ADD, values, along_axis("bias_add", values, offsets, axis), out)


cdef Array cpu_bias_add_grad(object grad, object axis):
    cdef Array values = floats("bias_add_grad", grad)
    cdef int kept = normalize_axis("bias_add_grad", axis, values.layout.ndim)
    cdef int others = (1 << values.layout.ndim) - 1 - (1 << kept)
    return rounded_as(values, reduce_axes(SUM, widened(values), others, False, 1, None))


cdef Array cpu_broadcast_mul(object a, object b, object out):
    cdef Array left, right
    left, right = float_pair("broadcast_mul", a, b)
    return combine(MULTIPLY, left, right, out)


cdef Array labels_of(str name, object labels, int dtype):
    cdef Array array = lend_quickly(labels)
    if array is None:
        labels = as_ndarray(name, labels)
        if labels.dtype.kind not in "biuf" and dtype_code(labels.dtype) != BFLOAT16:
            raise TypeError(f"{name}: labels must be integers or probabilities, not {labels.dtype}")
        if labels.dtype.kind == "u" and labels.size and labels.max() >= 2**63:
            raise ValueError(f"{name}: label {labels.max()} in row {labels.argmax()} is too large")
        if dtype_code(labels.dtype) == NO_DTYPE:
            labels = labels.astype(numpy_dtype(dtype) if labels.dtype.kind == "f" else np.int64)
        array = from_numpy(labels)
    return cast(array, numpy_dtype(dtype)) if is_float(array.layout.dtype) else array


cdef tuple cpu_cross_entropy(object logits, object labels, object ignore_index, double smoothing):
    cdef Array values = floats("softmax_cross_entropy", logits), loss, backprop
    cdef Array wide = widened(values)
    loss, backprop = cross_entropy(
        wide, labels_of("softmax_cross_entropy", labels, wide.layout.dtype), ignore_index, smoothing
    )
    return rounded_as(values, loss), rounded_as(values, backprop)


cdef inline object returned(Array result, object out):
    return out if result is None else to_numpy(result, True)


def matmul(a, b, *, out=None):
    """The matrix product, as `numpy.matmul`: vectors, batches and broadcast batches.

    Transposed and strided views are read where they lie. `out` may overlap an operand.
    """
    if is_on_gpu(a) or is_on_gpu(b) or is_on_gpu(out):
        return on_gpu().matmul(a, b, out)
    return returned(cpu_matmul(a, b, out), out)


def bias_add(x, bias, *, axis=-1, out=None):
    """Add a 1-D `bias` along one axis of `x`. For NCHW images that is `axis=1`."""
    if is_on_gpu(x) or is_on_gpu(bias) or is_on_gpu(out):
        return on_gpu().bias_add(x, bias, out, axis)
    return returned(cpu_bias_add(x, bias, axis, out), out)


def bias_add_grad(grad, *, axis=-1):
    """The gradient of `bias_add` by its bias: the sum of `grad` over every other axis."""
    if is_on_gpu(grad):
        return on_gpu().bias_add_grad(grad, axis)
    return to_numpy(cpu_bias_add_grad(grad, axis), True)


def broadcast_mul(a, b, *, out=None):
    """The elementwise product, with NumPy's broadcasting."""
    if is_on_gpu(a) or is_on_gpu(b) or is_on_gpu(out):
        return on_gpu().broadcast_mul(a, b, out)
    return returned(cpu_broadcast_mul(a, b, out), out)


def softmax_cross_entropy(logits, labels, *, ignore_index=None, label_smoothing=0.0):
    """Return `(loss, backprop)`: the loss of each row, and its gradient by that row's logits.

    Classes lie on the last axis. Labels are integers, or probabilities shaped like the logits.
    A row whose label is `ignore_index` has no loss and no gradient.
    """
    ignore_index, label_smoothing = loss_options(ignore_index, label_smoothing)
    if is_on_gpu(logits) or is_on_gpu(labels):
        return on_gpu().softmax_cross_entropy(logits, labels, ignore_index, label_smoothing)
    loss, backprop = cpu_cross_entropy(logits, labels, ignore_index, label_smoothing)
    return to_numpy(loss, True), to_numpy(backprop, True)
