"""The rules for vmap of hotgrad's own ops. `Batching` describes them.

They stand apart from those ops' records, to keep `import hotgrad` short. An op with no rule is
decomposed, and a formula needs none.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..core.device import CPU
from ..core.dispatch import Op
from ..core.tensor import Tensor
from ..core.transform import as_tuple, described
from ..kernels.arrays.planning import planned
from ..kernels.launchers import views as _views
from ..ops.basic import BROADCAST, RESHAPE, filled_like
from ..ops.host import is_exporting
from ..ops.math.logic import where
from ..ops.shape.indexing import GATHER, SCATTER_ADD, spread_indices
from ..ops.shape.manipulation import moveaxis
from .batching import RULES, Batching, elementwise, one_by_one

Attrs = dict[str, Any]
Rule = Callable[[Batching, Op, Any, Attrs], Any]


def rule(names: str) -> Callable[[Rule], Rule]:
    def give(function: Rule) -> Rule:
        for name in names.split():
            RULES[name] = function
        return function

    return give


rule("astype identity tensor stop_gradient to check_range wrap_indices")(elementwise)
rule("softmax logsumexp logsumexp_grad integer_matmul")(elementwise)
rule("conv2d_weight_grad unique order_even_keys")(one_by_one)


@rule("softmax_cross_entropy cross_entropy_of_probabilities concat split sort argsort argmax")
@rule("sum max min prod norm cumulative_sum pad")
@rule("cholesky cholesky_grad inv det slogdet eigh eigvalsh svd svdvals qr pinv")
def with_leading_axis(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Every operand gets the axis, and the attributes that count axes count it too."""
    shifted = {"axis": attrs["axis"] + 1} if "axis" in attrs else {}
    if "axes" in attrs:
        shifted["axes"] = tuple(axis + 1 for axis in attrs["axes"])
    if "widths" in attrs:
        shifted["widths"] = ((0, 0), *attrs["widths"])
    return op(*map(batch.whole, inputs), **attrs | shifted)


@rule("reshape")
def _reshape(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (x,) = inputs
    shape = attrs["shape"]
    shape = shape if is_exporting() else _views.reshape(planned(x.shape, bool), shape).shape
    return op(x.value, (batch.size, *shape))


@rule("permute_dims")
def _permute(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    return op(inputs[0].value, (0, *(axis + 1 for axis in attrs["axes"])))


@rule("broadcast_to")
def _broadcast(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    if not is_exporting():
        planned(inputs[0].shape, bool).broadcast_to(attrs["shape"])  # for the error, if it is bad
    return op(batch.aligned(inputs[0], len(attrs["shape"])), (batch.size, *attrs["shape"]))


def _subscript_rank(shape: tuple[int, ...], key: tuple[Any, ...]) -> int:
    return _views.subscript(planned(shape, bool), key).ndim


@rule("index")
def _index(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    if not is_exporting():
        _subscript_rank(inputs[0].shape, attrs["key"])  # for the error, if it is bad
    return op(inputs[0].value, (slice(None), *attrs["key"]))


@rule("index_add index_set")
def _index_update(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (base, values), changes = inputs, {"key": (slice(None), *attrs["key"])}
    rank = _subscript_rank(attrs["shape"] if base is None else base.shape, attrs["key"])
    if "shape" in attrs:
        changes["shape"] = (batch.size, *attrs["shape"])
    return op(batch.whole(base), batch.aligned(values, rank), **changes)


def _for_each_element(batch: Batching, shape: Any, indices: Tensor, attrs: Attrs) -> Any:
    """A batch of indices that each name one element, and the shape of an example's picks."""
    with batch.active():
        places, picked = spread_indices(shape, indices, attrs["axis"], attrs["per_element"])
    return batch.whole(places), picked


@rule("take")
def _take(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (x, indices), shifted = inputs, attrs | {"axis": attrs["axis"] + 1}
    if not (attrs["per_element"] or batch.owns(indices)):
        return op(x.value, indices, **shifted)
    if not (attrs["per_element"] or batch.owns(x)):
        return moveaxis(op(x, indices.value, **attrs), attrs["axis"], 0)
    places, picked = _for_each_element(batch, x.shape, indices, attrs)
    taken = GATHER(batch.whole(x), places, **shifted | {"per_element": True})
    return RESHAPE(taken, (batch.size, *picked))


@rule("scatter_add")
def _scatter_add(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    (base, indices, values), shape = inputs, attrs["shape"]
    shifted = attrs | {"axis": attrs["axis"] + 1, "shape": (batch.size, *shape)}
    if not (attrs["per_element"] or batch.owns(indices)):
        rank = len(shape) - 1 + indices.ndim
        return op(batch.whole(base), indices, batch.aligned(values, rank), **shifted)
    places, picked = _for_each_element(batch, shape, indices, attrs)
    values = BROADCAST(batch.aligned(values, len(picked)), (batch.size, *picked))
    shifted["per_element"] = True
    return SCATTER_ADD(batch.whole(base), places, RESHAPE(values, places.shape), **shifted)


@rule("scatter_set scatter_combine")
def _scatter(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    base, indices, values = inputs
    if batch.owns(indices):
        return NotImplemented
    values = batch.aligned(values, base.ndim - 1 + indices.ndim)
    return op(batch.whole(base), indices, values, **attrs | {"axis": attrs["axis"] + 1})


@rule("embedding")
def _embedding(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    weight, ids = inputs
    return (
        one_by_one(batch, op, inputs, attrs)
        if batch.owns(weight)
        else op(weight, ids.value, **attrs)
    )


@rule("matmul")
def _matmul(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    a, b = inputs
    if not batch.owns(a) and a.ndim == b.ndim == 2 and b.shape == (a.shape[1], 1):
        return op(b.value[..., 0], a.mT, **attrs)[..., None]  # one product, not one for each vector
    return elementwise(batch, op, inputs, attrs)


@rule("solve solve_triangular minus_product")
def _with_equal_ranks(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    rank = max(x.ndim for x in inputs)
    aligned = [batch.aligned(x, rank) for x in inputs]
    return op(*(x[(None,) * (rank + 1 - x.ndim)] for x in aligned), **attrs)


@rule("linear layer_norm rms_norm")
def _by_rows(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    x, *parameters = inputs
    return NotImplemented if any(map(batch.owns, parameters)) else op(x.value, *parameters, **attrs)


def _merging(count: int, otherwise: Rule | None = None) -> Rule:
    """The first `count` operands have a batch axis of their own, which the examples join."""

    def merge(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
        if any(map(batch.owns, inputs[count:])):
            return otherwise(batch, op, inputs, attrs) if otherwise else NotImplemented
        own = inputs[0].shape[0]
        merged = [
            x if x is None else RESHAPE(batch.whole(x), (batch.size * own, *x.shape[1:]))
            for x in inputs[:count]
        ]
        if "shape" in attrs:
            attrs = attrs | {"shape": (batch.size * own, *attrs["shape"][1:])}
        made = op(*merged, *inputs[count:], **attrs)
        split = tuple(RESHAPE(y, (batch.size, own, *y.shape[1:])) for y in as_tuple(made))
        return split if isinstance(made, tuple) else split[0]

    return merge


rule("conv2d conv2d_input_grad")(_merging(1, one_by_one))
rule("max_pool2d avg_pool2d resample channels_last")(_merging(1))
rule("pool2d_grad")(_merging(2))


@rule("attention")
def _attention(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Its gradient is decomposed, and so reads none of the statistics."""
    return NotImplemented if attrs["p"] else _merging(4)(batch, op, inputs, attrs)


@rule("uniform normal randint")
def _draw(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """Each example gets the numbers of its own draw, however the examples are grouped."""
    if inputs[0].device is not CPU:
        return one_by_one(batch, op, inputs, attrs)
    return op(inputs[0].value, **attrs | {"shape": (batch.size, *attrs["shape"])})


@rule("dropout")
def _dropout(batch: Batching, op: Op, inputs: Any, attrs: Attrs) -> Any:
    x, draw = inputs
    if not math.prod((batch.size, *x.shape)):
        return batch.whole(x)
    if batch.owns(draw) and draw.device is not CPU:
        return one_by_one(batch, op, inputs, attrs)
    if batch.owns(draw):
        return op(batch.whole(x), draw.value, **attrs)
    scales = op(filled_like(described(x.shape, x.dtype, x.device), 1), draw, **attrs)
    return where(scales == 0, 0, x.value * scales)
