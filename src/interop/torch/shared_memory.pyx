"""Passing tensors between PyTorch and hotgrad without copying them."""
from libc.stdint cimport int64_t

from ...core.tensor cimport Tensor, wrap
from ...kernels.arrays.array cimport (
    Array, byte_span, from_numpy, hold, is_dense, is_sole_owner, new_array_like, new_view,
    to_numpy,
)
from ...kernels.arrays.buffers cimport Storage, foreign_storage
from ...kernels._call cimport (
    BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, MAX_RANK, UINT8, Layout, item_size,
)
from ...kernels.launchers.elementwise cimport copy

import numpy as np
import torch

from ...kernels.arrays.array import dtype_named

cdef object TorchTensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object from_ndarray = torch.from_numpy
# Booleans go by way of NumPy, where their bytes are checked.
cdef dict CODES = {
    torch.bfloat16: BFLOAT16, torch.float32: FLOAT32, torch.float64: FLOAT64, torch.int32: INT32,
    torch.int64: INT64, torch.uint8: UINT8,
}


cpdef object as_ndarray(object tensor):
    """The same memory, which PyTorch will never resize again."""
    if tensor.dtype is torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16).numpy()
        return bits.view(dtype_named("bfloat16"))
    return tensor.numpy(force=True)


cdef Array borrowed(object tensor):
    """The memory of an ordinary tensor, several times quicker. None for any other tensor."""
    code = CODES.get(tensor.dtype)
    if code is None or (type(tensor) is not TorchTensor and type(tensor) is not Parameter):
        return None
    cdef int64_t start = tensor.data_ptr(), low, high
    cdef tuple shape = <tuple>tensor.shape, strides = <tuple?>tensor.stride()
    if not start or start % item_size(code) or len(shape) > MAX_RANK or tensor.is_neg():
        return None
    cdef Array base = Array.__new__(Array)
    cdef Layout* layout = &base.layout
    cdef int axis
    layout.dtype, layout.ndim = code, len(shape)
    for axis in range(layout.ndim):
        layout.shape[axis], layout.strides[axis] = shape[axis], strides[axis]
    cdef Array array = new_view(base, layout.ndim, layout.shape, layout.strides, 0)
    byte_span(&array.layout, &low, &high)
    hold(array, foreign_storage(<char*>start, high, tensor.untyped_storage()), 0)
    return array


cpdef Tensor shared(object tensor):
    """PyTorch's tensor as one of ours. To use it after PyTorch has run, ask `has_moved` first."""
    cdef Array array = borrowed(tensor)
    return wrap(from_numpy(as_ndarray(tensor)) if array is None else array)


def has_moved(Storage storage not None):
    """Whether PyTorch has put the values of a shared tensor elsewhere, as resizing it does."""
    owner = storage.region.owner
    if not isinstance(owner, torch.UntypedStorage):
        return False
    cdef int64_t offset = <int64_t>&storage.region.memory[0] - <int64_t>owner.data_ptr()
    return offset < 0 or offset + storage.nbytes > <int64_t>owner.nbytes()


def sorted_out(tuple inputs, bint has_gradients):
    """The tensors among the inputs, the same as ours, and the places of those that need gradients.

    Last comes a key of all that a plan depends on.
    """
    cdef list tensors = [], ours = [], wanted = [], numbers = []
    cdef bytearray shapes = bytearray()
    cdef Tensor own
    for x in inputs:
        if not isinstance(x, TorchTensor):
            numbers.append(repr(x))  # which tells 1 from 1.0, and 0.0 from -0.0
            continue
        if has_gradients and x.requires_grad:
            wanted.append(len(tensors))
        own = shared(x)
        tensors.append(x)
        ours.append(own)
        shapes += (<char*>own.array.layout.shape)[:own.array.layout.ndim * sizeof(int64_t)]
    return tensors, ours, wanted, (bytes(shapes), tuple(wanted), *numbers)


cdef bint lies_like(const Layout* layout, const int64_t* order) noexcept:
    cdef int i, j
    for i in range(layout.ndim):
        for j in range(i + 1, layout.ndim):
            if layout.shape[i] > 1 and layout.shape[j] > 1 and (
                (layout.strides[i] < layout.strides[j]) != (order[i] < order[j])
            ):
                return False
    return is_dense(layout)


def writable(Array array not None, order):
    """An array that its holder may write to, with its axes in memory as the strides `order` have.

    The caller must be the only one to hold this `Array` object.
    """
    cdef int64_t strides[MAX_RANK]
    cdef int axis
    for axis in range(array.layout.ndim):
        strides[axis] = order[axis]
    if is_sole_owner(array) and lies_like(&array.layout, strides):
        return array
    return copy(
        array, new_array_like(array.layout.dtype, array.layout.ndim, array.layout.shape, strides)
    )


def exported(Array array not None):
    """Our array as a tensor of PyTorch's."""
    cdef int axis
    for axis in range(array.layout.ndim):
        if array.layout.strides[axis] < 0:  # which PyTorch's cannot be
            return exported(copy(array, new_array_like(
                array.layout.dtype, array.layout.ndim, array.layout.shape, array.layout.strides
            )))
    values = to_numpy(array, True)
    if array.layout.dtype == BFLOAT16:  # which PyTorch does not take from NumPy
        return from_ndarray(values.view(np.int16)).view(torch.bfloat16)
    return from_ndarray(values)


def overwrite(tensor, Array values not None):
    """Write into PyTorch's tensor, without changing its version."""
    cdef Array array = borrowed(tensor)
    if array is None:
        as_ndarray(tensor)[...] = to_numpy(values, False)
    else:
        copy(values, array)
