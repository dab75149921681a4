"""Sorting on arrays, by kernels or by NumPy. Places are int64."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..arrays.array import Array, empty, from_numpy
from ..arrays.launch import Kernel
from .elementwise import contiguous
from .views import move_axis, reshape

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SELECT_FIRST = Kernel("any_dtype_sorting", "select_first")
_ORDER_EVEN_KEYS = Kernel("any_dtype_sorting", "order_even_keys")

MOST_EVEN_KEYS = 1 << 29  # with more, a bucket of them could outgrow the kernel's scratch space
_HEAP_SHARE = 32  # the kernel selects up to one in so many of a row, and NumPy partitions for more
_SMALL_HEAP = 8  # or up to so many of any row
_SHORT_ROW = 64  # which that kernel ranks whole, without a heap
_WORTH_PACKING = 512  # elements, which repay NumPy's calls
_INFINITY_BITS = 0x7F800000


def sorted_values(x: Array, axis: int, descending: bool) -> Array:
    if not x.size:  # NumPy would visit each of its empty rows
        return x
    values = np.sort(x.numpy(), axis)
    return from_numpy(np.flip(values, axis) if descending else values)


def order_shape(x: Array, axis: int, count: int | None) -> tuple[int, ...]:
    return *x.shape[:axis], x.shape[axis] if count is None else count, *x.shape[axis + 1 :]


def sorting_order(x: Array, axis: int, descending: bool, count: int | None) -> Array:
    """The first `count` places of a stable sort. NaN counts as the largest value."""
    if x.size and count and count <= max(x.shape[axis] // _HEAP_SHARE, _SMALL_HEAP):
        return select_first(x, axis, descending, count)
    if x.storage.planned:  # only the result's shape is wanted
        return empty(order_shape(x, axis, count), np.int64)
    if x.size and count != 0 and x.shape[axis] <= _SHORT_ROW:
        return select_first(x, axis, descending, count or x.shape[axis])
    values = x.numpy().swapaxes(axis, -1)
    if not x.size:
        order = np.empty(values.shape, np.int64)[..., :count]
    elif count is not None and 0 < 8 * count < values.shape[-1]:
        order = _first_in_order(values, descending, count)
    else:
        order = _stable_order(values, descending)[..., :count]
    return from_numpy(np.ascontiguousarray(order.swapaxes(-1, axis), np.int64))


def select_first(x: Array, axis: int, descending: bool, count: int) -> Array:
    """`sorting_order` by a kernel, for a result that is not empty."""
    last, rows = x.ndim - 1, x.size // x.shape[axis]
    moved, out = contiguous(move_axis(x, axis, last)), empty((rows, count), np.int64)
    _SELECT_FIRST(out, reshape(moved, (rows, x.shape[axis])), descending=descending)
    return contiguous(move_axis(reshape(out, (*moved.shape[:-1], count)), last, axis))


def order_even_keys(keys: Array) -> Array:
    """The places of a stable sort, for a vector of int64 that are spread evenly over all int64."""
    out = empty(keys.shape, np.int64)
    _ORDER_EVEN_KEYS(out, contiguous(keys))
    return out


def _packed_order(values: NDArray[np.number], descending: bool) -> NDArray[np.intp]:
    """For float32. NumPy sorts integers in vectors, ten times as fast as it sorts stably.

    So each element becomes one integer, with a key that sorts as it does above its place.
    """
    bits = values.view(np.int32)
    sign, size = bits >> 31, bits & 0x7FFFFFFF
    keys = (size ^ sign) - sign
    keys[size > _INFINITY_BITS] = _INFINITY_BITS + 1  # NaN, of either sign
    packed = (-keys if descending else keys).astype(np.intp, order="C")
    packed <<= 32
    packed |= np.arange(values.shape[-1])
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def _stable_order(values: NDArray[np.number], descending: bool) -> NDArray[np.intp]:
    if values.dtype == np.float32 and values.size >= _WORTH_PACKING and values.shape[-1] <= 1 << 32:
        return _packed_order(values, descending)
    if not descending:
        return np.argsort(values, kind="stable")
    backwards: NDArray[np.intp] = np.argsort(values[..., ::-1], kind="stable")[..., ::-1]
    return np.asarray(values.shape[-1] - 1 - backwards)


def _first_in_order(values: NDArray[np.number], descending: bool, count: int) -> NDArray[np.intp]:
    """Partition first. Only a tie across the cut needs the whole sort."""
    cut = values.shape[-1] - count if descending else count - 1
    parted = np.argpartition(values, cut)
    chosen = np.sort(parted[..., cut:] if descending else parted[..., :count])
    edge = np.take_along_axis(values, parted[..., cut : cut + 1], -1)
    beyond = values < edge if descending else values > edge
    if np.count_nonzero(beyond) != values.size - chosen.size:
        return _stable_order(values, descending)[..., :count]
    order = _stable_order(np.take_along_axis(values, chosen, -1), descending)
    return np.take_along_axis(chosen, order, -1)
