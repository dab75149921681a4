"""Python numbers that change between calls, such as an annealed weight, as inputs of a plan.

Python does their arithmetic, and an op that only computes with one gets it as a tensor. Any other
use, such as an exponent, is a constant of the plan, as a size is.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from .aten_nodes import (
    as_number,
    as_tensor,
    example_of,
    is_aten,
    is_bookkeeping,
    name_of,
    named_arguments,
)
from .known_calls import dynamo_example

# The ops that take their `other` as they would a tensor.
_ARITHMETIC = set("add div eq ge gt le lt mul ne rsub sub".split())
# The arguments that PyTorch converts to the result's dtype, raising if they do not fit.
_CONVERTED = {
    "alpha": {"add", "rsub", "sub"},
    "value": {"addcdiv", "addcmul", "masked_fill"},
    "weight": {"lerp"},
    "fill_value": {"full", "full_like", "new_full"},
    "self": {"where"},
    "other": {"where"},
}


def read_floats_first(graph: fx.Graph) -> list[fx.Node]:
    """Dynamo passes a float as a tensor, and calls `item` on it. Move those calls to the start."""
    inputs: Any = graph.find_nodes(op="placeholder")
    floats = [x for x in inputs if getattr(x.meta.get("grapharg"), "pass_arg_as_tensor", False)]
    reads = [
        user
        for each in floats
        for user in each.users
        if user.target == "item" and isinstance(dynamo_example(user), torch.SymFloat | float)
    ]
    for node in reads:
        inputs[-1].append(node)
    return reads


def has_changing_floats(inputs: list[fx.Node]) -> bool:
    return any(
        isinstance(x, torch.SymFloat) and free_symbols(x) for x in map(dynamo_example, inputs)
    )


def _changing_numbers(graph: fx.Graph) -> set[fx.Node]:
    """The inputs that are neither constant nor a tensor's size, and what is computed from them."""
    inputs = {node: example_of(node) for node in graph.find_nodes(op="placeholder")}
    sizes = free_symbols([x.shape for x in inputs.values() if torch.is_tensor(x)])
    symbols = torch.SymFloat, torch.SymInt
    numbers = {at for at, x in inputs.items() if isinstance(x, symbols) and free_symbols(x) - sizes}
    for node in graph.nodes:
        is_number = node.op == "call_function" and not torch.is_tensor(example_of(node))
        if is_number and is_bookkeeping(node) and not numbers.isdisjoint(node.all_input_nodes):
            numbers.add(node)
    return numbers


def _carrying_dtype(node: fx.Node, argument: str, number: Any) -> torch.dtype | None:
    """That of the tensor in which the op can get the number, if it can."""
    name, tensors = name_of(node).partition(".")[0], map(example_of, node.all_input_nodes)
    if argument == "other" and name in _ARITHMETIC and "mode" not in name_of(node):
        dtype = next(filter(torch.is_tensor, tensors)).dtype
        if isinstance(number, torch.SymFloat) or dtype.is_floating_point:
            return torch.float64
        return dtype if dtype == torch.int64 else None
    if name in _CONVERTED.get(argument, ()):
        dtype = example_of(node).dtype
        return dtype if dtype in (torch.float32, torch.float64) else None
    return None


def pass_as_tensors(graph: fx.Graph, reasons: dict[fx.Node, str | None]) -> None:
    """Change the graph, and the reasons for which its nodes stay in PyTorch."""
    numbers, in_python = _changing_numbers(graph), "Python computes with numbers that change"
    reasons |= {node: in_python for node in numbers if node in reasons}
    users = {user for number in numbers for user in number.users if is_aten(user)}
    for node in [each for each in graph.nodes if each in users and reasons[each] is None]:
        for place, (argument, number) in enumerate(named_arguments(node).items()):
            if not (isinstance(number, fx.Node) and number in numbers):
                continue
            if dtype := _carrying_dtype(node, argument.name, example_of(number)):
                with graph.inserting_before(node):
                    tensor = graph.call_function(as_tensor, (number, dtype))
                    operand = graph.call_function(as_number, (tensor,))
                tensor.meta["val"] = example_of(node).new_empty((), dtype=dtype)
                operand.meta["val"] = example_of(number)
                reasons |= {tensor: in_python, operand: None}
                if argument.name in node.kwargs:
                    node.update_kwarg(argument.name, operand)
                else:
                    node.update_arg(place, operand)
