"""The layers of the original transformer, and stacks of them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TypeAlias

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ._attention import MultiheadAttention
from ._basic import Dropout, Linear
from ._common import check_batch_first, check_sizes, like_weights
from ._containers import ModuleList
from ._module import Module
from ._normalization import LayerNorm

_Function = Callable[[Tensor], Tensor]
_Mask: TypeAlias = "TensorLike | None"


class _Layer(Module):
    _has_memory: bool

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        check_batch_first(self, batch_first)
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ValueError(
                f"{type(self).__name__}: activation must be 'relu', 'gelu' or a function, "
                f"got {activation!r}"
            )
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias)
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        if self._has_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.activation = activation
        self.norm_first = norm_first

    def _residual(self, x: TensorLike, norm: LayerNorm, branch: _Function) -> Tensor:
        x = like_weights(x, self.linear1.weight)
        if self.norm_first:
            return ops.add(x, self.dropout(branch(norm(x))))
        return norm.forward(x + self.dropout(branch(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        function = self.activation
        function = getattr(ops, function) if isinstance(function, str) else function
        return self.linear2.forward(self.dropout(function(self.linear1(x))))


def _attending(
    layer: MultiheadAttention, memory: TensorLike | None, mask: _Mask, padding: _Mask, causal: bool
) -> _Function:
    return lambda x: layer(x, memory, attn_mask=mask, key_padding_mask=padding, is_causal=causal)[0]


class TransformerEncoderLayer(_Layer):
    """Self-attention and then a two-layer network, each with a residual and a layer norm."""

    _has_memory = False

    def forward(
        self,
        src: TensorLike,
        src_mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Transform (batch, length, d_model). The masks are those of `MultiheadAttention`."""
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._residual(
            self._residual(src, self.norm1, attend), self.norm2, self._feed_forward
        )


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output, and then a two-layer network."""

    _has_memory = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Transform `tgt`, of (batch, length, d_model), as it attends to `memory`."""
        to_self = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(self._residual(tgt, self.norm1, to_self), self.norm2, to_memory)
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    def _copy(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        check_sizes(self, num_layers=num_layers)
        if num_layers > 2**31:
            raise MemoryError(f"{type(self).__name__}: cannot make {num_layers} layers")
        if not isinstance(layer, Module):
            raise TypeError(f"{type(self).__name__}: expected a layer to copy, got {layer!r}")
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def _run(self, x: TensorLike, *others: object) -> Tensor:
        for layer in self.layers:
            x = layer(x, *others)
        out: Tensor = x if self.norm is None else self.norm(x)  # type: ignore[assignment]
        return out


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, which start with its weights, and perhaps a last norm."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._copy(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: _Mask = None,
        src_key_padding_mask: _Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Run each layer in turn, with the same masks."""
        return self._run(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """`num_layers` copies of a layer, which start with its weights, and perhaps a last norm."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._copy(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: _Mask = None,
        memory_mask: _Mask = None,
        tgt_key_padding_mask: _Mask = None,
        memory_key_padding_mask: _Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Run each layer in turn, with the same memory and masks."""
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._run(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
