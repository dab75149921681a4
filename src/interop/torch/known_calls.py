"""Which calls in Dynamo's graph can be traced.

A trace holds only what reaches PyTorch's dispatcher, and anything else that a call does is lost. So
a call is traced only if it is known to do nothing else.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import numpy_operator_wrapper, numpy_to_tensor_wrapper
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from .aten_nodes import NUMBERS, name_of

DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
KNOWN = "hotgrad_known"  # in the `meta` of a call that hotgrad has put in the graph

_KNOWN_FUNCTIONS = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, slice, torch.Size, torch._check),
    *(DATA_ATTRIBUTE, _enter_autocast, _exit_autocast, torch._C._set_grad_enabled),
    *(torch._C._log_api_usage_once, attention._backend_from_string, attention._sdpa_kernel),
)
_KNOWN_MODULES = set(
    "_operator einops.einops einops.packing math operator torch._C._fft torch._C._linalg "
    "torch._C._nn torch._C._special torch._refs torch.functional torch.nn.functional".split()
)
_KNOWN_ATTRIBUTES = {"H", "T", "imag", "mH", "mT", "real", "shape"}
# Beside those that are named after an ATen op or one of Python's operators.
_KNOWN_METHODS = set(
    "bfloat16 bool byte char double float half int long ndimension nelement new new_tensor short "
    "type".split()
)
_AUTOGRAD_METHODS = {"backward", "detach_", "requires_grad_", "retain_grad"}


def dynamo_example(node: Any) -> Any:
    """The node's value as it was at the end of the graph, if it is a tensor that was written to."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_plain(example: object) -> bool:
    """Whether it stands for a number, or for a dense tensor of no subclass."""
    is_tensor = isinstance(example, FakeTensor) and example.layout == torch.strided
    return (is_tensor and not example.is_nested) or isinstance(example, NUMBERS)  # type: ignore[attr-defined]


def _is_known_method(name: str) -> bool:
    if name.startswith("__"):
        return hasattr(operator, name) or hasattr(operator, name.replace("__r", "__", 1))
    is_op = hasattr(torch.ops.aten, name) and name not in _AUTOGRAD_METHODS
    return is_op or name in _KNOWN_METHODS


def is_known_call(node: fx.Node) -> bool:
    target, name = node.target, name_of(node)
    if node.op != "call_function":
        return node.op == "call_method" and _is_known_method(name)
    if target is getattr:
        is_tensor = isinstance(dynamo_example(node.args[0]), torch.Tensor)
        return node.args[1] in _KNOWN_ATTRIBUTES or not is_tensor
    # Dynamo's stand-ins for NumPy are written in PyTorch's ops, but `random` may also set a seed.
    if isinstance(target, numpy_to_tensor_wrapper):
        return getattr(target.f, "__module__", None) != "torch._numpy.random"
    if target is getattr(torch.Tensor, name, None):
        return _is_known_method(name)
    return (
        isinstance(target, OpOverload | OpOverloadPacket | numpy_operator_wrapper)
        or target in _KNOWN_FUNCTIONS
        or getattr(target, "__module__", None) in _KNOWN_MODULES
        or target is getattr(torch._C._VariableFunctions, name, None)
        or (name.startswith(("sym_", "_sym_")) and target is getattr(torch, name, None))
    )


def why_unknown(node: fx.Node) -> str | None:
    """Why a trace of the call would not mean the same, or None if it would."""
    if KNOWN in node.meta:
        return None
    if not is_known_call(node):
        return "it may do more than run ops"
    if not all(is_plain(x) for x in tree_leaves(dynamo_example(node)) if torch.is_tensor(x)):
        return "it gives a sparse tensor, or a subclass"
    if node.meta.get("unbacked_bindings"):
        return "it gives a number or a size that depends on the data"
    return None


def changes_a_layout(node: fx.Node) -> bool:
    """Whether it gives a tensor another shape, or other memory."""
    name = name_of(node).partition(".")[0]
    op: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    return isinstance(op, OpOverloadPacket) and any(
        torch.Tag.inplace_view in getattr(op, overload).tags for overload in op.overloads()
    )


def gives_data_a_gradient(module: fx.GraphModule) -> bool:
    """Whether it writes something that has a gradient into the `.data` of an input.

    Dynamo reads that attribute again after the graph, which gives a tensor without the gradient.
    """
    reads: list[Any] = module.graph.find_nodes(op="call_function", target=DATA_ATTRIBUTE)
    sources = "placeholder", "get_attr"
    return any(x.args[0].op in sources and dynamo_example(x).requires_grad for x in reads)
