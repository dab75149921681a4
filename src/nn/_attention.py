"""Multi-head attention."""

from __future__ import annotations

import math

from .. import ops
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.nn.attention import attention
from ._basic import Linear
from ._common import (
    check_batch_first,
    check_probability,
    check_sizes,
    like_weights,
    uniform_weights,
)
from ._module import Module


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    Keys of `kdim` and values of `vdim` features get weights of their own, as in PyTorch.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
    ) -> None:
        kdim, vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        check_sizes(self, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        check_batch_first(self, batch_first)
        if embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: {num_heads} heads do not divide {embed_dim} features"
            )
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.dropout = check_probability(self, "dropout", dropout)
        self._widths = (embed_dim, kdim, vdim)
        self.in_proj_weight: Variable | None = None
        if kdim == vdim == embed_dim:
            self.in_proj_weight = _glorot(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = _glorot(embed_dim, embed_dim)
            self.k_proj_weight = _glorot(embed_dim, kdim)
            self.v_proj_weight = _glorot(embed_dim, vdim)
        self.in_proj_bias = Variable(ops.zeros((3 * embed_dim,))) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=bias)
        if self.out_proj.bias is not None:
            self.out_proj.bias.assign(ops.zeros((embed_dim,)))

    def forward(
        self,
        query: TensorLike,
        key: TensorLike | None = None,
        value: TensorLike | None = None,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = False,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return `(output, weights)` for (batch, length, features), or for one sequence.

        `key` defaults to `query`, and `value` to `key`. The weights are None unless asked for.
        The masks keep the meaning of PyTorch's layer: true HIDES a key, and a float is added to
        its score. `key_padding_mask` is (batch, keys); `attn_mask` is (queries, keys) or
        (batch * heads, queries, keys). `is_causal` needs no mask.

        A NaN or an infinity at a padded position counts as zero, in self-attention's query too.
        """
        key = query if key is None else key
        query, key, value = self._inputs(query, key, key if value is None else value)
        padding, mask = self._masks(key_padding_mask, attn_mask, query, key)
        # The projections' gradients multiply masked positions by zero, and 0 * NaN is NaN.
        if query is key:
            unseen = None if padding is None else padding == -math.inf
        else:
            unseen = _unseen_keys(mask, is_causal, query, key)
        if unseen is not None:
            cleaned = _finite_where(unseen, key)
            query = cleaned if query is key else query
            key, value = cleaned, cleaned if value is key else _finite_where(unseen, value)
        q, k, v = self._project(query, key, value)
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            # Attending to the identity gives the weights, with the op's own rules for masks.
            identity = ops.eye(k.shape[-2], dtype=k.dtype)
            identity = ops.broadcast_to(identity, (*k.shape[:-1], k.shape[-2]))
            both = ops.concat([v, identity], -1)
            both = attention(q, k, both, causal=is_causal, mask=mask, dropout=dropout)
            mixed, weights = both[..., : v.shape[-1]], both[..., v.shape[-1] :]
            if average_attn_weights:
                weights = ops.mean(weights, axis=-3)
        else:
            mixed = attention(q, k, v, causal=is_causal, mask=mask, dropout=dropout)
        mixed = ops.swapaxes(mixed, -3, -2)
        return self.out_proj(ops.reshape(mixed, (*mixed.shape[:-2], self.embed_dim))), weights

    def _inputs(self, *given: TensorLike) -> list[Tensor]:
        """The query, key and value as tensors. One object given twice gives one tensor."""
        distinct = {id(x): x for x in given}
        tensors = {key: like_weights(x, self.out_proj.weight) for key, x in distinct.items()}
        inputs = [tensors[id(x)] for x in given]
        self._check_shapes(*inputs)
        return inputs

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Queries, keys and values as (..., heads, length, features)."""
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            parts = list(ops.split(ops.linear(query, packed, bias), 3, axis=-1))
        else:
            weights = (
                (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
                if packed is None
                else ops.split(packed, 3)
            )
            biases = (None,) * 3 if bias is None else ops.split(bias, 3)
            parts = list(map(ops.linear, (query, key, value), weights, biases))
        heads = (self.num_heads, self.embed_dim // self.num_heads)
        return [ops.swapaxes(ops.reshape(x, x.shape[:-1] + heads), -3, -2) for x in parts]

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        if (
            not 2 <= q.ndim == k.ndim <= 3
            or q.shape[:-2] != k.shape[:-2]
            or k.shape[:-1] != v.shape[:-1]
            or (q.shape[-1], k.shape[-1], v.shape[-1]) != self._widths
        ):
            raise ValueError(
                "MultiheadAttention: query, key and value must be (batch, length, features) with "
                f"{self._widths} features, got shapes {q.shape}, {k.shape} and {v.shape}"
            )

    def _masks(
        self, padding: TensorLike | None, pairs: TensorLike | None, query: Tensor, key: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """The padding's mask, and both as one, in the form that `attention` adds to the scores."""
        batch, queries, keys = query.shape[:-2], query.shape[-2], key.shape[-2]
        heads, masks = (*batch, self.num_heads), []
        if padding is not None:
            padding = _additive("key_padding_mask", padding, query, [(*batch, keys)])
            masks.append(ops.reshape(padding, (*batch, 1, 1, keys)))
        if pairs is not None:
            shapes = [(queries, keys), (math.prod(heads), queries, keys)]
            pairs = _additive("attn_mask", pairs, query, shapes)
            masks.append(pairs if pairs.ndim == 2 else ops.reshape(pairs, (*heads, queries, keys)))
        return padding, sum(masks[1:], masks[0]) if masks else None


def _unseen_keys(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> Tensor | None:
    """True for each key that no query sees in any head."""
    queries, keys = query.shape[-2], key.shape[-2]
    if mask is None:
        return ops.arange(keys, device=key.device) >= queries if causal and keys > queries else None
    hidden = mask == -math.inf
    if causal:
        hidden = hidden | ops.triu(ops.ones((queries, keys), bool, device=key.device), 1)
    return ops.all(hidden, -2 if hidden.ndim == 2 else (-3, -2))


def _finite_where(positions: Tensor, x: Tensor) -> Tensor:
    """`x` with zeros in place of NaNs and infinities, at the given positions."""
    return ops.where(positions[..., None] & ~ops.isfinite(x), 0, x)


def _glorot(rows: int, columns: int) -> Variable:
    return uniform_weights((rows, columns), (rows + columns) / 6)


def _additive(name: str, given: TensorLike, like: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    mask = like_weights(given, None)
    if mask.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"MultiheadAttention: {name} has shape {mask.shape}, expected {expected}")
    if mask.dtype.kind in "iu":
        raise TypeError(f"MultiheadAttention: {name} must be boolean or float, got {mask.dtype}")
    if mask.dtype.kind == "b":
        mask = ops.where(mask, -math.inf, 0.0)
    return mask.astype(like.dtype)
