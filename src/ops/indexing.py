"""Gathers, scatters and sorting."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.dispatch import PASS, Op, Partial
from ..core.promotion import as_indices, as_tensor, promote
from ..core.tensor import Tensor
from ..kernels.arrays.array import normalize_axis
from ..kernels.launchers import indexing as _indexing
from ..kernels.launchers.indexing import FROM_THE_END
from .arguments import integer, named
from .basic import BROADCAST, RESHAPE


def _scatter_back(g: Tensor, _out: Tensor, _x: Tensor, indices: Tensor, *attrs: Any) -> Partial:
    return Partial(SCATTER_ADD, indices, g, _x.shape, *attrs)


def _gather_back(
    g: Tensor, _out: Tensor, _base: Any, indices: Tensor, _values: Tensor, shape: Any, *attrs: Any
) -> Tensor:
    return GATHER(g, indices, *attrs)


GATHER = Op("take", _indexing.gather, 2, vjp=[_scatter_back, None], jvp="linear", can_fail=True)
SCATTER_ADD = Op(
    "scatter_add",
    _indexing.scatter_add,
    3,
    vjp=[PASS, None, _gather_back],
    jvp="linear",
    can_fail=True,
    overwrites=True,
)
_ORDER = Op("argsort", _indexing.sorting_order, on_host=True)
_SORT = Op(
    "sort",
    _indexing.sorted_values,
    on_host=True,
    decomposition=lambda x, axis, down: GATHER(
        x, _ORDER(x, axis, down, None), axis, True, FROM_THE_END, "sort"
    ),
)


def _on_axis(name: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    """None stands for the one axis of the flattened tensor."""
    x = as_tensor(name, x)
    return (RESHAPE(x, (x.size,)), 0) if axis is None else (x, normalize_axis(name, axis, x.ndim))


def _stretched(tensor: Tensor, shape: tuple[int, ...], axis: int) -> Tensor:
    """Broadcast to `shape` on all axes but one."""
    wanted = (*shape[:axis], tensor.shape[axis], *shape[axis + 1 :])
    return tensor if tensor.shape == wanted else BROADCAST(tensor, wanted)


@named
def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """Pick slices along an axis, or elements of the flattened tensor."""
    x, axis = _on_axis("take", x, axis)
    return GATHER(x, as_indices("take", indices), axis, False, FROM_THE_END, "take")


@named
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """Pick one element along an axis for each index. The other axes broadcast."""
    name = "take_along_axis"
    (x, axis), indices = _on_axis(name, x, axis), as_indices(name, indices)
    pairs = list(zip(x.shape, indices.shape, strict=False))
    if indices.ndim != x.ndim or any(
        at != axis and 1 not in pair and pair[0] != pair[1] for at, pair in enumerate(pairs)
    ):
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    shape = tuple(theirs if ours == 1 else ours for ours, theirs in pairs)
    x, indices = _stretched(x, shape, axis), _stretched(indices, shape, axis)
    return GATHER(x, indices, axis, True, FROM_THE_END, name)


@named
def scatter_add(x: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """`x` with `updates` added at `indices` along an axis. Repeated indices add up.

    Indices with as many axes as `x` name single elements, as in `take_along_axis`. Any others
    name whole slices, as in `take`.
    """
    name = "scatter_add"
    (x, updates), indices = promote(name, x, updates), as_indices(name, indices)
    axis, each = normalize_axis(name, axis, x.ndim), indices.ndim == x.ndim
    if x.dtype == np.bool_:
        raise TypeError("cannot add to booleans")
    indices = _stretched(indices, x.shape, axis) if each else indices
    return SCATTER_ADD(x, indices, updates, x.shape, axis, each, FROM_THE_END, name)


def argsort(x: Any, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The indices that sort an axis. Equal elements keep their order, and NaN counts as largest."""
    return _ORDER(*_on_axis("argsort", x, axis), bool(descending), None)


def sort(x: Any, axis: int | None = -1, descending: bool = False) -> Tensor:
    """Sort along an axis. NaN counts as largest."""
    return _SORT(*_on_axis("sort", x, axis), bool(descending))


@named
def top_k(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along an axis, in order, and their indices."""
    x, axis = _on_axis("top_k", x, axis)
    if integer("k", k, 0) > x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of shape {x.shape} is shorter")
    indices = _ORDER(x, axis, bool(largest), int(k))
    return take_along_axis(x, indices, axis), indices
