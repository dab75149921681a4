"""hotgrad.vmap, and Jacobians, which map a derivative over the rows of an identity matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.context import changed
from ..core.device import CPU
from ..core.dispatch import IDENTITY, NoValues
from ..core.promotion import as_tensor
from ..core.structure import flatten, has_children, open_level, unflatten
from ..core.tensor import Tensor
from ..core.typing import DType, Structure
from ..kernels.arrays.array import normalize_axis
from ..ops.shape.creation import eye, zeros
from ..ops.shape.manipulation import concat, moveaxis, reshape, stack
from .batching import Batching
from .tape import Tape

# A Jacobian's rows are made so many at a time that their pass handles about this many elements.
ELEMENTS_AT_ONCE = 1 << 25


def _axes_by_leaf(tree: Structure, axes: Structure, what: str) -> list[int | None]:
    """An axis, or None, stands for all the leaves of the part of the tree where it is."""
    if not has_children(axes):
        return [axes] * len(flatten("vmap", tree)[0])
    keys, parts, _ = open_level(tree) if has_children(tree) else ((), None, None)
    axis_keys, given, _ = open_level(axes)
    if parts is None or len(parts) != len(given) or set(keys or ()) != set(axis_keys or ()):
        raise ValueError(f"vmap: the structure of {what} does not match")
    given = [given[axis_keys.index(key)] for key in keys] if keys and axis_keys else given
    return [x for pair in zip(parts, given, strict=True) for x in _axes_by_leaf(*pair, what)]


def vmap(
    f: Callable[..., Any], in_axes: Structure = 0, out_axes: Structure = 0
) -> Callable[..., Any]:
    """A function that maps `f` over an axis of its arguments, as a loop would, but in batched ops.

    `in_axes` gives that axis, for all arguments or for each, and None for one that is not mapped.
    Keyword arguments are mapped over their first axis. `out_axes` places the axis in the results.
    Each example draws random numbers of its own.
    """
    if not callable(f):
        raise TypeError(f"vmap: expected a function, not {type(f).__name__}")

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten("vmap", (args, kwargs))
        axes = _axes_by_leaf(args, in_axes, "in_axes") + _axes_by_leaf(kwargs, 0, "")
        batches = {
            place: _leading(as_tensor("vmap", leaf), axis)
            for place, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and leaf is not None
        }
        sizes = [x.shape[0] for x in batches.values()]
        if not sizes or sizes.count(sizes[0]) < len(sizes):
            raise ValueError(f"vmap: the mapped axes must have one size, not {sorted(set(sizes))}")
        batch = Batching(sizes.pop(), own_draws=True)
        examples = [
            batch.example_of(batches[at]) if at in batches else x for at, x in enumerate(leaves)
        ]
        args, kwargs = unflatten(structure, examples)
        with batch.active():
            result = f(*args, **kwargs)
            leaves, structure = flatten("vmap", result)
            leaves = [x if x is None else as_tensor("vmap", x) for x in leaves]
        pairs = zip(leaves, _axes_by_leaf(result, out_axes, "out_axes"), strict=True)
        return unflatten(structure, [_placed(batch, x, axis) for x, axis in pairs])

    return mapped


def _leading(x: Tensor, axis: int) -> Tensor:
    axis = normalize_axis("vmap", axis, x.ndim)
    return moveaxis(x, axis, 0) if axis else IDENTITY(x)  # a Variable may change meanwhile


def _placed(batch: Batching, x: Tensor | None, axis: int | None) -> Tensor | None:
    if axis is None and batch.owns(x):
        raise ValueError("vmap: out_axes is None for a result that differs among the examples")
    if x is None or axis is None:
        return x if x is None else IDENTITY(x)  # a Variable gives its value
    axis = normalize_axis("vmap", axis, x.ndim + 1)
    return moveaxis(batch.whole(x), 0, axis) if axis else batch.whole(x)


def unit_directions(like: Tensor, dtype: DType, at_once: int) -> Iterator[Tensor]:
    """The rows of an identity matrix, each shaped as `like`, a batch at a time."""
    for start in range(0, like.size, at_once):
        count = min(at_once, like.size - start)
        yield reshape(eye(count, like.size, start, dtype, device=like.device), (count, *like.shape))


def for_each_direction(
    derive: Callable[[Tensor], Sequence[Tensor | None]], like: Tensor, at_once: int
) -> list[Tensor | None]:
    """`derive` of each unit direction of `like`, stacked along a first axis."""
    dtype = like.dtype if like._is_float else np.dtype("float32")
    if like.device is CPU and min(like.size, at_once) > 1:
        try:
            blocks = [_for_batch(derive, x) for x in unit_directions(like, dtype, at_once)]
        except NoValues:  # a user's rule reads its upstream gradient, which must be a real one
            pass
        else:
            columns = zip(*blocks, strict=True)
            return [x[0] if x[0] is None or len(x) == 1 else concat(x) for x in columns]
    rows = [derive(reshape(x, like.shape)) for x in unit_directions(like, dtype, 1)]
    return [None if column[0] is None else stack(column) for column in zip(*rows, strict=True)]


def _for_batch(
    derive: Callable[[Tensor], Sequence[Tensor | None]], directions: Tensor
) -> list[Any]:
    batch = Batching(len(directions))
    with batch.active():
        found = derive(batch.example_of(directions))
        found = [x if x is None else as_tensor("jacobian", x) for x in found]
    return list(map(batch.whole, found))


def jacobians(tape: Tape, target: Tensor, sources: list[Tensor]) -> list[Tensor | None]:
    """The target's Jacobian by each source that it depends on. The tape is kept."""
    if target.size == 0:
        return [zeros(target.shape + x.shape, x.dtype, device=x.device) for x in sources]
    at_once = max(ELEMENTS_AT_ONCE // max(tape.elements, target.size), 1)
    with changed(device=None):
        found = for_each_direction(
            lambda g: tape.backward([target], [g], sources, True), target, at_once
        )
        pairs = zip(found, sources, strict=True)
        return [d if d is None else reshape(d, target.shape + x.shape) for d, x in pairs]
