"""PyTorch's global modes, such as `no_grad` and autocast, which calls in a graph may change."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.nn import attention

_ENTERING, _LEAVING = (
    (_enter_autocast, _enter_inference_mode),
    (_exit_autocast, _exit_inference_mode),
)
MODE_CALLS = (
    *(*_ENTERING, *_LEAVING, torch._C._set_grad_enabled, torch.set_autocast_enabled),
    *(torch.set_autocast_dtype, attention._backend_from_string, attention._sdpa_kernel),
)


def is_transforming() -> bool:
    """Whether `vmap`, `grad`, forward mode or the like is active."""
    has_duals = torch.autograd.forward_ad._current_level >= 0
    return has_duals or torch._C._are_functorch_transforms_active()


def current_modes() -> Hashable:
    """Those that decide what a trace records."""
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype(), is_transforming()


@contextmanager
def following_modes() -> Iterator[Callable[[fx.Node], None]]:
    """Give a function that makes a node's call if it sets a mode. All are restored afterwards."""
    values, blocks = dict[fx.Node, Any](), list[Any]()

    def follow(node: fx.Node) -> None:
        if node.target in _LEAVING:
            leave()
        elif node.target in MODE_CALLS:
            call: Any = node.target
            with torch._C.DisableTorchFunction():
                values[node] = call(*fx.map_arg(node.args, values.get))
            blocks.extend([values[node]] if call in _ENTERING else [])

    def leave() -> None:
        with torch._C.DisableTorchFunction():
            blocks.pop().__exit__(None, None, None)

    with ExitStack() as stack:
        stack.enter_context(attention.sdpa_kernel(attention._cur_sdpa_kernel_backends()))
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_autocast_enabled, "cpu", torch.is_autocast_enabled("cpu"))
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        try:
            yield follow
        finally:
            while blocks:
                leave()


def visit_under_modes(nodes: Iterable[fx.Node], visit: Callable[[fx.Node], object]) -> None:
    """Visit each node under the modes that the nodes before it have set."""
    with following_modes() as follow:
        for node in list(nodes):
            visit(node)
            follow(node)
