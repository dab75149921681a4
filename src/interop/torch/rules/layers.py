"""The rules for PyTorch's products, linear layers and attention."""

from .... import ops
from ....core.tensor import Tensor
from ....ops.nn.attention import attention
from ..aten_rules import require, rule

rule("matmul mm bmm mv dot")(ops.matmul)


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(weight.ndim == 2 and (bias is None or bias.ndim == 1), "a weight or bias of this shape")
    return ops.linear(x, weight, bias)


@rule("addmm baddbmm")
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    require(alpha != 0, "a factor of 0 for the product")
    if beta == 0:  # then even a NaN in it is ignored
        bias = ops.where(ops.zeros((), "bool"), bias, 0)
    return (a @ b if alpha == 1 else (a @ b) * alpha) + (bias if beta in (0, 1) else bias * beta)


@rule("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    require(mask is None or not causal, "a mask as well as is_causal")
    return attention(q, k, v, causal=causal, mask=mask, scale=scale, dropout=dropout)
