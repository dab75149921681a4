"""What is checked at each call of a compiled graph, since Dynamo has no guard for it."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_torch_function_mode_stack, set_torch_function_mode_stack

from .modes import current_modes

Function = Callable[..., Any]
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter, bool, int, float


def _bytes_spanned(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def _overlap(inputs: Sequence[Any], written: Container[int]) -> bool:
    """Whether the memory of an input that is written to may be another's too."""
    starts = sorted([(x.data_ptr(), at) for at, x in enumerate(inputs) if torch.is_tensor(x)])
    end_of_any = end_of_written = 0
    for start, place in starts:
        end = start + _bytes_spanned(inputs[place])
        if start < (end_of_any if place in written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        if place in written:
            end_of_written = end
    return False


def unless_inputs_overlap(original: Function, translated: Function, written: set[int]) -> Function:
    """Run the translation, which may move a write past the reads of other inputs, if it is safe."""

    def segment(*inputs: Any) -> Any:
        return (original if written and _overlap(inputs, written) else translated)(*inputs)

    return segment


def unless_surprised(original: Function, translated: Function) -> Function:
    """Run the translation, unless an earlier call has changed the modes or made a subclass."""
    modes = current_modes()

    def segment(*inputs: Any) -> Any:
        is_plain = all(type(x) in _PLAIN_TYPES for x in inputs)
        return (translated if is_plain and current_modes() == modes else original)(*inputs)

    return segment


def outside_modes(function: Function) -> Function:
    """Dynamo has put the work of each `TorchFunctionMode` in the graph, so none may run again."""

    def run(*inputs: Any) -> Any:
        if not torch._C._is_torch_function_mode_enabled():
            return function(*inputs)
        modes = get_torch_function_mode_stack()
        set_torch_function_mode_stack([])
        try:
            return function(*inputs)
        finally:
            set_torch_function_mode_stack(modes)

    return run
