"""Tracing Dynamo's graph of Python calls to a graph of ATen ops with the same meaning."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.operator_schemas import normalize_function

from .aten_nodes import name_of

# Tracing to ATen would lose what these do to autograd.
_AUTOGRAD_METHODS = {"backward", "detach_", "register_hook", "requires_grad_", "retain_grad"}
_AUTOGRAD_MODULES = "torch._C._functorch", "torch._functorch", "torch.autograd", "torch._dynamo"
_KNOWN_PACKAGES = {"torch", "builtins", "math", "_operator", "operator", "einops"}
_CHECKS = {"_assert_tensor_metadata"}  # Dynamo's guards have made these already


def why_not_at_all(module: fx.GraphModule) -> str | None:
    """Why the whole graph must stay in PyTorch, if it must."""
    for node in module.graph.nodes:
        home = getattr(node.target, "__module__", None) or "torch"
        if node.op == "call_method" and node.target in _AUTOGRAD_METHODS:
            return f"its graph calls {node.target}()"
        if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
            return f"its graph holds {name_of(node)}, which has Python or a graph of its own"
        if node.op == "call_function" and (
            home.startswith(_AUTOGRAD_MODULES) or home.partition(".")[0] not in _KNOWN_PACKAGES
        ):
            return f"its graph calls {name_of(node)}, which may have its own gradient"
    return None


def _is_idle_dropout(target: Any, args: Any, kwargs: Any) -> bool:
    if "dropout" not in getattr(target, "__name__", ""):
        return False
    named = normalize_function(target, args, kwargs, normalize_to_only_use_kwargs=True)
    options = named.kwargs if named else {}
    return options.get("training", options.get("train")) is False or options.get("p") == 0


class _AsEager(fx.Interpreter):
    """Runs a graph for `make_fx`, which by itself strays from eager PyTorch in two ways.

    It notes autocast's blocks without entering them, which changes dtypes. And an idle dropout
    gives it a copy, not the input itself, which changes what a later write reaches.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._blocks: list[torch.autocast] = []

    def run_whole(self, *inputs: Any) -> Any:
        try:
            return self.run(*inputs)
        finally:
            while self._blocks:
                self._leave()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _enter_autocast:
            with torch._C.DisableTorchFunction():
                self._blocks.append(target(*args))  # type: ignore[no-untyped-call]
        elif target is _exit_autocast:
            self._leave()
        elif args and _is_idle_dropout(target, args, kwargs):
            return args[0]
        return super().call_function(target, args, kwargs)

    def _leave(self) -> None:
        with torch._C.DisableTorchFunction():
            self._blocks.pop().__exit__(None, None, None)


def in_aten_ops(module: fx.GraphModule) -> fx.GraphModule:
    """The graph in ATen's ops, before layers such as `linear` are taken apart."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may leave it changed
        traced: fx.GraphModule = make_fx(
            _AsEager(module).run_whole,
            tracing_mode="symbolic",
            pre_dispatch=True,
            _allow_non_fake_inputs=True,
        )(*examples)
    for node in list(traced.graph.nodes):
        if node.op == "call_function" and name_of(node) in _CHECKS:
            traced.graph.erase_node(node)
    return traced
