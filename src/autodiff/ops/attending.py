"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...kernels import _attention
from .._coerce import as_tensor, convert, promote_floats
from .._dispatch import Op
from .._tensor import Tensor
from ._basic import BROADCAST, RESHAPE
from ._common import named, real
from ._draws import next_draw
from .activations import row_sums, softmax
from .creation import zeros
from .logic import where
from .noise import DROPOUT, probability
from .reductions import all
from .shape import DIAGONALS


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (q * scale) @ k.mT
    if mask is not None:
        scores = where(mask == -math.inf, -math.inf, scores + mask)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = where(DIAGONALS(queries, keys, -queries, 1, np.dtype(bool)), scores, -math.inf)
    blind = all(scores == -math.inf, -1, True)
    return where(blind, 0, softmax(where(blind, 0, scores)))


def _dropped(weights: Tensor, draw: Tensor | None, p: float) -> Tensor:
    """Transposed, to number the weights as the kernel does."""
    return weights if draw is None else DROPOUT(weights.mT, draw, p).mT


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, draw: Any, causal: bool, scale: float, p: float
) -> tuple[Tensor, Tensor]:
    """The statistics are left as zeros, since only the backward kernel reads them."""
    statistics = zeros((*q.shape[:2], 2, q.shape[2]), q.dtype, device=q.device)
    return _dropped(_weights(q, k, mask, causal, scale), draw, p) @ v, statistics


def _unfused_gradients(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    draw: Any,
    causal: bool,
    scale: float,
    p: float,
) -> tuple[Tensor, ...]:
    weights = _weights(q, k, mask, causal, scale)
    by_weights = _dropped(g @ v.mT, draw, p)
    by_scores = weights * (by_weights - row_sums(by_weights * weights))
    return (
        by_scores @ k * scale,
        by_scores.mT @ q * scale,
        _dropped(weights, draw, p).mT @ g,
        by_scores,
    )


def _rule(
    needs: Any, g: Any, out: Any, q: Any, k: Any, v: Any, mask: Any, draw: Any, *attrs: Any
) -> list[Tensor | None]:
    if needs[3]:  # the mask's gradient is as large as the scores anyway
        return [*_unfused_gradients(g[0], q, k, v, mask, draw, *attrs), None]
    return [*_ATTENTION_GRAD(g[0], *out, q, k, v, mask, draw, *attrs), None, None]


_ATTENTION_GRAD = Op(
    "attention_grad",
    _attention.attend_grad,
    8,
    decomposition=lambda g, _out, _statistics, *rest: _unfused_gradients(g, *rest)[:3],
)
ATTENTION = Op("attention", _attention.attend, 5, backward=_rule, decomposition=_unfused)


def _four_axes(x: Tensor, leading: tuple[int, ...], last: tuple[int, ...]) -> Tensor:
    x = x if x.shape == leading + last else BROADCAST(x, leading + last)
    if len(leading) == 2:
        return x
    return RESHAPE(x, (math.prod(leading[:-1]), math.prod(leading[-1:]), *last))


def _additive(mask: Any, dtype: np.dtype[Any]) -> Tensor:
    given = as_tensor("attention", mask)
    if given.dtype.kind == "b":
        return where(given, convert("attention", 0.0, dtype), -math.inf)
    if given.dtype.kind != "f":
        raise TypeError(f"the mask must be boolean or float, not {given.dtype}")
    return convert("attention", given if given.dtype == dtype else mask, dtype)


@named
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    mask: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`softmax(scale * q @ k.mT + mask) @ v`, on (..., heads, length, features).

    The mask is boolean, where true attends, or a float to add. With `causal`, query i sees keys 0
    to i. A query that sees no key gives zeros. The scale defaults to one over the root of features.
    """
    q, k, v = promote_floats("attention", q, k, v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"shapes {q.shape}, {k.shape} and {v.shape} do not fit together")
    leading, (queries, features) = q.shape[:-2], q.shape[-2:]
    if not leading == k.shape[:-2] == v.shape[:-2]:
        leading = np.broadcast_shapes(leading, k.shape[:-2], v.shape[:-2])
    scale = 1 / math.sqrt(max(features, 1)) if scale is None else real("scale", scale)
    p = probability("dropout", dropout)
    if mask is not None:
        mask = _four_axes(_additive(mask, q.dtype), leading, (queries, k.shape[-2]))
    q, k, v = (_four_axes(x, leading, x.shape[-2:]) for x in (q, k, v))
    fits = max(features, v.shape[3]) <= _attention.MAX_FEATURES
    out, _ = (ATTENTION if fits else _unfused)(
        q, k, v, mask, next_draw() if p else None, bool(causal), scale, p
    )
    return out if len(leading) == 2 else RESHAPE(out, (*leading, *out.shape[2:]))
