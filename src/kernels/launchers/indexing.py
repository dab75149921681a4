"""Gathers, scatters, counting and padding on arrays. Indices are int64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..arrays.array import Array, empty, is_float_dtype, scalar
from ..arrays.launch import Kernel
from .elementwise import cast, contiguous, copy, full, writable
from .reductions import total
from .views import has_channels_last, narrow, reshape, subscript, three_axes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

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
