"""The dtypes that each op takes and makes on a GPU. They are the CPU's, unless listed here."""

from __future__ import annotations

from ..core.op import ANY_ONE_DTYPE, Dtypes, OpRecord, with_activations

# Softmax and its loss, whose sums and losses stay float32.
_SOFTMAX: dict[str, Dtypes] = {
    "softmax": with_activations("x", base=ANY_ONE_DTYPE, dtype=[0]),
    "softmax_cross_entropy": with_activations("logits", dtype=[1]),
}

# Convolution, of any shape.
_CUDNN: dict[str, Dtypes] = {
    "conv2d": with_activations("x", factors="x", dtype=[0]),
    "fused_conv2d": with_activations("x addend", factors="x", dtype=[0]),
    "conv2d_input_grad": with_activations("upstream", factors="upstream", dtype=[0]),
    "conv2d_weight_grad": with_activations("x upstream", factors="x upstream"),
}

_OWN = _SOFTMAX | _CUDNN


def dtypes_on_gpu(op: OpRecord) -> Dtypes:
    return _OWN.get(op.name, op.dtypes)
