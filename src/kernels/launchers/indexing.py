"""Gathers, scatters, counting and sorting on arrays. Indices are int64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..arrays.array import Array, empty, from_numpy, is_float_dtype, scalar
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous, copy, full, writable
from .reductions import total
from .views import has_channels_last, move_axis, narrow, reshape, subscript, three_axes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

# What a negative index means. CHECKED says that all are in range, and none negative.
FROM_THE_END, REFUSED, SKIPPED, CHECKED = range(4)


def out_of_range(name: str, index: int, length: int, *_: int) -> Exception:
    return IndexError(f"{name}: index {index} is out of range for an axis of size {length}")


_GATHER = Kernel("any_dtype_indexing", "gather", explain=out_of_range, takes_bfloat16=True)
_SCATTER_ADD = Kernel("any_dtype_indexing", "scatter_add", explain=out_of_range)
_WRAP = Kernel("any_dtype_indexing", "wrap_indices", explain=out_of_range)
_TRUE_PLACES = Kernel("any_dtype_indexing", "true_places")
_FIRST_PLACES = Kernel("any_dtype_indexing", "first_places")
_COUNT_UP = Kernel("any_dtype_indexing", "count_up")
_SELECT_FIRST = Kernel("any_dtype_sorting", "select_first")
_ORDER_EVEN_KEYS = Kernel("any_dtype_sorting", "order_even_keys")

MOST_EVEN_KEYS = 1 << 29  # with more, a bucket of them could outgrow the kernel's scratch space
_HEAP_SHARE = 32  # the kernel selects up to one in so many of a row, and NumPy partitions for more
_SMALL_HEAP = 8  # or up to so many of any row
_SHORT_ROW = 64  # which that kernel ranks whole, without a heap
_WORTH_PACKING = 512  # elements, which repay NumPy's calls
_INFINITY_BITS = 0x7F800000


def picks(
    shape: Sequence[int], indices: Array, axis: int, each: bool
) -> tuple[tuple[int, ...], Array]:
    """The shape of what indices pick, and the indices on three axes."""
    if each:
        return indices.shape, three_axes(indices, axis)
    before, after = tuple(shape[:axis]), tuple(shape[axis + 1 :])
    spread = math.prod(before), indices.size, math.prod(after)
    return before + indices.shape + after, reshape(indices, (indices.size, 1)).broadcast_to(spread)


def gather(x: Array, indices: Array, axis: int, each: bool, negatives: int, name: str) -> Array:
    """Pick along an axis: whole slices, or with `each` an element for each index.

    With `each`, the indices have the shape of `x` on every other axis.
    """
    shape, spread = picks(x.shape, indices, axis, each)
    out = empty(shape, x.dtype)
    picked = reshape(out, spread.shape)
    if indices.size:  # an empty shape's other sizes may be too large to loop over
        _GATHER(picked, three_axes(x, axis), spread, negatives=negatives, op_name=name)
    return out


def look_up(weight: Array, ids: Array, *_: object) -> Array:
    return gather(weight, ids, 0, False, REFUSED, "embedding")


def scatter_add(
    base: Array | None,
    indices: Array,
    values: Array,
    shape: tuple[int, ...],
    axis: int,
    each: bool,
    negatives: int,
    name: str,
) -> Array:
    """`base`, or zeros of `shape`, with `values` added where `gather` would have picked them."""
    picked_shape, spread = picks(shape, indices, axis, each)
    picked = reshape(values.broadcast_to(picked_shape, name), spread.shape)
    out = full(shape, 0, values.dtype) if base is None else writable(base)
    if indices.size:
        _SCATTER_ADD(picked, three_axes(out, axis), spread, negatives=negatives, op_name=name)
    return out


def wrap_indices(indices: Array, length: int, negatives: int, name: str) -> Array:
    """Checked indices into an axis, none of them negative."""
    out = empty(indices.shape, np.int64)
    flat = reshape(contiguous(indices), (1, 1, indices.size))
    _WRAP(out, flat, negatives=negatives, length=length, op_name=name)
    return out


def true_places(mask: Array) -> Array:
    """The row-major places of a mask's true elements. The result's shape depends on its values."""
    flat = reshape(contiguous(mask), (mask.size,))
    out = empty((int(total(flat, (0,), False).numpy()),), np.int64)
    _TRUE_PLACES(out, flat)
    return out


def first_places(ids: Array) -> Array:
    """For each of a vector of ids, the place where it first occurs."""
    out = empty(ids.shape, np.int64)
    _FIRST_PLACES(out, contiguous(ids), empty((2 << ids.size.bit_length(),), np.int64))
    return out


def count_up(count: int, start: float, step: float, dtype: DTypeLike) -> Array:
    """`count` evenly spaced values, worked out in int64 if `start` and `step` are ints."""
    if isinstance(start, int) and isinstance(step, int) and not is_float_dtype(dtype):
        out = empty((count,), np.int64)
        _COUNT_UP(out, integer_start=start, integer_step=step, start=0, step=0)
    else:
        out = empty((count,), np.float32 if dtype == np.float32 else np.float64)
        _COUNT_UP(out, integer_start=0, integer_step=0, start=start, step=step)
    return cast(out, dtype)


def diagonals(rows: int, columns: int, low: int, high: int, dtype: DTypeLike) -> Array:
    """A matrix that is one where `low <= column - row < high`. It is a view of one vector."""
    line = full((rows + columns,), 0, dtype)
    start, stop = rows + low, rows + high
    copy(scalar(1, dtype), subscript(line, (slice(max(start, 0), max(stop, 0)),)))
    return line.view((rows, columns), (-1, 1), rows)


def dense_diagonals(rows: int, columns: int, low: int, high: int, dtype: DTypeLike) -> Array:
    return contiguous(diagonals(rows, columns, low, high, dtype))


def pad(x: Array, widths: Sequence[tuple[int, int]], value: float) -> Array:
    """`x` padded with `value`. Each axis has a width before and a width after."""
    order = x.strides if has_channels_last(x) else None
    sizes = zip(x.shape, widths, strict=True)
    out = inside = empty([size + sum(pair) for size, pair in sizes], x.dtype, order)
    filler = scalar(value, x.dtype)
    for axis, (before, after) in enumerate(widths):
        end = before + x.shape[axis]
        if before:
            copy(filler, narrow(inside, axis, 0, before))
        if after:
            copy(filler, narrow(inside, axis, end, end + after))
        inside = narrow(inside, axis, before, end)
    copy(x, inside)
    return out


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
