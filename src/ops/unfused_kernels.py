"""Ops with kernels of their own, in simpler ops, by their CPU code. Only their values matter.

These run inside a block of the device that declined the op, once its shapes have been checked.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.dispatch import read
from ..core.placement import same_array
from ..core.tensor import Tensor, wrap
from ..kernels.launchers import checks as _checks
from ..kernels.launchers import elementwise as _elementwise
from ..kernels.launchers import images as _images
from ..kernels.launchers import indexing as _indexing
from ..kernels.launchers import norms as _norms
from ..kernels.launchers import products as _products
from ..kernels.launchers import random as _random
from ..kernels.launchers import reductions as _reducing
from ..kernels.launchers import softmax as _softmax
from ..kernels.launchers import views as _views
from ..kernels.launchers.indexing import CHECKED, REFUSED, SKIPPED
from ..kernels.launchers.spreads import Scaling
from . import reductions as reduce
from .activations import RELU_GRAD, log_softmax, relu, row_sums
from .arguments import along
from .basic import BROADCAST, CONCAT, FULL, RESHAPE, SUBSCRIPT
from .creation import arange, full, zeros
from .elementwise import exp, log
from .images import input_grad_by_taps, weight_grad_by_taps
from .indexing import GATHER, SCATTER_ADD
from .logic import isinf, isnan, where
from .shape import moveaxis
from .spreads import var, zoomed

_Axes = tuple[int, ...]
_MOST_TERMS = 1 << 18  # of an integer product, that are held at once


def _on_host(cpu: Callable[..., Any]) -> Callable[..., Tensor]:
    """For what is made of nothing, or of a random draw alone. The caller copies it in."""

    def make(*arguments: Any) -> Tensor:
        return wrap(cpu(*(read(x, "") if isinstance(x, Tensor) else x for x in arguments)))

    return make


def _full(shape: _Axes, value: Any, dtype: Any) -> Tensor:
    return BROADCAST(wrap(_elementwise.full((), value, dtype)), shape)


def _dropout(x: Tensor, draw: Tensor, p: float) -> Tensor:
    ones = _elementwise.full(x.shape, 1, x.dtype)
    scales = wrap(_random.dropout(ones, read(draw, "dropout"), p))
    return where(scales == 0, 0, x * scales)


def _reduction(whole: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def plain(x: Tensor, axes: _Axes, keep: bool, divisor: float = 1) -> Tensor:
        result = whole(x, axes, True)
        return reduce.in_reduced_shape(result if divisor == 1 else result / divisor, x, axes, keep)

    return plain


def _sum_to(x: Tensor, shape: _Axes) -> Tensor:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis in range(x.ndim) if padded[axis] != x.shape[axis])
    return RESHAPE(reduce.SUM(x, axes, True, 1), shape)


def _channel_moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The Scaling is left as zeros, since only kernels read it."""
    axes = (0, *range(2, x.ndim))
    values, zoom = zoomed(x, axes, False)
    rough = reduce.mean(values, axes, True)
    mean = RESHAPE((rough + reduce.mean(values - rough, axes, True)) / zoom, x.shape[1:2])
    return mean, var(x, axes), zeros((len(Scaling._fields), x.shape[1]), x.dtype)


def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A few terms of each sum at a time, since a device's `matmul` need only take floats."""
    total = reduce.sum(a[..., :0, None] * b[..., None, :0, :], -2)
    step = max(_MOST_TERMS // max(total.size, 1), 1)
    for start in range(0, a.shape[-1] if total.size else 0, step):
        part = slice(start, start + step)
        total = total + reduce.sum(a[..., part, None] * b[..., None, part, :], -2)
    return total.astype(a.dtype)


def _places(shape: _Axes, axis: int) -> Tensor:
    """The numbers of an axis, shaped to broadcast along it."""
    return RESHAPE(arange(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


def _position(x: Tensor, axis: int, keep: bool, of_largest: bool) -> Tensor:
    best = (reduce.max if of_largest else reduce.min)(x, axis, True)
    hits = where((x == best) | isnan(x), _places(x.shape, axis), x.shape[axis])
    return reduce.min(hits, axis, keep)


def _softmax_of(x: Tensor, logarithm: bool) -> Tensor:
    if not x.size:
        return x
    shifted = x - reduce.max(x, -1, True)
    total = row_sums(exp(shifted))
    return shifted - log(total) if logarithm else exp(shifted) / total


def _logsumexp(x: Tensor) -> Tensor:
    if not x.size:
        return FULL(x.shape[:-1], -math.inf, x.dtype)
    top = reduce.max(x, -1, True)
    top = where(isinf(top), 0, top)
    return (log(row_sums(exp(x - top))) + top)[..., 0]


def _refuse(bad: Tensor, cpu: Callable[..., Any], *arguments: Any) -> None:
    """If anything is bad, let the CPU's code say what."""
    if bad.size and reduce.any(bad).item():
        _on_host(cpu)(*arguments)


def _check_range(x: Tensor, low: float, high: float, *words: str) -> Tensor:
    wide = x.astype(np.float64)
    _refuse(~((wide >= low) & (wide <= high)), _checks.check_range, x, low, high, *words)
    return x


def _cross_entropy(logits: Tensor, labels: Tensor, ignored: int | None, smoothing: float) -> Any:
    classes, kept = logits.shape[-1], full((), True)
    if labels.dtype.kind != "f":
        column = labels.astype(np.int64)[..., None]
        kept = kept if ignored is None else column != ignored
        bad = kept & ((column < 0) | (column >= classes))
        _refuse(bad, _softmax.cross_entropy, logits, labels, ignored, smoothing)
        labels = (column == arange(classes)).astype(logits.dtype)
    targets, logs = labels * (1 - smoothing) + smoothing / classes, log_softmax(logits)
    losses = 0 - row_sums(where((targets == 0) & isinf(logs), 0, targets * logs))
    return where(kept, losses, 0)[..., 0], where(kept, exp(logs) * row_sums(targets) - targets, 0)


def _wrapped(indices: Tensor, length: int, negatives: int, name: str) -> Tensor:
    lowest = {REFUSED: 0, SKIPPED: -1}.get(negatives, -length)
    bad = (indices < lowest) | (indices >= length)
    _refuse(bad, _indexing.wrap_indices, indices, length, negatives, name)
    return where(indices < 0, indices + length, indices)


def _spread(shape: _Axes, indices: Tensor, axis: int, each: bool) -> tuple[Tensor, _Axes]:
    """An index for each element that is picked, and the shape that the picks are given."""
    if each:
        return indices, indices.shape
    before, after = shape[:axis], shape[axis + 1 :]
    column = RESHAPE(indices, (indices.size, *[1] * len(after)))
    return BROADCAST(column, (*before, indices.size, *after)), before + indices.shape + after


def _gather(x: Tensor, indices: Tensor, axis: int, each: bool, negatives: int, name: str) -> Tensor:
    places, shape = _spread(x.shape, _wrapped(indices, x.shape[axis], negatives, name), axis, each)
    picked = GATHER(x, places, axis, True, CHECKED, name)
    if negatives == SKIPPED:
        picked = where(_spread(x.shape, indices < 0, axis, each)[0], False, picked)
    return RESHAPE(picked, shape)


def _scatter_add(
    base: Tensor | None,
    indices: Tensor,
    values: Tensor,
    shape: _Axes,
    axis: int,
    each: bool,
    negatives: int,
    name: str,
) -> Tensor:
    places, picked = _spread(shape, _wrapped(indices, shape[axis], negatives, name), axis, each)
    base = zeros(shape, values.dtype) if base is None else base
    values = RESHAPE(BROADCAST(values, picked), places.shape)
    if negatives == SKIPPED:
        values = where(_spread(shape, indices < 0, axis, each)[0], False, values)
    if not base.size:
        return base
    return SCATTER_ADD(base, places, values, shape, axis, True, CHECKED, name)


def _add_to_subscript(base: Tensor | None, values: Tensor, shape: _Axes, key: Any) -> Tensor:
    size = math.prod(shape)
    places = SUBSCRIPT(RESHAPE(arange(size), shape), key)
    flat = zeros(size, values.dtype) if base is None else base.flatten()
    values = BROADCAST(values, places.shape).flatten()
    added = SCATTER_ADD(flat, places.flatten(), values, (size,), 0, True, CHECKED, "index_add")
    return RESHAPE(added, shape)


def _pad(x: Tensor, widths: Any, value: float) -> Tensor:
    for axis, pair in enumerate(widths):
        if any(pair):
            shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in pair]
            x = CONCAT(FULL(shapes[0], value, x.dtype), x, FULL(shapes[1], value, x.dtype), axis)
    return x


def _sorting_order(x: Tensor, axis: int, descending: bool, count: int | None) -> Tensor:
    """A bitonic network, with ties broken by place. Padding comes after every real element."""
    values, length = moveaxis(x, axis, -1), x.shape[axis]
    width = 1 << max(length - 1, 0).bit_length()
    values = _pad(values, [*[(0, 0)] * (x.ndim - 1), (0, width - length)], 0)
    shape, size = values.shape, 2
    order = BROADCAST(arange(width), shape)
    while size <= width and x.size:
        gap = size // 2
        while gap:
            pairs = (values.size // (2 * gap), 2, gap)
            low, high = RESHAPE(values, pairs), RESHAPE(order, pairs)
            a, b, i, j = low[:, :1], low[:, 1:], high[:, :1], high[:, 1:]
            tied = (a == b) | (isnan(a) & isnan(b))
            after = ((b > a) | isnan(b)) if descending else ((a > b) | isnan(a))
            after = where(tied | (i >= length) | (j >= length), i > j, after)
            runs = arange(pairs[0])[:, None, None] * (2 * gap) % width // size
            swap = after != (runs % 2 == 1)
            values, order = where(swap, low[:, ::-1], low), where(swap, high[:, ::-1], high)
            gap //= 2
        size *= 2
    return moveaxis(RESHAPE(order, shape)[..., : length if count is None else count], -1, axis)


def _product(addend: Any, a: Tensor, b: Tensor, mask: Any, *flags: bool) -> Tensor:
    flip_a, flip_b, _, rectified = flags
    out = (a.mT if flip_a else a) @ (b.mT if flip_b else b)
    out = out if addend is None else addend + out
    out = relu(out) if rectified else out
    return out if mask is None else RELU_GRAD(out, mask)


KERNELS: dict[Any, Any] = {
    same_array: lambda x: x,
    _elementwise.copy: lambda x: x,
    _elementwise.full: _full,
    _elementwise.add_bias: lambda x, b, axis: x + RESHAPE(b, (b.size, *[1] * (x.ndim - axis - 1))),
    _views.split: lambda x, axis, bounds: [x[along(axis, slice(*pair))] for pair in bounds],
    _views.add_to_subscript: _add_to_subscript,
    _products.fused_product: _product,
    _products.integer_matmul: _integer_matmul,
    _products.linear: lambda x, w, bias: _product(bias, x, w, None, False, True, False, False),
    _reducing.total: _reduction(lambda x, *rest: reduce.SUM(reduce.widened(x), *rest, 1)),
    _reducing.running_sum: lambda x, axis: reduce.cumulative_sum(reduce.widened(x), axis),
    _reducing.largest: _reduction(reduce.max),
    _reducing.smallest: _reduction(reduce.min),
    _reducing.sum_to: _sum_to,
    _reducing.position: _position,
    _checks.check_range: _check_range,
    _norms.channel_moments: _channel_moments,
    _softmax.softmax: _softmax_of,
    _softmax.logsumexp: _logsumexp,
    _softmax.cross_entropy: _cross_entropy,
    _indexing.gather: _gather,
    _indexing.look_up: lambda table, ids, *_: _gather(table, ids, 0, False, REFUSED, "embedding"),
    _indexing.scatter_add: _scatter_add,
    _indexing.wrap_indices: _wrapped,
    _indexing.first_places: lambda ids: reduce.argmax(ids[:, None] == ids, 1) if ids.size else ids,
    _indexing.pad: _pad,
    _indexing.sorting_order: _sorting_order,
    _images.convolve_input_grad: input_grad_by_taps,
    _images.convolve_weight_grad: weight_grad_by_taps,
    _random.dropout: _dropout,
} | {
    cpu: _on_host(cpu)
    for cpu in (
        *(_indexing.count_up, _indexing.diagonals, _indexing.dense_diagonals),
        *(_random.uniform, _random.normal, _random.integers),
    )
}
