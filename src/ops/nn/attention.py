"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.batching import Attrs, Batch, merging_batches
from ...core.dispatch import Op, is_differentiated
from ...core.op import ANY_DTYPE, BY_DECOMPOSITION, with_activations
from ...core.placement import made_on
from ...core.promotion import as_indices, as_tensor, convert, promote_floats
from ...core.ragged import SymbolicSize
from ...core.tensor import Tensor
from ...core.typing import DType, TensorLike
from ...kernels.launchers import attention as _attention
from ..arguments import broadcast_shapes, named, probability, real
from ..basic import BROADCAST, FULL, RESHAPE
from ..draws import next_draw
from ..math.logic import isfinite, where
from ..math.reductions import all, cumulative_sum, sum
from ..precision import may_round, narrowed, widened
from ..shape.creation import arange, stop_gradient, zeros
from ..shape.manipulation import concat
from ..shape.ranges import DIAGONALS
from .activations import row_sums, softmax
from .dropout import DROPOUT

__all__ = ["attention"]

# Below is attention in simple ops. A hidden key has a weight of zero, but zero times NaN is NaN. So
# where anything is hidden, values that are not finite are kept out of the sums.


def _hidden(
    q: Tensor, k: Tensor, mask: Tensor | None, offset: Tensor | None, causal: bool
) -> Tensor | None:
    """True for each pair of a query and a key that it cannot see."""
    queries, keys = q.shape[-2], k.shape[-2]
    later: Tensor | None = None
    if offset is not None:
        later = arange(keys, device=q.device) - arange(queries, device=q.device)[:, None] > offset
    elif causal:
        later = made_on(q.device, DIAGONALS, queries, keys, 1, keys, np.dtype(bool))
    if mask is None:
        return later
    return mask == -math.inf if later is None else (mask == -math.inf) | later


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, with each head repeated for the queries' heads that it serves."""
    if x.shape[:2] == q.shape[:2]:
        return x
    batch, key_heads, *rest = x.shape
    repeated = BROADCAST(x[:, :, None], (batch, key_heads, q.shape[1] // key_heads, *rest))
    return RESHAPE(repeated, (*q.shape[:2], *rest))


def _sum_groups(gradient: Tensor, key_heads: int) -> Tensor:
    batch, heads, *rest = gradient.shape
    if heads == key_heads:
        return gradient
    return sum(RESHAPE(gradient, (batch, key_heads, heads // key_heads, *rest)), 2)


def _finite(x: Tensor) -> Tensor:
    return where(isfinite(x), x, 0)


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, hidden: Tensor | None, scale: float
) -> Tensor:
    scores = (q * scale) @ k.mT
    if hidden is not None and is_differentiated(scores):
        clean = (_finite(q) * scale) @ _finite(k).mT
        scores = where(isfinite(scores), clean, stop_gradient(scores))
    if hidden is not None:
        scores = where(hidden, -math.inf, scores if mask is None else scores + mask)
    unseen = scores == -math.inf
    return where(unseen, 0, softmax(where(all(unseen, -1, True), 0, scores)))


def _dropped(weights: Tensor, draw: Tensor | None, p: float) -> Tensor:
    """Transposed, to number the weights as the kernel does."""
    return weights if draw is None else DROPOUT(weights.mT, draw, p).mT


def _seen_extremes(v: Tensor, hidden: Tensor, only_causal: bool) -> Tensor:
    """For each query, the sum of the infinities and NaNs among the values that it sees."""
    queries, keys = hidden.shape[-2:]
    if only_causal and queries <= keys:
        return cumulative_sum(where(isfinite(v), 0, v)[..., :queries, :], -2)
    # A NaN counts as both infinities, which add up to it.
    marks = concat([~(v < math.inf), ~(v > -math.inf)], -1).astype(v.dtype)
    seen, width = (~hidden).astype(v.dtype) @ marks > 0, v.shape[-1]
    infinity = convert("attention", math.inf, v.dtype)
    return where(seen[..., :width], infinity, 0) - where(seen[..., width:], infinity, 0)


def _unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    draw: Tensor | None,
    offset: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    autocast: bool,
) -> tuple[Tensor, Tensor]:
    """The statistics are left as zeros, since only the backward kernel reads them."""
    dtype, (q, k, v), mask = q.dtype, map(widened, (q, k, v)), widened(mask)
    statistics = zeros((*q.shape[:2], 2, q.shape[2]), q.dtype, device=q.device)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    hidden = _hidden(q, k, mask, offset, causal)
    weights = _dropped(_weights(q, k, mask, hidden, scale), draw, p)
    if hidden is None:
        return narrowed(weights @ v, dtype), statistics
    extremes = _seen_extremes(stop_gradient(v), hidden, mask is offset is None)
    # A key that is not hidden may still have a weight of zero, and that times infinity is NaN.
    spoiled = ~all((weights != 0) | hidden | all(isfinite(v), -1)[..., None, :], -1, True)
    out = weights @ _finite(v) + where(spoiled, extremes * 0, extremes)
    return narrowed(out, dtype), statistics


def _unfused_gradients(
    g: Tensor,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    draw: Tensor | None,
    offset: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    autocast: bool,
) -> tuple[Tensor, ...]:
    dtype, (g, out, q, k, v), mask = q.dtype, map(widened, (g, out, q, k, v)), widened(mask)
    key_heads, k, v = k.shape[1], _for_each_head(k, q), _for_each_head(v, q)
    hidden = _hidden(q, k, mask, offset, causal)
    if hidden is not None:
        # A query whose upstream gradient is zero adds nothing, even if its output is NaN.
        unused = all(g == 0, -1, True) & ~all(isfinite(out), -1, True)
        hidden, out = hidden | unused, where(unused, 0, out)
    weights = _weights(q, k, mask, hidden, scale)
    if hidden is not None:
        q, k, v = _finite(q), _finite(k), _finite(v)
    by_scores = weights * (_dropped(g @ v.mT, draw, p) - row_sums(g * out))
    by_values = _dropped(weights, draw, p).mT @ g
    if hidden is not None:
        by_scores = where(hidden, 0, by_scores)
    if mask is not None and hidden is not None:
        by_values = where(all(hidden, -2)[..., None], 0, by_values)
    by_keys = _sum_groups(by_scores.mT @ q * scale, key_heads)
    gradients = by_scores @ k * scale, by_keys, _sum_groups(by_values, key_heads)
    return *(narrowed(each, dtype) for each in gradients), by_scores


def _rule(
    needs: Sequence[bool],
    g: Sequence[Tensor],
    out: tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    draw: Tensor | None,
    offset: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    autocast: bool,
) -> list[Tensor | None]:
    rest = q, k, v, mask, draw, offset, causal, scale, p, autocast
    if needs[ATTENTION.inputs.index("mask")]:  # its gradient is as large as the scores anyway
        return [*_unfused_gradients(g[0], out[0], *rest), None, None]
    return [*_ATTENTION_GRAD(g[0], *out, *rest), None, None, None]


def _attention_in_batch(batch: Batch, op: Op, inputs: Any, attrs: Attrs) -> Any:
    """With dropout it is decomposed. Its gradient under vmap always is, and reads no statistics."""
    return NotImplemented if attrs["p"] else merging_batches(4)(batch, op, inputs, attrs)


_ATTENTION_GRAD = Op(
    "attention_grad",
    _attention.attend_grad,
    "g out statistics q k v mask draw offset",
    "causal scale p autocast",
    vjp=BY_DECOMPOSITION,
    decomposition=lambda g, out, statistics, *rest: _unfused_gradients(g, out, *rest)[:3],
    dtypes=with_activations("g out q k v", factors="g q k v", base=ANY_DTYPE, dtype=[0, 1, 2]),
)
# It gives the result, and the statistics of each row's softmax.
ATTENTION: Op = Op(
    "attention",
    _attention.attend,
    "q k v mask draw offset",
    "causal scale p autocast",
    backward=_rule,
    decomposition=_unfused,
    batch=_attention_in_batch,
    dtypes=with_activations("q k v", factors="q k v", base=ANY_DTYPE, dtype=[0]),
)


def _four_axes(
    x: Tensor, leading: tuple[int, ...], last: tuple[int, ...], head_axes: int
) -> Tensor:
    """The last `head_axes` of the leading axes become the heads, and the others the batch."""
    x = x if x.shape == leading + last else BROADCAST(x, leading + last)
    if len(leading) == 2:
        return x
    return RESHAPE(x, (math.prod(leading[:-head_axes]), math.prod(leading[-head_axes:]), *last))


def _shared_heads(q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """The number of key heads, if each serves several query heads."""
    if min(q.ndim, k.ndim, v.ndim) < 3 or k.shape[-3] != v.shape[-3]:
        return None
    heads, key_heads = q.shape[-3], k.shape[-3]
    return key_heads if 0 < key_heads < heads and heads % key_heads == 0 else None


def _additive(mask: TensorLike, dtype: DType) -> Tensor:
    given = as_tensor("attention", mask)
    if given.dtype.kind == "b":
        return where(given, convert("attention", 0.0, dtype), -math.inf)
    if not given._is_float:
        raise TypeError(f"the mask must be boolean or float, not {given.dtype}")
    return convert("attention", given if given.dtype == dtype else mask, dtype)


def _offset(given: TensorLike, causal: bool) -> Tensor | None:
    if type(given) is int and given == 0:
        return None
    if isinstance(given, SymbolicSize):  # the length of a cache, in an export
        given = FULL((), given, np.dtype(np.int64))
    offset = as_indices("attention", given)
    if offset.ndim:
        raise ValueError(f"query_offset must be one integer, not of shape {offset.shape}")
    if not causal:
        raise ValueError("query_offset moves the causal diagonal, so it needs causal=True")
    return offset


@named
def attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    *,
    causal: bool = False,
    mask: TensorLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    query_offset: TensorLike = 0,
) -> Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v`, on (..., heads, length, features).

    The mask is boolean, where true attends, or a float to add. With `causal`, query i sees keys 0
    to i + `query_offset`, and later keys cost nothing. A query that sees no key gives zeros. The
    scale defaults to one over the root of features. A hidden key and its value count for nothing,
    even if they hold NaN or an infinity. With fewer key heads than query heads, each serves a group
    of neighbouring ones.
    """
    q, k, v = promote_floats("attention", q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"shapes {q.shape}, {k.shape} and {v.shape} do not fit together")
    leading, (queries, features) = q.shape[:-2], q.shape[-2:]
    key_heads = _shared_heads(q, k, v)
    if not leading == k.shape[:-2] == v.shape[:-2]:
        others = [(*x.shape[:-3], 1) if key_heads else x.shape[:-2] for x in (k, v)]
        leading = broadcast_shapes(leading, *others)
    scale = 1 / math.sqrt(max(features, 1)) if scale is None else real("scale", scale)
    p, offset = probability("dropout", dropout), _offset(query_offset, bool(causal))
    # Keys and values that several heads share are read where they lie.
    key_leading = (*leading[:-1], key_heads) if key_heads else leading
    head_axes = 2 if key_heads and len(leading) > 2 else 1
    if mask is not None:
        mask = _four_axes(_additive(mask, q.dtype), leading, (queries, k.shape[-2]), head_axes)
    q = _four_axes(q, leading, (queries, features), head_axes)
    k, v = (_four_axes(x, key_leading, x.shape[-2:], head_axes) for x in (k, v))
    fits = max(features, v.shape[3]) <= _attention.MAX_FEATURES
    out, _ = (ATTENTION if fits else _unfused)(
        q,
        k,
        v,
        mask,
        next_draw() if p else None,
        offset,
        bool(causal),
        scale,
        p,
        may_round(q),
    )
    return out if len(leading) == 2 else RESHAPE(out, (*leading, *out.shape[2:]))
