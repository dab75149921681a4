"""The rules for writing by indices. Most reshape the tensor, to write slices along one axis."""

import math
from functools import partial
from typing import Any

from .... import ops
from ....core.dispatch import Op, is_differentiated
from ....core.op import ANY_DTYPE
from ....core.promotion import as_indices, promote
from ....core.tensor import Tensor
from ....kernels.arrays.array import Array
from ....kernels.launchers import updates as _updates
from ....kernels.launchers.indexing import FROM_THE_END, REFUSED, SKIPPED
from ....ops.arguments import along
from ....ops.shape.indexing import GATHER, SCATTER_ADD, WRAP
from ....ops.shape.updates import SCATTER_SET, at
from ..aten_rules import require, require_range, rule
from .elementwise import scaled
from .indexing import corner, one_for_each_slice

_EXTREMES = {"amax": "max", "amin": "min"}


def _picked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return GATHER(x, indices, axis, False, FROM_THE_END, "scatter")


def _filled(x: Tensor, indices: Tensor, value: float, axis: int) -> Tensor:
    return SCATTER_SET(x, indices, ops.full((), value, x.dtype), axis)


def _added(
    x: Tensor, indices: Tensor, values: Tensor, axis: int, negatives: int = REFUSED
) -> Tensor:
    require(x.dtype != "bool", "booleans here")
    return SCATTER_ADD(x, indices, values, x.shape, axis, False, negatives, "scatter")


def _keep_extremes(
    base: Array, indices: Array, values: Array, axis: int, way: str, include_self: bool
) -> Array:
    if not include_self:
        base = _updates.scatter(base, indices, values, axis, "set")
    return _updates.scatter(base, indices, values, axis, way)


def _keep_extremes_in_ops(
    base: Tensor, indices: Tensor, values: Tensor, axis: int, way: str, include_self: bool
) -> Tensor:
    base = base if include_self else SCATTER_SET(base, indices, values, axis)
    return at(base, (slice(None),) * axis + (indices,), values, way)


def _share_among_ties(
    g: Tensor,
    out: Tensor,
    base: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int,
    include_self: bool,
) -> list[Tensor | None]:
    """PyTorch counts an element of `base` that equals the result, even one that was left out."""
    kept = (base == out).astype(g.dtype)
    chosen = (values == _picked(out, indices, axis)).astype(g.dtype)
    share = g / _added(kept, indices, chosen, axis)
    own = kept * share if include_self else _filled(kept * share, indices, 0, axis)
    return [own, None, chosen * _picked(share, indices, axis)]


# These two differ from `x.at` in their gradients. Here a value that is overwritten gets one too.
_OVERWRITE = Op(
    "torch_scatter",
    SCATTER_SET.cpu,
    "base indices values",
    "axis",
    vjp=[
        lambda g, indices, axis: _filled(g, indices, 0, axis),
        None,
        lambda g, indices, axis: _picked(g, indices, axis),
    ],
    decomposition=SCATTER_SET,
    can_fail=True,
    overwrites=True,
    dtypes=ANY_DTYPE,
)
_KEEP_EXTREMES = Op(
    "torch_scatter_reduce",
    _keep_extremes,
    "base indices values",
    "axis way include_self",
    backward=_share_among_ties,
    decomposition=_keep_extremes_in_ops,
    can_fail=True,
    overwrites=True,
)


def _combined(
    x: Tensor, indices: Tensor, values: Tensor, axis: int, way: str, include_self: bool
) -> Tensor:
    """`way` is "set" or one of `scatter_reduce`'s. `indices` is a vector, with none negative."""
    (x, values), indices = promote("scatter", x, values), as_indices("scatter", indices)
    if way == "sum" and include_self:
        return _added(x, indices, values, axis)
    indices = WRAP(indices, x.shape[axis], REFUSED, "scatter")
    if way == "set":
        return _OVERWRITE(x, indices, values, axis)
    require(x.dtype != "bool", "booleans here")
    if way in _EXTREMES:
        return _KEEP_EXTREMES(x, indices, values, axis, _EXTREMES[way], include_self)
    x = x if include_self else _filled(x, indices, way == "prod", axis)
    if way == "prod":
        return x.at[(slice(None),) * axis + (indices,)].multiply(values)
    total = _added(x, indices, values, axis)
    if way == "sum":
        return total
    require(way == "mean" and x._is_float, f"the {way} of {x.dtype}")
    start = ops.full(x.shape[axis], include_self, "int64")
    counts = ops.maximum(_added(start, indices, ops.ones((), "int64"), 0), 1)
    wide = "float64" if x.dtype == "float64" else "float32"
    return total / counts.astype(wide).reshape(counts.size, *[1] * (x.ndim - axis - 1))


@rule("scatter_reduce.two", takes="alike")
def _scatter(
    x: Tensor, axis: int, indices: Tensor, values: Any, way: str, include_self: bool = True
) -> Tensor:
    """Each index names one element, whose other coordinates are the index's own."""
    require(x.ndim == indices.ndim > 0 and indices.size, "no indices, or another number of axes")
    axis %= x.ndim
    if isinstance(values, Tensor):
        require(values.shape == indices.shape or not is_differentiated(values), "unused values")
        values = corner(values, indices.shape)
    else:
        values = ops.broadcast_to(ops.astype(values, x.dtype), indices.shape)
    reached = *indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]
    if corner(x, reached) is x:
        if (vector := one_for_each_slice(indices, axis)) is not None:
            return _combined(x, vector, values, axis, way, include_self)
        if way == "sum" and include_self and x.dtype != "bool":
            (x, values), indices = promote("scatter", x, values), as_indices("scatter", indices)
            return SCATTER_ADD(x, indices, values, x.shape, axis, True, REFUSED, "scatter")
    others: Any = 0
    for other, size in enumerate(indices.shape):
        if other != axis:
            steps = ops.arange(size) * math.prod(x.shape[other + 1 :])
            others = others + steps.reshape(size, *[1] * (x.ndim - other - 1))
    own = WRAP(as_indices("scatter", indices), x.shape[axis], REFUSED, "scatter")
    places = own * math.prod(x.shape[axis + 1 :]) + others
    flat, places, values = (each.reshape(each.size) for each in (x, places, values))
    return _combined(flat, places, values, 0, way, include_self).reshape(x.shape)


rule("scatter.src scatter.value", takes="alike")(partial(_scatter, way="set"))
rule("scatter_add", takes="alike")(partial(_scatter, way="sum"))


@rule("scatter.reduce scatter.value_reduce", takes="alike", differentiable=False)
def _scatter_by_name(x: Tensor, axis: int, indices: Tensor, values: Any, way: str) -> Tensor:
    return _scatter(x, axis, indices, values, {"add": "sum", "multiply": "prod"}[way])


def _into_slices(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, way: str, include_self: bool = True
) -> Tensor:
    require(x.size and x.ndim and indices.ndim <= 1, "these shapes")
    axis %= x.ndim
    require(values.shape == (*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), "these shapes")
    return _combined(x, indices.reshape(indices.size), values, axis, way, include_self)


@rule("index_add", takes="alike")
def _index_add(x: Tensor, axis: int, indices: Tensor, values: Tensor, alpha: float) -> Tensor:
    return _into_slices(x, axis, indices, scaled(values, alpha), "sum")


@rule("index_copy", takes="alike")
def _index_copy(x: Tensor, axis: int, indices: Tensor, values: Tensor) -> Tensor:
    require(indices.dtype == "int64", "indices of this dtype")
    return _into_slices(x, axis, indices, values, "set")


@rule("index_reduce", takes="alike")
def _index_reduce(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, way: str, include_self: bool
) -> Tensor:
    require(way in ("prod", "mean", *_EXTREMES), f"the reduction {way}")
    return _into_slices(x, axis, indices, values, way, include_self)


@rule("index_fill.int_Scalar index_fill.int_Tensor", takes="alike")
def _index_fill(x: Tensor, axis: int, indices: Tensor, value: Any) -> Tensor:
    require(x.size and x.ndim and indices.ndim <= 1, "these shapes")
    require(indices.dtype == "int64", "indices of this dtype")
    if isinstance(value, Tensor) and is_differentiated(value):
        require_range(indices, 0, math.inf)  # or PyTorch's backward pass raises
    return SCATTER_SET(x, indices, ops.astype(value, x.dtype), axis % x.ndim)


def _put_by_mask(x: Tensor, mask: Tensor, axis: int, values: Tensor, adds: bool) -> Tensor:
    """The values must be the same for every true element, whose number is not known."""
    after = x.ndim - axis - mask.ndim
    require(mask.ndim and mask.shape == x.shape[axis : axis + mask.ndim], "a mask of this shape")
    require(values.ndim <= after and not adds, "a mask with a value for each element, or a sum")
    values = ops.broadcast_to(values, x.shape[x.ndim - after :])
    return ops.where(mask.reshape(*mask.shape, *[1] * after), values, x)


@rule("index_put", takes="alike")
def _index_put(x: Tensor, keys: list[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    """The axes that have indices are merged into one. It comes first unless they are neighbours."""
    given = {axis: key for axis, key in enumerate(keys) if key is not None}
    require(x.size and given and len(keys) <= x.ndim, "these shapes")
    (x, values), first = promote("index_put", x, values), min(given)
    if any(key.dtype == "bool" for key in given.values()):
        require(len(given) == 1, "a mask beside other indices")
        return _put_by_mask(x, given[first], first, values, adds)
    places = as_indices("index_put", given[first])
    for axis, key in given.items() if len(given) > 1 else ():
        own = WRAP(as_indices("index_put", key), x.shape[axis], FROM_THE_END, "index_put")
        places = own if axis == first else places * x.shape[axis] + own
    first = first if max(given) - first < len(given) else 0
    merged = tuple(range(first, first + len(given)))
    moved = x if merged == tuple(given) else ops.moveaxis(x, tuple(given), merged)
    length = math.prod(x.shape[axis] for axis in given)
    table = moved.reshape(*moved.shape[:first], length, *moved.shape[merged[-1] + 1 :])
    if adds:
        table = _added(table, places, values, first, FROM_THE_END)
    else:
        table = _OVERWRITE(table, places, values, first)
    table = table.reshape(moved.shape)
    return table if moved is x else ops.moveaxis(table, merged, tuple(given))


@rule("masked_scatter", takes="alike")
def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    chosen = ops.broadcast_to(mask, x.shape).reshape(x.size)
    places = ops.where(chosen, ops.cumulative_sum(chosen.astype("int64")) - 1, -1)
    picked = GATHER(values.reshape(values.size), places, 0, False, SKIPPED, "masked_scatter")
    return ops.where(mask, picked.reshape(x.shape), x)


def _with_part(x: Tensor, values: Tensor, axis: int, part: int | slice) -> Tensor:
    key = along(axis % x.ndim, part)
    require(values.shape == x[key].shape, "values of another shape")
    return x.at[key].set(values)


rule("select_scatter", takes="alike")(_with_part)
rule("slice_scatter", takes="alike")(
    lambda x, values, axis, *bounds: _with_part(x, values, axis, slice(*bounds))
)
