"""Tracing Dynamo's graph of Python calls to a graph of ATen ops with the same meaning.

A trace holds only what reaches PyTorch's dispatcher, and anything else that a call does is lost. So
a graph is traced only if each of its calls is known to do nothing else.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import numpy_operator_wrapper, numpy_to_tensor_wrapper
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.operator_schemas import normalize_function
from torch.nn import attention
from torch.utils._pytree import tree_leaves

from .aten_nodes import SYMBOLS, UNDER_AUTOCAST, example_of, is_aten, name_of, named_arguments

_DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
READS_DATA = "hotgrad_data"  # in the `meta` of a `detach` that stands for `.data`

_KNOWN_FUNCTIONS = (
    *(abs, bool, divmod, float, int, len, max, min, pow, round, slice, torch.Size, torch._check),
    *(_DATA_ATTRIBUTE, _enter_autocast, _exit_autocast, torch._C._set_grad_enabled),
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
_METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default  # which Dynamo's guards make too
_RESHAPES_IN_PLACE = {"squeeze_", "t_", "transpose_", "unsqueeze_"}


class UntraceableError(Exception):
    """The whole graph must stay in PyTorch, for the reason that this gives."""


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _is_known_method(name: str) -> bool:
    if name.startswith("__"):
        return hasattr(operator, name) or hasattr(operator, name.replace("__r", "__", 1))
    is_op = hasattr(torch.ops.aten, name) and name not in _AUTOGRAD_METHODS
    return is_op or name in _KNOWN_METHODS


def _is_known_call(node: fx.Node) -> bool:
    target, name = node.target, name_of(node)
    if node.op != "call_function":
        return node.op == "call_method" and _is_known_method(name)
    if target is getattr:
        is_tensor = isinstance(_example(node.args[0]), torch.Tensor)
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


def _changes_a_layout(node: fx.Node, inputs: list[Any]) -> bool:
    """Whether it gives a tensor other memory, or an input another shape than it came with."""
    name = name_of(node).partition(".")[0]
    if name in _RESHAPES_IN_PLACE:
        return any(_example(node) is x for x in inputs)
    op: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    return isinstance(op, OpOverloadPacket) and any(
        torch.Tag.inplace_view in getattr(op, overload).tags for overload in op.overloads()
    )


def sources_of(module: fx.GraphModule) -> list[fx.Node]:
    """The graph's inputs, and then the tensors that it holds, such as an optimiser's state."""
    return [*module.graph.find_nodes(op="placeholder"), *module.graph.find_nodes(op="get_attr")]


def check_calls(module: fx.GraphModule) -> None:
    """Raise UntraceableError unless a trace of the graph would mean the same."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise UntraceableError("it runs under vmap or another transform")
    inputs = [_example(node) for node in sources_of(module)]
    for node in module.graph.nodes:
        if node.op.startswith("call") and not _is_known_call(node):
            raise UntraceableError(f"its graph calls {name_of(node)}, which hotgrad does not know")
        if node.op.startswith("call") and _changes_a_layout(node, inputs):
            raise UntraceableError(f"its graph changes a tensor's layout, by {name_of(node)}")
    for x in inputs:
        if not isinstance(x, (FakeTensor, int, *SYMBOLS)):
            raise UntraceableError(f"its graph takes a {type(x).__name__}")


def gives_data_a_gradient(module: fx.GraphModule) -> bool:
    """Whether it writes something that has a gradient into the `.data` of an input.

    Dynamo reads that attribute again after the graph, which gives a tensor without the gradient.
    """
    reads = module.graph.find_nodes(op="call_function", target=_DATA_ATTRIBUTE)
    return any(x.args[0] in sources_of(module) and _example(x).requires_grad for x in reads)


def _is_idle_dropout(target: Any, args: Any, kwargs: Any) -> bool:
    if "dropout" not in getattr(target, "__name__", ""):
        return False
    named = normalize_function(target, args, kwargs, normalize_to_only_use_kwargs=True)
    options = named.kwargs if named else {}
    return options.get("training", options.get("train")) is False or options.get("p") == 0


def sdpa_kernel(names: list[str], set_priority: bool) -> None:
    """Choose the kernels of PyTorch's attention, with arguments that a graph can hold."""
    attention._sdpa_kernel([getattr(attention.SDPBackend, x) for x in names], set_priority)


class _AsEager(fx.Interpreter):
    """Runs a graph for `make_fx`, which by itself strays from eager PyTorch in four ways.

    It notes autocast's blocks without entering them, which changes dtypes. An idle dropout gives it
    a copy, not the input itself, which changes what a later write reaches. And it misses `.data`
    and the blocks of `sdpa_kernel`.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._sources, self._blocks = sources_of(module), list[torch.autocast]()

    def run_whole(self, *sources: Any) -> Any:
        self._inputs = sources
        kernels = attention._cur_sdpa_kernel_backends()
        try:
            with attention.sdpa_kernel(kernels):  # to restore them, should the trace fail
                return self.run(initial_env=dict(zip(self._sources, sources, strict=True)))
        finally:
            while self._blocks:
                self._leave()

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        for x in tree_leaves(result):
            if not isinstance(x, torch.Tensor):
                continue
            if not isinstance(x, FakeTensor) or x.layout != torch.strided:
                raise UntraceableError(f"{name_of(n)} gives a sparse tensor, or a subclass")
            is_new_leaf = x.is_leaf and not x._is_view() and all(x is not y for y in self._inputs)
            if x.requires_grad and is_new_leaf:
                raise UntraceableError(f"{name_of(n)} makes a tensor that requires a gradient")
        for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
            if UNDER_AUTOCAST in node.meta:
                break
            node.meta[UNDER_AUTOCAST] = torch.is_autocast_enabled("cpu")
            node.meta[READS_DATA] = n.target is _DATA_ATTRIBUTE and name_of(node) == "detach"
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _enter_autocast:
            with torch._C.DisableTorchFunction():
                self._blocks.append(target(*args))  # type: ignore[no-untyped-call]
        elif target is _exit_autocast:
            self._leave()
        elif target is attention._sdpa_kernel:
            graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
            graph.call_function(sdpa_kernel, ([each.name for each in args[0]], args[1]))
        elif target is _DATA_ATTRIBUTE:
            return args[0].detach()
        elif args and _is_idle_dropout(target, args, kwargs):
            return args[0]
        return super().call_function(target, args, kwargs)

    def _leave(self) -> None:
        with torch._C.DisableTorchFunction():
            self._blocks.pop().__exit__(None, None, None)


def in_aten_ops(module: fx.GraphModule) -> fx.GraphModule:
    """The graph in ATen's ops, before layers such as `linear` are taken apart.

    It takes all the `sources_of` the module. Only their fakes are traced, which have no memory.
    """
    trace = make_fx(_AsEager(module).run_whole, tracing_mode="symbolic", pre_dispatch=True)
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may leave it changed
        traced: fx.GraphModule = trace(*map(_example, sources_of(module)))
    for node in traced.graph.find_nodes(op="get_attr"):
        if isinstance(operator.attrgetter(node.target)(traced), FakeTensor):
            raise UntraceableError("its graph makes a tensor in a way that cannot be traced")
    for node in traced.graph.find_nodes(op="call_function", target=_METADATA_CHECK):
        traced.graph.erase_node(node)
    return traced


def copy_for_pytorch(graph: fx.Graph, node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    """Add a traced node to a graph that PyTorch runs, with what tracing left out of it."""
    # The Python function of a factory, such as `linspace`, turns autograd off for the call.
    names = {each.name for each in named_arguments(node)} if is_aten(node) else set()
    is_factory = "pin_memory" in names and "non_blocking" not in names

    def argument(each: fx.Node) -> fx.Node:
        is_cut = is_factory and isinstance(example_of(each), torch.Tensor)
        return graph.call_method("detach", (copies[each],)) if is_cut else copies[each]

    copy = graph.node_copy(node, argument)
    if node.meta.get(READS_DATA):
        copy.target = _DATA_ATTRIBUTE
    return copy
