"""Ops that rearrange elements. Reshapes, transposes and splits are views where they can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np

from ...core.batching import Attrs, Batch
from ...core.dispatch import IDENTITY, Op, read
from ...core.promotion import as_tensor, convert, promote
from ...core.tensor import Tensor
from ...core.typing import Axis, Scalar, Shape, Sizes, TensorLike
from ...kernels.arrays.array import checked_nesting, normalize_axis
from ...kernels.launchers import indexing as _indexing
from ..arguments import along, distinct_axes, integer, integers, named, sequence
from ..basic import BROADCAST, CONCAT, FULL, PERMUTE, RESHAPE, SPLIT, check_part_count, split_evenly
from ..remembering import remembered
from .indexing import on_axis, take
from .slicing import SUBSCRIPT

__all__ = [
    "array_split",
    "atleast_2d",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "hstack",
    "moveaxis",
    "pad",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "tile",
    "unstack",
    "vstack",
]


def _unpad(g: Tensor, x_shape: Sizes, widths: Sequence[tuple[int, int]]) -> Tensor:
    sizes = zip(widths, x_shape, strict=True)
    return SUBSCRIPT(g, tuple(slice(before, before + size) for (before, _), size in sizes))


def _pad_in_ops(x: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    for axis, pair in enumerate(widths):
        if any(pair):
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in pair]
            x = CONCAT(FULL(shapes[0], value, x.dtype), x, FULL(shapes[1], value, x.dtype), axis)
    return x


def _pad_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    return op(inputs[0].value, ((0, 0), *attrs["widths"]), attrs["value"])


PAD = Op(
    "pad",
    _indexing.pad,
    "x",
    "widths value",
    vjp=[_unpad],
    decomposition=_pad_in_ops,
    batch=_pad_in_batch,
)


@named
def reshape(x: TensorLike, shape: Shape) -> Tensor:
    """The same elements in row-major order, in another shape. One size may be -1."""
    return RESHAPE(as_tensor("reshape", x), integers("a size", shape))


def permute_dims(x: TensorLike, axes: Axis = None) -> Tensor:
    """Put the axes in the order `axes`, or reverse them."""
    x = as_tensor("permute_dims", x)
    order = distinct_axes("permute_dims", axes, x.ndim)
    return PERMUTE(x, order[::-1] if axes is None else order)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor("swapaxes", x)
    order = list(range(x.ndim))
    a, b = normalize_axis("swapaxes", axis1, x.ndim), normalize_axis("swapaxes", axis2, x.ndim)
    order[a], order[b] = b, a
    return PERMUTE(x, tuple(order))


@remembered
def _moved(source: Shape, destination: Shape, ndim: int) -> tuple[int, ...]:
    sources, places = (distinct_axes("moveaxis", each, ndim) for each in (source, destination))
    if len(sources) != len(places):
        raise ValueError(f"moveaxis: {source} and {destination} differ in length")
    order = [axis for axis in range(ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return tuple(order)


def moveaxis(x: TensorLike, source: Shape, destination: Shape) -> Tensor:
    """Move axes to new places, and keep the others in order."""
    x = as_tensor("moveaxis", x)
    return PERMUTE(x, _moved(source, destination, x.ndim))


@remembered
def _expanded(shape: Sizes, ndim: int, axis: Shape) -> Sizes:
    ndim += len(integers("axis", axis))
    new, sizes = distinct_axes("expand_dims", axis, ndim), iter(shape)
    return tuple([1 if at in new else next(sizes) for at in range(ndim)])


@named
def expand_dims(x: TensorLike, axis: Shape = 0) -> Tensor:
    """Insert axes of size one."""
    x = as_tensor("expand_dims", x)
    return RESHAPE(x, _expanded(x.shape, x.ndim, axis))


@remembered
def _squeezed(shape: Sizes, ndim: int, axis: Axis) -> Sizes:
    axes = distinct_axes("squeeze", axis, ndim)
    if axis is not None and any(shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} is not of size one")
    return tuple([n for at, n in enumerate(shape) if n != 1 or at not in axes])


def squeeze(x: TensorLike, axis: Axis = None) -> Tensor:
    """Remove the given axes of size one, or all of them."""
    x = as_tensor("squeeze", x)
    return RESHAPE(x, _squeezed(x.shape, x.ndim, axis))


@named
def broadcast_to(x: TensorLike, shape: Shape) -> Tensor:
    """Repeat `x` to a shape, without copying it."""
    return BROADCAST(as_tensor("broadcast_to", x), integers("a size", shape))


@named
def concat(tensors: Sequence[TensorLike] | Tensor, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have. With `axis=None` they are flattened first."""
    parts = promote("concat", *sequence(tensors))
    if axis is None:
        return CONCAT(*[RESHAPE(part, (part.size,)) for part in parts], 0)
    return CONCAT(*parts, normalize_axis("concat", axis, parts[0].ndim))


@named
def stack(tensors: Sequence[TensorLike] | Tensor, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = promote("stack", *sequence(tensors))
    shape = parts[0].shape
    axis = normalize_axis("stack", axis, len(shape) + 1)
    for part in parts:
        if part.shape != shape:
            raise ValueError(f"shapes {shape} and {part.shape} differ")
    return CONCAT(*[RESHAPE(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def with_axes(x: Tensor, count: int) -> Tensor:
    """`x` with axes of size one in front, if it has fewer than `count`."""
    return x if x.ndim >= count else RESHAPE(x, (1,) * (count - x.ndim) + x.shape)


def atleast_2d(x: TensorLike) -> Tensor:
    """A number or a vector as a matrix of one row. Any other tensor keeps its shape."""
    return IDENTITY(with_axes(as_tensor("atleast_2d", x), 2))


@named
def hstack(tensors: Sequence[TensorLike] | Tensor) -> Tensor:
    """Join matrices side by side, or vectors end to end."""
    parts = [with_axes(x, 1) for x in promote("hstack", *sequence(tensors))]
    return CONCAT(*parts, 0 if parts[0].ndim == 1 else 1)


@named
def vstack(tensors: Sequence[TensorLike] | Tensor) -> Tensor:
    """Join matrices from top to bottom. A vector counts as a row."""
    return CONCAT(*[with_axes(x, 2) for x in promote("vstack", *sequence(tensors))], 0)


def unstack(x: TensorLike, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, each without that axis."""
    x = as_tensor("unstack", x)
    axis = normalize_axis("unstack", axis, x.ndim)
    check_part_count("unstack", x.shape[axis])
    return tuple([SUBSCRIPT(x, along(axis, place)) for place in range(x.shape[axis])])


def split(x: TensorLike, indices_or_sections: Shape, axis: int = 0) -> list[Tensor]:
    """Cut an axis into that many equal parts, or at the given indices."""
    x = as_tensor("split", x)
    if type(indices_or_sections) is int:
        return split_evenly(x, indices_or_sections, axis)
    if not np.ndim(checked_nesting("split", indices_or_sections)):
        return split_evenly(x, integer("split: the number of sections", indices_or_sections), axis)
    axis = normalize_axis("split", axis, x.ndim)
    cuts = [0, *integers("split: an index", indices_or_sections), x.shape[axis]]
    if cuts != sorted(cuts):
        return [SUBSCRIPT(x, along(axis, slice(*pair))) for pair in pairwise(cuts)]
    return list(SPLIT(x, axis, tuple(pairwise(cuts))))


@named
def array_split(x: TensorLike, indices_or_sections: Shape, axis: int = 0) -> list[Tensor]:
    """`split`, but the parts need not be equal: the first few may have one more element."""
    x = as_tensor("array_split", x)
    is_count = type(indices_or_sections) is int
    if not is_count and np.ndim(checked_nesting("array_split", indices_or_sections)):
        return split(x, indices_or_sections, axis)
    count = integer("the number of sections", indices_or_sections, 1)
    check_part_count("array_split", count)
    axis = normalize_axis("array_split", axis, x.ndim)
    size, longer = divmod(x.shape[axis], count)
    cuts = [part * size + min(part, longer) for part in range(count + 1)]
    return list(SPLIT(x, axis, tuple(pairwise(cuts))))


@remembered
def _widths(pad_width: Shape | Sequence[Shape], shape: Sizes, ndim: int) -> tuple[Sizes, ...]:
    """A pair for each axis."""
    given = np.asarray(checked_nesting("pad", pad_width))
    if given.shape not in [(), (1,), (2,), *product((1, ndim), (1, 2))]:
        raise ValueError(
            f"widths of shape {given.shape} do not fit shape {shape}. As in NumPy, give a pair "
            "(before, after) for each axis, starting with the first"
        )
    return tuple(integers("a width", pair, 0) for pair in np.broadcast_to(given, (ndim, 2)))


@named
def pad(
    x: TensorLike,
    pad_width: Shape | Sequence[Shape],
    mode: str = "constant",
    *,
    constant_values: Scalar = 0,
) -> Tensor:
    """Add elements before and after each axis, as `numpy.pad` does.

    The modes are "constant", "edge", "reflect", "symmetric" and "wrap".
    """
    x = as_tensor("pad", x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"there is no mode {mode!r}")
    widths = _widths(pad_width, x.shape, x.ndim)
    if mode == "constant":
        if type(constant_values) not in (int, float) and (
            isinstance(constant_values, Tensor | list | tuple) or np.ndim(constant_values)
        ):
            raise TypeError(f"constant_values must be one number, not {constant_values!r}")
        return PAD(x, widths, read(convert("pad", constant_values, x.dtype), "pad").numpy().item())
    padding: Any = np.pad
    for axis, pair in enumerate(widths):
        if any(pair):
            x = take(x, padding(np.arange(x.shape[axis]), pair, mode), axis)
    return IDENTITY(x)


def flip(x: TensorLike, axis: Axis = None) -> Tensor:
    """Reverse the given axes, or all of them."""
    x = as_tensor("flip", x)
    axes = distinct_axes("flip", axis, x.ndim)
    return SUBSCRIPT(x, tuple([slice(None, None, -1 if at in axes else 1) for at in range(x.ndim)]))


@named
def roll(x: TensorLike, shift: Shape, axis: Axis = None) -> Tensor:
    """Shift elements along axes, and bring those that fall off in at the other end."""
    x = as_tensor("roll", x)
    if axis is None:
        return RESHAPE(roll(RESHAPE(x, (x.size,)), shift, 0), x.shape)
    shifts, axes = integers("shift", shift), integers("axis", axis)
    if len(shifts) != len(axes):
        shifts, axes = (each.tolist() for each in np.broadcast_arrays(shifts, axes))
    for by, given in zip(shifts, axes, strict=True):
        at = normalize_axis("roll", given, x.ndim)
        cut = -by % max(x.shape[at], 1)
        head, tail = SPLIT(x, at, ((0, cut), (cut, x.shape[at])))
        x = CONCAT(tail, head, at)
    return IDENTITY(x)


def _repeated(x: Tensor, axis: int, count: int, whole: bool) -> Tensor:
    """Repeat an axis as a whole, or each of its elements in turn."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    outer, inner = (outer, size * inner) if whole else (outer * size, inner)
    spread = BROADCAST(RESHAPE(x, (outer, 1, inner)), (outer, count, inner))
    return RESHAPE(spread, (*before, size * count, *after))


@named
def tile(x: TensorLike, repetitions: Shape) -> Tensor:
    """Repeat the whole tensor along each axis."""
    x, counts = as_tensor("tile", x), integers("a count", repetitions, 0)
    x = RESHAPE(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in zip(range(x.ndim - 1, -1, -1), counts[::-1], strict=False):
        x = x if count == 1 else _repeated(x, axis, count, whole=True)
    return IDENTITY(x)


@named
def repeat(x: TensorLike, repeats: Shape, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis, or of the flattened tensor. Counts may differ."""
    (x, axis), counts = on_axis("repeat", x, axis), integers("a count", repeats, 0)
    if len(counts) == 1:
        return _repeated(x, axis, counts[0], whole=False)
    if len(counts) != x.shape[axis]:
        raise ValueError(f"{len(counts)} counts do not fit axis {axis} of shape {x.shape}")
    return take(x, np.repeat(np.arange(len(counts)), np.array(counts, np.int64)), axis)
