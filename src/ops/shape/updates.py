"""`x.at[key].set(values)` and its relatives, and reading a slice at a position that is a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...core.batching import Attrs, Batch
from ...core.dispatch import Op
from ...core.op import ANY_DTYPE, BY_DECOMPOSITION
from ...core.promotion import as_indices, as_tensor, convert
from ...core.tensor import Tensor
from ...core.typing import Attributes, TensorLike
from ...kernels.arrays.array import Array, normalize_axis
from ...kernels.launchers import updates as _updates
from ...kernels.launchers.indexing import FROM_THE_END, REFUSED, SKIPPED
from ..arguments import along, integer, named
from ..basic import BROADCAST, CONCAT, FULL, MULTIPLY, RESHAPE
from ..math.arithmetic import maximum, minimum
from ..math.logic import isnan, where
from ..math.sorting import argsort
from .creation import arange, zeros
from .indexing import GATHER, SCATTER_ADD, WRAP, take
from .slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT, is_basic, update_in_batch
from .subscripts import parse, subscript

__all__ = ["dynamic_slice"]

_COMBINED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "multiply": MULTIPLY,
    "min": minimum,
    "max": maximum,
}


def _on_axis(vector: Tensor, like: Tensor, axis: int) -> Tensor:
    return RESHAPE(vector, (vector.size, *[1] * (like.ndim - axis - 1)))


def _slices(values: Tensor, base: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The values, with one slice along the axis for each index."""
    before, after = base.shape[:axis], base.shape[axis + 1 :]
    return RESHAPE(
        BROADCAST(values, before + indices.shape + after), (*before, indices.size, *after)
    )


def _places(indices: Tensor, length: int) -> Tensor:
    return RESHAPE(WRAP(indices, length, FROM_THE_END, "at"), (indices.size,))


def _sorting_order(places: Tensor) -> Tensor:
    """A sort calls back into Python, which would slow a loop that updates one slice at a time."""
    return argsort(places) if places.size > 1 else arange(places.size, device=places.device)


def _set_in_ops(base: Tensor, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    """Each slice takes the last of its values, which ends its run in a stable sort."""
    length, places = base.shape[axis], _places(indices, base.shape[axis])
    if not places.size:
        return base
    order = _sorting_order(places)
    ordered = take(places, order)
    is_last = ordered != CONCAT(ordered[1:], FULL((1,), -1, ordered.dtype), 0)
    numbers = where(is_last, order + 1, 0)
    owners = SCATTER_ADD(None, ordered, numbers, (length,), 0, False, FROM_THE_END, "at")
    new = take(_slices(values, base, indices, axis), owners - 1, axis)
    return where(_on_axis(owners > 0, base, axis), new, base)


def _set_values_rule(g: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Of several values for one slice, only the last counts."""
    count, length = indices.size, g.shape[axis]
    if count == 1:
        return GATHER(g, indices, axis, False, FROM_THE_END, "at")
    places, numbers = _places(indices, length), arange(count, device=g.device)
    if 0 < count * count <= length:  # the cost must not grow with a buffer that a loop fills
        owners = where(places[:, None] == places, numbers, 0).max(1)
    else:
        owners = take(
            SCATTER_SET(zeros(length, "int64", device=g.device), places, numbers, 0), places
        )
    last = RESHAPE(where(owners == numbers, places, -1), indices.shape)
    return GATHER(g, last, axis, False, SKIPPED, "at")


def _combine_in_ops(base: Tensor, indices: Tensor, values: Tensor, axis: int, way: str) -> Tensor:
    """A scan by doubling leaves each slice's total at the end of its run of sorted values."""
    places, combine = _places(indices, base.shape[axis]), _COMBINED[way]
    order, reach = _sorting_order(places), 1
    places, totals = take(places, order), take(_slices(values, base, indices, axis), order, axis)
    while reach < places.size:
        head, earlier, later = (
            totals[along(axis, part)] for part in (slice(reach), slice(-reach), slice(reach, None))
        )
        joined = _on_axis(places[:-reach] == places[reach:], base, axis)
        # An unjoined value is combined with itself, so no other run's infinity makes a NaN.
        totals = CONCAT(
            head, where(joined, combine(where(joined, earlier, later), later), later), axis
        )
        reach *= 2
    return SCATTER_SET(base, places, combine(take(base, places, axis), totals), axis)


def _share_among_ties(
    g: Tensor, out: Tensor, base: Tensor, indices: Tensor, values: Tensor, axis: int
) -> list[Tensor | None]:
    """As in `max`, all that equal the result share its gradient evenly."""
    kept = (base == out) | isnan(base)
    chosen = (values == GATHER(out, indices, axis, False, FROM_THE_END, "at")) | isnan(values)
    share = g / _scattered(kept.astype(g.dtype), indices, chosen.astype(g.dtype), axis, "add")
    shares = GATHER(share, indices, axis, False, FROM_THE_END, "at")
    return [where(kept, share, 0), None, where(chosen, shares, 0)]


def _set_subscript_in_ops(base: Tensor, values: Tensor, key: tuple[Any, ...]) -> Tensor:
    chosen = ADD_TO_SUBSCRIPT(None, FULL((), 1, "int32"), base.shape, key) > 0
    if base.dtype.kind == "b":
        return where(
            chosen, ADD_TO_SUBSCRIPT(None, values.astype("int32"), base.shape, key) > 0, base
        )
    return where(chosen, ADD_TO_SUBSCRIPT(None, values, base.shape, key), base)


def _scatter_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    base, indices, values = inputs
    if batch.owns(indices):
        return NotImplemented
    values = batch.aligned(values, base.ndim - 1 + indices.ndim)
    return op(batch.whole(base), indices, values, **attrs | {"axis": attrs["axis"] + 1})


SET_SUBSCRIPT: Op = Op(
    "index_set",
    _updates.set_subscript,
    "base values",
    "key",
    label="at",
    vjp=[
        lambda g, key: SET_SUBSCRIPT(g, zeros((), g.dtype, device=g.device), key),
        lambda g, key: SUBSCRIPT(g, key),
    ],
    jvp="linear",
    decomposition=_set_subscript_in_ops,
    overwrites=True,
    dtypes=ANY_DTYPE,
    batch=update_in_batch,
)
SCATTER_SET: Op = Op(
    "scatter_set",
    lambda base, indices, values, axis: _updates.scatter(base, indices, values, axis, "set"),
    "base indices values",
    "axis",
    label="at",
    vjp=[
        lambda g, indices, axis: SCATTER_SET(g, indices, zeros((), g.dtype, device=g.device), axis),
        None,
        _set_values_rule,
    ],
    jvp="linear",
    decomposition=_set_in_ops,
    can_fail=True,
    overwrites=True,
    dtypes=ANY_DTYPE,
    batch=_scatter_in_batch,
)


def _combining(name: str, **rules: Any) -> Op:
    return Op(
        name,
        _updates.scatter,
        "base indices values",
        "axis way",
        label="at",
        decomposition=_combine_in_ops,
        can_fail=True,
        overwrites=True,
        batch=_scatter_in_batch,
        **rules,
    )


_SCATTER_PRODUCT = _combining("scatter_product", vjp=BY_DECOMPOSITION)
_SCATTER_EXTREME = _combining("scatter_extreme", backward=_share_among_ties)
_SCATTERS = SCATTER_SET, SCATTER_ADD, _SCATTER_PRODUCT, _SCATTER_EXTREME
UPDATES = SET_SUBSCRIPT, ADD_TO_SUBSCRIPT, *_SCATTERS


def _update_variable(
    variables: Sequence[Array], inputs: Sequence[Array], op: Op, attrs: Attributes
) -> None:
    _updates.in_place(variables[0], op.cpu, *inputs, *attrs)


# One of UPDATES, applied in place to a Variable. Only a trace's plan uses it.
UPDATE_VARIABLE = Op(
    "update_variable",
    _update_variable,
    "*tensors",
    "op attrs",
    label="at",
    decomposition=lambda variables, inputs, op, attrs: [op(*variables, *inputs, *attrs)],
    can_fail=True,
    dtypes=ANY_DTYPE,
)


def _only_axis(x: Tensor, parts: tuple[Any, ...]) -> tuple[Tensor, int] | None:
    """The indices and their axis, if the key has one integer tensor and keeps all else whole."""
    found = [at for at, part in enumerate(parts) if isinstance(part, Tensor)]
    rest = [part for part in parts if not isinstance(part, Tensor)]
    dots = rest.count(...)
    if len(found) != 1 or parts[found[0]].dtype.kind == "b" or len(parts) - dots > x.ndim:
        return None
    if dots > 1 or rest.count(slice(None)) + dots < len(rest):
        return None
    from_the_end = ... in rest[: found[0]]
    return parts[found[0]], found[0] + (x.ndim - len(parts) if from_the_end else 0)


def _scattered(x: Tensor, indices: Tensor, values: Tensor, axis: int, way: str) -> Tensor:
    if way == "add":
        return SCATTER_ADD(x, indices, values, x.shape, axis, False, FROM_THE_END, "at")
    if way == "set":
        return SCATTER_SET(x, indices, values, axis)
    return (_SCATTER_PRODUCT if way == "multiply" else _SCATTER_EXTREME)(
        x, indices, values, axis, way
    )


@named
def at(x: Tensor, key: Any, given: TensorLike, way: str) -> Tensor:
    if not x._is_float and as_tensor("at", given)._is_float:
        raise TypeError(f"cannot put floats in a tensor of {x.dtype}")
    if x.dtype.kind == "b" and way == "add":
        raise TypeError("cannot add to booleans")
    values, parts = (
        convert("at", given, x.dtype),
        tuple(map(parse, key if type(key) is tuple else (key,))),
    )
    if is_basic(parts):
        values = BROADCAST(values, SUBSCRIPT(x, parts).shape)
        if way == "add":
            return ADD_TO_SUBSCRIPT(x, values, x.shape, parts)
        if way != "set":
            values = _COMBINED[way](SUBSCRIPT(x, parts), values).astype(x.dtype)
        return SET_SUBSCRIPT(x, values, parts)
    if (picked := _only_axis(x, parts)) is not None:
        return _scattered(x, picked[0], values, picked[1], way)
    places = subscript(RESHAPE(arange(x.size, device=x.device), x.shape), parts)
    return RESHAPE(_scattered(RESHAPE(x, (x.size,)), places, values, 0, way), x.shape)


class Picked:
    """The elements that `x.at[key]` picks. Each method gives a new tensor, and `x` stays."""

    def __init__(self, x: Tensor, key: Any) -> None:
        self._x, self._key = x, key

    def set(self, values: TensorLike) -> Tensor:
        """Replace them. Of several values for one element, the last counts."""
        return at(self._x, self._key, values, "set")

    def add(self, values: TensorLike) -> Tensor:
        """Add to them, once for each time that an element is picked."""
        return at(self._x, self._key, values, "add")

    def multiply(self, values: TensorLike) -> Tensor:
        """Multiply them, once for each time that an element is picked."""
        return at(self._x, self._key, values, "multiply")

    def min(self, values: TensorLike) -> Tensor:
        """Keep the smallest of each element and its values."""
        return at(self._x, self._key, values, "min")

    def max(self, values: TensorLike) -> Tensor:
        """Keep the largest of each element and its values."""
        return at(self._x, self._key, values, "max")


class Picker:
    """What `x.at` gives: it only waits for the key."""

    __iter__ = None  # or Python would iterate by indexing, for ever

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Picked:
        return Picked(self._x, key)


@named
def dynamic_slice(x: TensorLike, start: TensorLike, size: int, axis: int = 0) -> Tensor:
    """`size` elements of an axis from `start` on, which may be a tensor. They must all exist."""
    x = as_tensor("dynamic_slice", x)
    axis, size = normalize_axis("dynamic_slice", axis, x.ndim), integer("size", size, 0)
    length = x.shape[axis]
    if type(start) is type(size) is type(length) is int and 0 <= start <= length - size:
        return SUBSCRIPT(x, along(axis, slice(start, start + size)))
    start = as_indices("dynamic_slice", start)
    if start.ndim or size > length:
        raise ValueError(
            f"expected one start and a size that fits axis {axis} of shape {x.shape}, "
            f"got a start of shape {start.shape} and size {size}"
        )
    places = where(start < 0, start + length, start) + arange(size, device=start.device)
    return GATHER(x, places, axis, False, REFUSED, "dynamic_slice")
