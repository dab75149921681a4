"""Gathers and scatters."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.batching import Attrs, Batch, by_broadcasting
from ...core.dispatch import Op, Partial
from ...core.op import ANY_DTYPE, PASS, Primitive
from ...core.promotion import as_indices, as_tensor, promote
from ...core.tensor import Tensor
from ...core.typing import Sizes, TensorLike
from ...kernels.arrays.array import normalize_axis
from ...kernels.launchers import indexing as _indexing
from ...kernels.launchers.indexing import CHECKED, FROM_THE_END, REFUSED, SKIPPED
from ..arguments import named
from ..basic import BROADCAST, FULL, PERMUTE, RESHAPE
from ..host import refuse
from ..math.logic import where
from ..remembering import remembered

__all__ = ["scatter_add", "take", "take_along_axis"]


def pick(x: Tensor, indices: Tensor, axis: int, name: str) -> Tensor:
    """One element along an axis for each index, none of which is negative."""
    return GATHER(x, indices, axis, per_element=True, negatives=CHECKED, name=name)


def add_at(base: Tensor, indices: Tensor, values: Tensor, axis: int, name: str) -> Tensor:
    """The transpose of `pick`, added to `base`."""
    return SCATTER_ADD(
        base, indices, values, base.shape, axis, per_element=True, negatives=CHECKED, name=name
    )


def _wrap_in_ops(indices: Tensor, length: int, negatives: int, name: str) -> Tensor:
    lowest = {REFUSED: 0, SKIPPED: -1}.get(negatives, -length)
    bad = (indices < lowest) | (indices >= length)
    refuse(bad, _indexing.wrap_indices, indices, length, negatives, name)
    return where(indices < 0, indices + length, indices)


def spread_indices(
    shape: Sizes, indices: Tensor, axis: int, per_element: bool
) -> tuple[Tensor, Sizes]:
    """An index for each element that is picked, and the shape that the picks are given."""
    if per_element:
        return indices, indices.shape
    before, after = shape[:axis], shape[axis + 1 :]
    column = RESHAPE(indices, (indices.size, *[1] * len(after)))
    return BROADCAST(column, (*before, indices.size, *after)), before + indices.shape + after


def gather_in_ops(
    x: Tensor, indices: Tensor, axis: int, per_element: bool, negatives: int, name: str
) -> Tensor:
    wrapped = _wrap_in_ops(indices, x.shape[axis], negatives, name)
    places, shape = spread_indices(x.shape, wrapped, axis, per_element)
    picked = pick(x, places, axis, name)
    if negatives == SKIPPED:
        picked = where(spread_indices(x.shape, indices < 0, axis, per_element)[0], False, picked)
    return RESHAPE(picked, shape)


def _scatter_in_ops(
    base: Tensor | None,
    indices: Tensor,
    values: Tensor,
    shape: Sizes,
    axis: int,
    per_element: bool,
    negatives: int,
    name: str,
) -> Tensor:
    wrapped = _wrap_in_ops(indices, shape[axis], negatives, name)
    places, picked = spread_indices(shape, wrapped, axis, per_element)
    base = FULL(shape, 0, values.dtype) if base is None else base
    values = RESHAPE(BROADCAST(values, picked), places.shape)
    if negatives == SKIPPED:
        values = where(spread_indices(shape, indices < 0, axis, per_element)[0], False, values)
    return add_at(base, places, values, axis, name) if base.size else base


def _if_checked(axis: int, per_element: bool, negatives: int, name: str) -> dict[str, int] | None:
    return {"axis": axis} if per_element and negatives == CHECKED else None


def _for_each_element(batch: Batch, shape: Any, indices: Tensor, attrs: Attrs) -> Any:
    """A batch of indices that each name one element, and the shape of an example's picks."""
    with batch.active():
        places, picked = spread_indices(shape, indices, attrs["axis"], attrs["per_element"])
    return batch.whole(places), picked


def _gather_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (x, indices), shifted = inputs, attrs | {"axis": attrs["axis"] + 1}
    if not (attrs["per_element"] or batch.owns(indices)):
        return op(x.value, indices, **shifted)
    if not (attrs["per_element"] or batch.owns(x)):
        taken, axis = op(x, indices.value, **attrs), attrs["axis"]
        return PERMUTE(taken, (axis, *range(axis), *range(axis + 1, taken.ndim)))
    places, picked = _for_each_element(batch, x.shape, indices, attrs)
    taken = GATHER(batch.whole(x), places, **shifted | {"per_element": True})
    return RESHAPE(taken, (batch.size, *picked))


def _scatter_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (base, indices, values), shape = inputs, attrs["shape"]
    shifted = attrs | {"axis": attrs["axis"] + 1, "shape": (batch.size, *shape)}
    if not (attrs["per_element"] or batch.owns(indices)):
        rank = len(shape) - 1 + indices.ndim
        return op(batch.whole(base), indices, batch.aligned(values, rank), **shifted)
    places, picked = _for_each_element(batch, shape, indices, attrs)
    values = BROADCAST(batch.aligned(values, len(picked)), (batch.size, *picked))
    shifted["per_element"] = True
    return SCATTER_ADD(batch.whole(base), places, RESHAPE(values, places.shape), **shifted)


# With `per_element` an index names one element, and otherwise a whole slice. `negatives` says what
# a negative index means, and `name` is the public op's, for errors.
GATHER: Op = Op(
    "take",
    _indexing.gather,
    "x indices",
    "axis per_element negatives name",
    vjp=[
        lambda g, x_shape, indices, axis, per_element, negatives, name: Partial(
            SCATTER_ADD, indices, g, x_shape, axis, per_element, negatives, name
        ),
        None,
    ],
    jvp="linear",
    decomposition=gather_in_ops,
    primitive=Primitive("take_along_axis", lambda x, indices, *attrs: _if_checked(*attrs)),
    can_fail=True,
    dtypes=ANY_DTYPE,
    batch=_gather_in_batch,
)
SCATTER_ADD: Op = Op(
    "scatter_add",
    _indexing.scatter_add,
    "base indices values",
    "shape axis per_element negatives name",
    vjp=[
        PASS,
        None,
        lambda g, indices, axis, per_element, negatives, name: GATHER(
            g, indices, axis, per_element, negatives, name
        ),
    ],
    jvp="linear",
    decomposition=_scatter_in_ops,
    primitive=Primitive(
        "scatter_add", lambda base, indices, values, shape, *attrs: base and _if_checked(*attrs)
    ),
    can_fail=True,
    overwrites=True,
    batch=_scatter_in_batch,
)
WRAP = Op(
    "wrap_indices",
    _indexing.wrap_indices,
    "indices",
    "length negatives name",
    label="index",
    decomposition=_wrap_in_ops,
    can_fail=True,
    batch=by_broadcasting,
)


def on_axis(name: str, x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """None stands for the one axis of the flattened tensor."""
    x = as_tensor(name, x)
    return (RESHAPE(x, (x.size,)), 0) if axis is None else (x, normalize_axis(name, axis, x.ndim))


def _beside(own: Sizes, shape: Sizes, axis: int) -> Sizes:
    """`shape`, but for one axis."""
    return *shape[:axis], own[axis], *shape[axis + 1 :]


def _stretched(tensor: Tensor, shape: Sizes) -> Tensor:
    return tensor if tensor.shape == shape else BROADCAST(tensor, shape)


@remembered
def _broadcast_beside(shape: Sizes, indices: Sizes, axis: int) -> tuple[Sizes, Sizes]:
    """The shapes of a tensor and its indices, broadcast together on all axes but one."""
    pairs = list(zip(shape, indices, strict=False))
    if len(indices) != len(shape) or any(
        at != axis and 1 not in pair and pair[0] != pair[1] for at, pair in enumerate(pairs)
    ):
        raise ValueError(f"indices of shape {indices} do not fit shape {shape}")
    common = tuple(theirs if ours == 1 else ours for ours, theirs in pairs)
    return _beside(shape, common, axis), _beside(indices, common, axis)


@named
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Pick slices along an axis, or elements of the flattened tensor."""
    x, axis = on_axis("take", x, axis)
    return GATHER(x, as_indices("take", indices), axis, False, FROM_THE_END, "take")


@named
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Pick one element along an axis for each index. The other axes broadcast."""
    name = "take_along_axis"
    (x, axis), indices = on_axis(name, x, axis), as_indices(name, indices)
    ours, theirs = _broadcast_beside(x.shape, indices.shape, axis)
    return GATHER(_stretched(x, ours), _stretched(indices, theirs), axis, True, FROM_THE_END, name)


@named
def scatter_add(x: TensorLike, indices: TensorLike, updates: TensorLike, axis: int = 0) -> Tensor:
    """`x` with `updates` added at `indices` along an axis. Repeated indices add up.

    Indices with as many axes as `x` name single elements, as in `take_along_axis`. Any others
    name whole slices, as in `take`.
    """
    name = "scatter_add"
    (x, updates), indices = promote(name, x, updates), as_indices(name, indices)
    axis, each = normalize_axis(name, axis, x.ndim), indices.ndim == x.ndim
    if x.dtype == np.bool_:
        raise TypeError("cannot add to booleans")
    indices = _stretched(indices, _beside(indices.shape, x.shape, axis)) if each else indices
    return SCATTER_ADD(x, indices, updates, x.shape, axis, each, FROM_THE_END, name)
