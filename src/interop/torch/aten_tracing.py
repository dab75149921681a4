"""Tracing a segment of Dynamo's graph to a graph of ATen ops with the same meaning."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
    track_tensor_tree,
)
from torch.fx.operator_schemas import normalize_function
from torch.nn import attention
from torch.utils._pytree import tree_leaves, tree_map

from .aten_nodes import UNDER_AUTOCAST, Block, example_of, is_aten, name_of, named_arguments
from .known_calls import DATA_ATTRIBUTE, dynamo_example, is_plain
from .modes import following_modes

_READS_DATA = "hotgrad_data"  # in the `meta` of a `detach` that stands for `.data`
_METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default  # which Dynamo's guards make too


class UntraceableError(Exception):
    """The node of this name must stay in PyTorch."""

    def __init__(self, node: fx.Node, reason: str) -> None:
        super().__init__(reason)
        self.name = node.name


def is_idle_dropout(target: Any, args: Any, kwargs: Any) -> bool:
    if "dropout" not in getattr(target, "__name__", ""):
        return False
    named = normalize_function(target, args, kwargs, normalize_to_only_use_kwargs=True)
    options = named.kwargs if named else {}
    return options.get("training", options.get("train")) is False or options.get("p") == 0


def sdpa_kernel(names: list[str], set_priority: bool) -> None:
    """Choose the kernels of PyTorch's attention, with arguments that a graph can hold."""
    attention._sdpa_kernel([getattr(attention.SDPBackend, x) for x in names], set_priority)


def _tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def _trace_as_one_node(block: Block, args: Any) -> Any:
    tracer = _tracer()
    call = tracer.create_proxy("call_function", block, tree_map(tracer.unwrap_proxy, args), {})
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        results = block.on_examples(*args)
    return track_tensor_tree(results, call, constant=None, tracer=tracer)


class _AsEager(fx.Interpreter):
    """Runs a graph for `make_fx`, which by itself strays from eager PyTorch in four ways.

    It notes autocast's blocks without entering them, which changes dtypes. An idle dropout gives it
    a copy, not the input itself, which changes what a later write reaches. And it misses `.data`
    and the blocks of `sdpa_kernel`.
    """

    def __init__(self, module: fx.GraphModule, follow: Callable[[fx.Node], None]) -> None:
        super().__init__(module)
        self.extra_traceback, self._follow = False, follow

    def run_whole(self, *inputs: Any) -> Any:
        self._inputs = inputs
        return self.run(*inputs)

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call"):
            return super().run_node(n)
        try:
            result = super().run_node(n)
        except Exception as error:  # whatever the cause, PyTorch can make the call
            raise UntraceableError(n, f"it cannot be traced ({type(error).__name__})") from error
        self._follow(n)
        for x in filter(torch.is_tensor, tree_leaves(result)):
            if not is_plain(x):
                raise UntraceableError(n, "it gives a sparse tensor, or a subclass")
            is_new_leaf = x.is_leaf and not x._is_view() and all(x is not y for y in self._inputs)
            if x.requires_grad and is_new_leaf:
                raise UntraceableError(n, "it makes a tensor that requires a gradient")
        for node in reversed(_tracer().graph.nodes):
            if UNDER_AUTOCAST in node.meta:
                break
            held = node.op == "get_attr" and operator.attrgetter(node.target)(_tracer().root)
            if isinstance(held, FakeTensor):
                raise UntraceableError(n, "it makes a tensor in a way that cannot be traced")
            node.meta[UNDER_AUTOCAST] = torch.is_autocast_enabled("cpu")
            node.meta[_READS_DATA] = n.target is DATA_ATTRIBUTE and name_of(node) == "detach"
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is attention._sdpa_kernel:
            _tracer().graph.call_function(sdpa_kernel, ([each.name for each in args[0]], args[1]))
        elif target is DATA_ATTRIBUTE:
            return args[0].detach()
        elif isinstance(target, Block):
            return _trace_as_one_node(target, args)
        elif args and is_idle_dropout(target, args, kwargs):
            return args[0]
        return super().call_function(target, args, kwargs)


def examples_of_inputs(module: fx.GraphModule) -> list[Any]:
    """A trace tells tensors apart by identity, but Dynamo may give two nodes the same example."""
    examples, seen = [], set[int]()
    for x in map(dynamo_example, module.graph.find_nodes(op="placeholder")):
        with torch.enable_grad():
            examples.append(x.view_as(x) if torch.is_tensor(x) and id(x) in seen else x)
        seen.add(id(x))
    return examples


def in_aten_ops(module: fx.GraphModule) -> fx.GraphModule:
    """The graph in ATen's ops, before layers such as `linear` are taken apart.

    Only Dynamo's examples are traced, which have no memory.
    """
    with following_modes() as follow:
        run = _AsEager(module, follow).run_whole
        trace = make_fx(run, tracing_mode="symbolic", pre_dispatch=True)
        traced: fx.GraphModule = trace(*examples_of_inputs(module))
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
    if node.meta.get(_READS_DATA):
        copy.target = DATA_ATTRIBUTE
    return copy
