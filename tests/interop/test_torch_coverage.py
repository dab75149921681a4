"""Every op of hotgrad can be reached from PyTorch, or is listed here with the reason why not."""

import pytest

torch = pytest.importorskip("torch")

from hotgrad import linalg, ops, special  # noqa: E402
from hotgrad.interop.torch.aten_nodes import COMPOSITES, RULES  # noqa: E402

# Where ATen's name is not ours, with or without "linalg_" or "special_" in front.
ATEN_NAMES = {
    "array_split": "tensor_split",
    "astype": "to",
    "attention": "scaled_dot_product_attention",
    "cumulative_sum": "cumsum",
    "equal": "eq",
    "expand_dims": "unsqueeze",
    "grouped_matmul": "_grouped_mm",
    "interpolate": "upsample_bilinear2d",
    "matrix_transpose": "mT",
    "permute_dims": "permute",
    "segment_max": "scatter_reduce",
    "segment_sum": "index_add",
    "sigmoid_cross_entropy": "binary_cross_entropy_with_logits",
    "softmax_cross_entropy": "cross_entropy_loss",
    "stop_gradient": "detach",
    "take_along_axis": "take_along_dim",
    "top_k": "topk",
    "unstack": "unbind",
}
WITHOUT_A_RULE = {
    "ATen has no such op": "add_n bias_add broadcast_mul div_no_nan dynamic_slice identity_n rope",
    "PyTorch writes it in other ops, which have rules": "linear_cross_entropy normalize",
    "PyTorch's gradient is not the derivative, unless a log_softmax comes first": "ctc_loss",
    "ATen's stft gives complex numbers": "spectrogram",
    "the signs of its vectors are arbitrary": "eigh qr svd",
    "it calls NumPy's LAPACK, which is no faster": "eigvalsh matrix_rank pinv svdvals",
}


def test_each_op_has_a_rule_or_a_reason():
    """For a new op, add a rule in `interop/torch/rules/`, or else a line to a table above."""
    taken = {name.partition(".")[0] for name in RULES} | COMPOSITES
    lacking = {
        name
        for module, prefix in ((ops, ""), (linalg, "linalg_"), (special, "special_"))
        for name in module.__all__
        if not taken & {ATEN_NAMES.get(name, name), prefix + name}
    }
    assert lacking == {name for names in WITHOUT_A_RULE.values() for name in names.split()}
    assert ATEN_NAMES.keys() <= {*ops.__all__, *linalg.__all__}


def test_each_rule_names_an_op_of_pytorch():
    """A misspelt rule would never be used."""

    def exists(name):
        packet, _, overload = name.partition(".")
        return hasattr(getattr(torch.ops.aten, packet, None), overload or "default")

    assert not [name for name in RULES if not name.startswith("transformers.") and not exists(name)]
    assert not [name for name in COMPOSITES if not hasattr(torch.ops.aten, name)]
