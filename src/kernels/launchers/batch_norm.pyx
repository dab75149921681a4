"""Batch normalisation on arrays, whose channels are axis 1.

With float32, any array of the input's shape may be bfloat16. A result of that shape has the `dtype`
given. By default a gradient has that of the sums, and the forward pass's result that of the input.
"""
cimport cython
from libc.stdint cimport int64_t

from ..arrays.array cimport Array, checked_dtype, new_array, new_view
from .._call cimport BFLOAT16, FLOAT64, MAX_RANK, Layout, Settings, compute_dtype
from ..arrays.launch cimport Kernel, launch
from .elementwise cimport cast, contiguous
from .views cimport move_axis, reshape_to

from .variance import Scaling

cdef Kernel MOMENTS = Kernel("batch_norm", "channel_moments", takes_bfloat16=True)
cdef Kernel FORWARD = Kernel("batch_norm", "batch_norm", takes_bfloat16=True)
cdef Kernel SUMS = Kernel("batch_norm", "batch_norm_sums", takes_bfloat16=True)
cdef Kernel INPUT_GRAD = Kernel("batch_norm", "batch_norm_input_grad", takes_bfloat16=True)
ACTIVATIONS = (None, "relu", "silu", "relu6", "hardswish")  # in the order of the kernels' numbers
cdef int64_t TABLE_ROWS = 5, SCALING_ROWS = len(Scaling._fields)


@cython.final
@cython.no_gc
cdef class Operands:
    """The row-major operands of the kernels, each of which takes only some.

    `x`, `out`, `addend`, `g` and `rectified` are (outer, channels, inner). Those that say nothing
    else have an element for each channel.
    """

    cdef Array x, out, mean, variance, weight, bias, addend, g, by_weight, by_bias
    cdef Array scaling  # the rows of a Scaling, if the moments are those of `x`
    cdef Array table  # room for the kernel's five numbers for each channel
    cdef Array partial  # room for (chunks, 2, channels) sums in float64
    cdef Array rectified  # the result of a relu, which masks the gradient
    cdef Array gate, offset  # (images, channels)

    cdef int run(self, Kernel kernel, double eps, object activation) except -1:
        cdef Settings settings
        if kernel is MOMENTS:
            settings.channel_moments.eps = eps
        else:
            settings.batch_norm.eps = eps
            settings.batch_norm.activation = ACTIVATIONS.index(activation)
        operands = (
            self.x, self.out, self.mean, self.variance, self.scaling, self.weight, self.bias,
            self.table, self.addend, self.g, self.by_weight, self.by_bias, self.partial,
            self.rectified, self.gate, self.offset,
        )
        name = "batch_norm" if self.g is None else "batch_norm_grad"
        return launch(kernel, name, self.x.layout.dtype, operands, &settings)


# How the kernels see an input and the arrays of its shape.
cdef struct Order:
    bint channels_last
    int64_t planes[3]  # (outer, channels, inner)
    int64_t strides[MAX_RANK]  # of a dense array with this layout


cdef Order order_of(Array x) except *:
    cdef const Layout* layout = &x.layout
    if layout.ndim < 2:
        raise ValueError(f"batch_norm: shape {x.shape} has too few axes")
    cdef int64_t batch = layout.shape[0], channels = layout.shape[1], pixels = 1
    cdef Order order
    cdef int axis
    order.channels_last = layout.strides[1] == 1 and channels > 1
    for axis in range(layout.ndim - 1, 1, -1):
        order.strides[axis] = pixels * channels if order.channels_last else pixels
        pixels *= layout.shape[axis]
    order.strides[0], order.strides[1] = channels * pixels, 1 if order.channels_last else pixels
    order.planes[0] = batch * pixels if order.channels_last else batch
    order.planes[1], order.planes[2] = channels, 1 if order.channels_last else pixels
    return order


cdef bint lies_in(const Order* order, Array array) noexcept:
    cdef int axis
    for axis in range(array.layout.ndim):
        if array.layout.shape[axis] > 1 and array.layout.strides[axis] != order.strides[axis]:
            return False
    return array.layout.size == order.planes[0] * order.planes[1] * order.planes[2]


cdef Array planes(const Order* order, Array array):
    """The array as (outer, channels, inner), which is a copy if its layout differs."""
    cdef int64_t[3] strides = [order.planes[1] * order.planes[2], order.planes[2], 1]
    if array is None:
        return None
    if lies_in(order, array):
        return new_view(array, 3, order.planes, strides, 0)
    if order.channels_last:
        array = move_axis(array, 1, array.layout.ndim - 1)
    return reshape_to(contiguous(array), 3, order.planes)


cdef Array result_like(const Order* order, Array x, Array donor, object dtype):
    """A new array with the input's layout, or else a gradient that was donated."""
    cdef int code = x.layout.dtype if donor is None else compute_dtype(x.layout.dtype)
    if dtype is not None:
        code = checked_dtype(dtype)
    if donor is not None and donor.donated and donor.layout.dtype == code and lies_in(order, donor):
        donor.donated = False
        return donor
    cdef Array memory = new_array(code, 3, order.planes)
    return new_view(memory, x.layout.ndim, x.layout.shape, order.strides, 0)


cdef inline Array dense(Array array):
    if array is None:
        return None
    return contiguous(cast(array, "float32") if array.layout.dtype == BFLOAT16 else array)


cdef Array by_channel(Array x):
    return new_array(compute_dtype(x.layout.dtype), 1, &x.layout.shape[1])


cdef Array rows_by_channel(Array x, int64_t rows):
    cdef int64_t[2] shape = [rows, x.layout.shape[1]]
    return new_array(compute_dtype(x.layout.dtype), 2, shape)


cdef Array by_image(Array array, Array x):
    return None if array is None else reshape_to(dense(array), 2, x.layout.shape)


cdef Array partial_sums(const Order* order):
    """The shape alone sets the chunks. Each reads far more than its sums take to write and join."""
    cdef int64_t values = order.planes[0] * order.planes[2], channels = order.planes[1]
    cdef int64_t chunks = min(max(values // 64, min(values // 8, 4)), values * channels // 16384)
    cdef int64_t[3] shape = [max(min(chunks, max(values // 512, 64)), 1), 2, channels]
    return new_array(FLOAT64, 3, shape)


cdef Operands operands_for(
    const Order* order, Array x, Array mean, Array variance, Array own, Array weight, Array bias
):
    cdef Operands operands = Operands.__new__(Operands)
    operands.x, operands.table = planes(order, x), rows_by_channel(x, TABLE_ROWS)
    operands.mean, operands.variance, operands.scaling = dense(mean), dense(variance), dense(own)
    operands.weight, operands.bias = dense(weight), dense(bias)
    return operands


cdef int take_sums(Operands operands, const Order* order, double eps, object activation) except -1:
    operands.by_weight, operands.by_bias = by_channel(operands.x), by_channel(operands.x)
    operands.partial = partial_sums(order)
    operands.run(SUMS, eps, activation)
    operands.partial = None
    return 0


def as_planes(Array x not None, Array array):
    """An array of the shape of `x`, as the kernels see that."""
    cdef Order order = order_of(x)
    return planes(&order, array)


def channel_moments(Array x not None, eps):
    """The mean, the variance and the rows of the Scaling of each channel."""
    cdef Order order = order_of(x)
    cdef Operands operands = Operands.__new__(Operands)
    operands.x, operands.partial = planes(&order, x), partial_sums(&order)
    operands.mean, operands.variance = by_channel(x), by_channel(x)
    operands.scaling = rows_by_channel(x, SCALING_ROWS)
    operands.run(MOMENTS, eps, None)
    return operands.mean, operands.variance, operands.scaling


def batch_norm(x, mean, variance, own, weight, bias, eps, dtype=None):
    """`own` holds the Scaling of `x`, if the moments are its own."""
    return activated_batch_norm(x, mean, variance, own, weight, bias, None, eps, None, dtype)


def activated_batch_norm(
    Array x not None, mean, variance, own, weight, bias, addend, eps, activation, dtype=None
):
    cdef Order order = order_of(x)
    cdef Operands operands = operands_for(&order, x, mean, variance, own, weight, bias)
    out = result_like(&order, x, None, dtype)
    operands.out, operands.addend = planes(&order, out), planes(&order, addend)
    operands.run(FORWARD, eps, activation)
    return out


def batch_norm_sums(
    Array g not None, gate, offset, rectified, Array x not None, mean, variance, own, weight, bias,
    eps, activation, dtype=None,
):
    """The gradients of the norm's result, its weight and its bias.

    `g * gate + offset` is that of the activation's result. Relu's is masked by `rectified`, if the
    relu's input was not the norm's result alone.
    """
    cdef Order order = order_of(x)
    out = result_like(&order, x, g, dtype)
    cdef Operands operands = operands_for(&order, x, mean, variance, own, weight, bias)
    operands.out, operands.g = planes(&order, out), planes(&order, g)
    operands.rectified = planes(&order, rectified)
    operands.gate, operands.offset = by_image(gate, x), by_image(offset, x)
    take_sums(operands, &order, eps, activation)
    return out, operands.by_weight, operands.by_bias


def batch_norm_input_grad(
    Array g not None, Array x not None, mean, variance, own, weight, by_weight, by_bias, eps,
    dtype=None,
):
    """From the three results of `batch_norm_sums`."""
    cdef Order order = order_of(x)
    out = result_like(&order, x, g, dtype)
    cdef Operands operands = operands_for(&order, x, mean, variance, own, weight, None)
    operands.out, operands.g = planes(&order, out), planes(&order, g)
    operands.by_weight, operands.by_bias = dense(by_weight), dense(by_bias)
    operands.run(INPUT_GRAD, eps, None)
    return out


def batch_norm_grad(
    Array g not None, Array x not None, mean, variance, own, weight, eps, dtype=None
):
    """The gradients of x, the weight and the bias."""
    cdef Order order = order_of(x)
    out = result_like(&order, x, g, dtype)
    cdef Operands operands = operands_for(&order, x, mean, variance, own, weight, None)
    operands.g = planes(&order, g)
    take_sums(operands, &order, eps, None)
    operands.out = planes(&order, out)
    operands.run(INPUT_GRAD, eps, None)
    return out, operands.by_weight, operands.by_bias
