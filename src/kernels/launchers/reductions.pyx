"""Reductions of arrays. `axes` is a tuple of distinct axes, none negative."""

from libc.stdint cimport int64_t

from ..arrays.array cimport Array, new_array, read_shape
from .._call cimport (
    BFLOAT16, FLOAT64, INT64, SCRATCH_BYTES, Layout, ReduceSettings, Settings, compute_dtype,
    is_float, promote,
)
from .elementwise cimport cast, contiguous, filled
from ..arrays.launch cimport Kernel, launch
from .views cimport reshape_to, three_axes
from ..cpu.reduce.kinds cimport *

cdef enum:
    PREFIX_ROW_BYTES = 256  # of `product_grad`: 16 for each lane of the widest vector

cdef Kernel REDUCE = Kernel("reductions", "reduce", takes_bfloat16=True)  # for sums only
cdef Kernel FIND = Kernel("reductions", "find")
cdef Kernel MULTIPLY = Kernel("reductions", "multiply")
cdef Kernel RUNNING_PRODUCT = Kernel("reductions", "running_product")
cdef Kernel REDUCE_MIDDLE = Kernel("any_dtype_reductions", "reduce")
cdef Kernel WIDEN = Kernel("any_dtype_reductions", "widen")
cdef tuple NAMES = ("sum", "max", "min", "prod", "var", "argmax", "argmin", "cumulative_sum")


cdef inline int bits_of(tuple axes) except -1:
    cdef int bits = 0
    cdef int axis
    for axis in axes:
        bits |= 1 << axis
    return bits


cdef void reduced_shape(const Layout* x, int axes, bint keepdims, Layout* result) noexcept:
    cdef int axis
    result.ndim = 0
    for axis in range(x.ndim):
        if keepdims or not axes >> axis & 1:
            result.shape[result.ndim] = 1 if axes >> axis & 1 else x.shape[axis]
            result.ndim += 1


cdef Array reduce_middle(int kind, Array x, int first, int last, int dtype):
    cdef Layout shape
    cdef Settings settings
    settings.reduce = ReduceSettings(kind=kind, axes=0, divisor=1)
    reduced_shape(&x.layout, 0 if kind == RUNNING_SUM else (2 << last) - (1 << first), True, &shape)
    cdef Array out = new_array(dtype, shape.ndim, shape.shape)
    x = three_axes(contiguous(x), first, last + 1 - first)
    launch(REDUCE_MIDDLE, NAMES[kind], dtype, (out, x), &settings)
    return out


cdef Array reduce_integers(int kind, Array x, int axes, const Layout* shape):
    """Sums and products are int64."""
    cdef int last = x.layout.ndim - 1, first
    cdef bint widens = kind == SUM or kind == PROD
    cdef Settings settings
    if x.layout.size == 0:
        return filled(
            INT64 if widens else x.layout.dtype, shape.ndim, shape.shape, int(kind == PROD)
        )
    if widens:
        out = new_array(INT64, shape.ndim, shape.shape)
        settings.widen = ReduceSettings(kind=kind, axes=axes, divisor=1)
        launch(WIDEN, NAMES[kind], INT64, (out, x), &settings)
        return out
    while last >= 0:
        first = last + 1
        while first and axes >> (first - 1) & 1:
            first -= 1
        if first <= last:
            x = reduce_middle(kind, x, first, last, x.layout.dtype)
        last = min(first, last) - 1
    return reshape_to(x, shape.ndim, shape.shape)


cdef Array reduce_axes(int kind, Array x, int axes, bint keepdims, double divisor, Array center):
    cdef Layout shape
    cdef Settings settings
    cdef int axis
    for axis in range(x.layout.ndim if x.layout.size == 0 and (kind == MAX or kind == MIN) else 0):
        if axes >> axis & 1 and x.layout.shape[axis] == 0:
            raise ValueError(f"{NAMES[kind]}: axis {axis} of shape {x.shape} is empty")
    reduced_shape(&x.layout, axes, keepdims, &shape)
    if not is_float(x.layout.dtype):
        return reduce_integers(kind, x, axes, &shape)
    if x.layout.dtype == BFLOAT16 and kind != SUM:
        raise TypeError(f"{NAMES[kind]}: expected float32 or float64, not bfloat16")
    cdef Array out = new_array(compute_dtype(x.layout.dtype), shape.ndim, shape.shape)
    settings.reduce = ReduceSettings(kind=kind, axes=axes, divisor=divisor)
    cdef Kernel kernel = MULTIPLY if kind == PROD else REDUCE
    launch(kernel, NAMES[kind], x.layout.dtype, (out, x, center), &settings)
    return out


cdef inline Array rounded_like(Array sums, Array x, object dtype):
    """bfloat16 is summed in float32. The result has the `dtype` given, or else x's again."""
    if dtype is None:
        return cast(sums, x.dtype) if x.layout.dtype == BFLOAT16 else sums
    return cast(sums, dtype)


def total(Array x not None, tuple axes, bint keepdims, double divisor=1, dtype=None):
    return rounded_like(reduce_axes(SUM, x, bits_of(axes), keepdims, divisor, None), x, dtype)


def largest(Array x not None, tuple axes, bint keepdims):
    return reduce_axes(MAX, x, bits_of(axes), keepdims, 1, None)


def smallest(Array x not None, tuple axes, bint keepdims):
    return reduce_axes(MIN, x, bits_of(axes), keepdims, 1, None)


def product(Array x not None, tuple axes, bint keepdims):
    return reduce_axes(PROD, x, bits_of(axes), keepdims, 1, None)


def squares(Array x not None, Array center, tuple axes, bint keepdims, double divisor):
    """The sum of squared distances from `center`, which has an element for each result."""
    center = None if center is None else contiguous(center)
    return reduce_axes(SQUARES, x, bits_of(axes), keepdims, divisor, center)


def sum_to(Array x not None, shape, dtype=None):
    """Undo a broadcast from `shape`."""
    cdef Layout wanted
    read_shape(shape, &wanted)
    cdef int extra = x.layout.ndim - wanted.ndim, axis
    cdef int axes = 0
    cdef bint fits = extra >= 0
    for axis in range(x.layout.ndim if fits else 0):
        if axis < extra or wanted.shape[axis - extra] != x.layout.shape[axis]:
            axes |= 1 << axis
            fits &= axis < extra or wanted.shape[axis - extra] == 1
    if not fits:
        raise ValueError(f"sum: shape {x.shape} is not a broadcast of {shape}")
    x = rounded_like(reduce_axes(SUM, x, axes, False, 1, None), x, dtype)
    return x if x.layout.ndim == wanted.ndim else reshape_to(x, wanted.ndim, wanted.shape)


def position(Array x not None, int axis, bint keepdims, bint of_largest):
    """Where the first largest or smallest element lies along an axis. A NaN counts as both."""
    cdef int kind = ARGMAX if of_largest else ARGMIN
    cdef Layout shape
    cdef Array out
    if x.layout.shape[axis] == 0:
        raise ValueError(f"{NAMES[kind]}: axis {axis} of shape {x.shape} is empty")
    reduced_shape(&x.layout, 1 << axis, keepdims, &shape)
    if not is_float(x.layout.dtype):
        return reshape_to(reduce_middle(kind, x, axis, axis, INT64), shape.ndim, shape.shape)
    out, x = new_array(INT64, shape.ndim, shape.shape), three_axes(contiguous(x), axis)
    wanted = reduce_axes(MAX if of_largest else MIN, x, 2, False, 1, None)
    launch(FIND, NAMES[kind], x.layout.dtype, (out, x, wanted), NULL)
    return out


def running_sum(Array x not None, int axis):
    return reduce_middle(RUNNING_SUM, x, axis, axis, promote(x.layout.dtype, INT64))


def running_product(Array x not None, int axis):
    """Of floats."""
    cdef Array out = new_array(x.layout.dtype, x.layout.ndim, x.layout.shape)
    operands = out, three_axes(contiguous(x), axis), None, None
    launch(RUNNING_PRODUCT, "cumprod", x.layout.dtype, operands, NULL)
    return out


def product_grad(Array g not None, Array x not None, int axis):
    """`g` is the gradient of the running products, or with a size of 1 there, of the last."""
    cdef Array out = new_array(x.layout.dtype, x.layout.ndim, x.layout.shape), prefixes = None
    cdef int64_t[2] room = [x.layout.size, 2]
    if x.layout.shape[axis] > SCRATCH_BYTES // PREFIX_ROW_BYTES:
        prefixes = new_array(FLOAT64, 2, room)
    operands = out, three_axes(contiguous(x), axis), three_axes(contiguous(g), axis), prefixes
    launch(RUNNING_PRODUCT, "prod_grad", x.layout.dtype, operands, NULL)
    return out
