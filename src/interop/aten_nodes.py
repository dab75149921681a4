"""Running a node of an ATen graph on hotgrad's tensors, and finding out whether that can be done.

What PyTorch would hold in bfloat16, under autocast or in such a model, may be held in float32 here,
and is rounded when it leaves. The op that makes it runs under `hotgrad.autocast`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Hashable, MutableMapping
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ..core.context import changed
from ..core.dispatch import peek
from ..core.tensor import Tensor, wrap
from ..kernels.arrays.planning import Planning, planned
from ..ops.conversion import COPYING
from .aten_rules import RULES, Updated
from .used_rows import narrowed

DTYPES = {
    getattr(torch, name): name
    for name in ("bool", "uint8", "int32", "int64", "bfloat16", "float32", "float64")
}
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_NUMBERS = (int, float, bool, *SYMBOLS)
_SIZES: dict[object, Callable[..., int]] = {
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}
Values = MutableMapping[fx.Node, Any]


def _name(op: object) -> str:
    return str(op).removeprefix("aten.").removesuffix(".default")


def name_of(node: fx.Node) -> str:
    """Such as "linear", or with its overload "add.Tensor"."""
    if isinstance(node.target, OpOverload):
        return _name(node.target)
    return str(getattr(node.target, "__name__", node.target))


def example_of(node: fx.Node) -> Any:
    """The node's value while tracing: tensors without memory, whose sizes may be symbols."""
    return node.meta.get("val")


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether it only picks one of several results, or reckons with sizes."""
    if node.target is operator.getitem or node.target in _SIZES:
        return True
    values = [example_of(each) for each in (node, *node.all_input_nodes)]
    return not isinstance(node.target, OpOverload) and all(isinstance(x, _NUMBERS) for x in values)


def sets_a_mode(node: fx.Node) -> bool:
    """Whether it calls Python, as to turn gradients off. Such a call must keep its turn."""
    return not (isinstance(node.target, OpOverload) or is_bookkeeping(node))


def all_arguments(node: fx.Node) -> list[Any]:
    """Every argument of the op's schema, in order."""
    assert isinstance(node.target, OpOverload)
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in later)]


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.astype(dtype) if isinstance(value, Tensor) and value.dtype != dtype else value


def _widened(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def evaluate(node: fx.Node, values: Values) -> None:
    """Add the node's value, and give a new one to any argument that it changes."""
    example = example_of(node)
    if is_bookkeeping(node):
        function: Any = _SIZES.get(node.target, node.target)
        values[node] = function(*map_arg(node.args, values.__getitem__))
    elif (pieces := node.meta.get("hotgrad_pieces")) is not None:
        (values[node],) = run_graph(pieces, [values[each] for each in node.all_input_nodes])
    else:
        rule, given = RULES[name_of(node)], all_arguments(node)
        arguments = narrowed(node, list(map_arg(given, values.__getitem__)))
        dtype = DTYPES[(example[0] if isinstance(example, list | tuple) else example).dtype]
        if rule.dtype == "common":
            arguments = _cast(arguments, DTYPES[torch.result_type(*map_arg(given, example_of))])
        elif rule.dtype == "result":
            arguments = _cast(arguments, _widened(dtype))
        keywords = {"dtype": dtype} if rule.dtype == "keyword" else {}
        with changed(autocast=dtype == "bfloat16"):
            result = rule.function(*arguments, **keywords)
        if isinstance(result, Updated):
            values.update({given[place]: new for place, new in result.arguments.items()})
            result = result.result
        values[node] = result if dtype == "bfloat16" else _cast(result, dtype)


def memory_of(node: fx.Node) -> set[Hashable]:
    """The storages that the node's tensors lie in. A view has its base's."""
    tensors = [x for x in tree_leaves(example_of(node)) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


def _stands_for_a_copy(node: fx.Node, values: Values) -> bool:
    """Whether the node's value is an operand's memory, where PyTorch would have made a copy."""
    return any(
        isinstance(values[operand], Tensor)
        and peek(values[operand]).storage is peek(values[node]).storage
        and example_of(operand).dtype == example_of(node).dtype
        and memory_of(operand) != memory_of(node)
        for operand in node.all_input_nodes
    )


def run_graph(
    graph: fx.Graph, inputs: list[Any], values: Values | None = None, lent: Container[object] = ()
) -> list[Any]:
    """The outputs, in a list even if there is one. `values` is left with that of every node.

    `lent` has the storages that PyTorch may write to later, so that a clone must be a real one.
    """
    values = {} if values is None else values
    values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "call_function":
            evaluate(node, values)
            made = values[node]
            is_lent = isinstance(made, Tensor) and peek(made).storage in lent
            if is_lent and _stands_for_a_copy(node, values):
                values[node] = COPYING(made)
    outputs = map_arg(graph.output_node().args[0], values.__getitem__)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def hint(size: Any) -> Any:
    """What a symbol stood for while tracing. Asking this way does not tie the graph to it."""
    value = size.node.hint if isinstance(size, SYMBOLS) else size
    if value is None:
        raise NotImplementedError("a size that depends on the data")
    return value


def _stand_in(example: Any) -> Any:
    if isinstance(example, _NUMBERS):
        return hint(example)
    if not isinstance(example, torch._subclasses.FakeTensor):
        raise NotImplementedError(f"a {type(example).__name__}")
    if example.device.type != "cpu" or example.layout != torch.strided:
        raise NotImplementedError(f"a tensor on {example.device}, or a sparse one")
    if example.dtype not in DTYPES:
        raise NotImplementedError(str(example.dtype))
    return wrap(planned([hint(size) for size in example.shape], DTYPES[example.dtype]))


def _try_out(node: fx.Node) -> None:
    """Run the node on arrays without memory, and raise unless it gives PyTorch's shapes."""

    def shapes(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [shapes(each) for each in value]
        return value.shape if isinstance(value, Tensor) else value

    values = {each: map_aggregate(example_of(each), _stand_in) for each in node.all_input_nodes}
    expected = map_aggregate(example_of(node), _stand_in)
    with Planning(), changed(recorders=(), runner=None, device=None):
        evaluate(node, values)
    if shapes(values[node]) != shapes(expected):
        raise NotImplementedError


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Ops that have a rule stay whole."""
    return {op: each for op, each in core_aten_decompositions().items() if _name(op) not in RULES}


def _decomposed(node: fx.Node) -> fx.Graph:
    """The node in simpler ops, by PyTorch's own decompositions."""

    def call(*inputs: Any) -> Any:
        given = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return [node.target(*args, **kwargs)]  # type: ignore[operator]

    examples = [example_of(each) for each in node.all_input_nodes]
    with torch.no_grad():
        graph: fx.Graph = make_fx(call, _decompositions(), "symbolic")(*examples).graph
    graph.eliminate_dead_code()
    return graph


def why_not(node: fx.Node, may_decompose: bool = True) -> str | None:
    """Why hotgrad cannot run the node, or None if it can."""
    target = node.target
    try:
        if not (is_bookkeeping(node) or isinstance(target, OpOverload)):
            return "it is not an ATen op"
        if isinstance(target, OpOverload) and target._schema.is_mutable:
            return "it writes to a tensor that is shared"
        if not is_bookkeeping(node) and name_of(node) not in RULES:
            assert isinstance(target, OpOverload)
            if not may_decompose or target.namespace != "aten" or _is_special(target):
                return "hotgrad has no such op"
            map_aggregate(example_of(node), _stand_in)
            pieces = _decomposed(node)
            inner = [each for each in pieces.nodes if each.op not in ("placeholder", "output")]
            if any(each.op != "call_function" or why_not(each, False) for each in inner):
                return "hotgrad has no such op"
            node.meta["hotgrad_pieces"] = pieces
        _try_out(node)
    except NotImplementedError as error:
        return f"hotgrad does not take {error or 'these options'}"
    except Exception as error:  # whatever the cause, PyTorch can run the op
        return f"hotgrad does not take this call ({type(error).__name__})"
    return None


def _is_special(op: OpOverload) -> bool:
    """Whether it draws from PyTorch's generator, or changes running statistics unannounced."""
    names = [argument.name for argument in op._schema.arguments]
    return torch.Tag.nondeterministic_seeded in op.tags or "running_mean" in names
