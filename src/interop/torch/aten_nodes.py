"""Running a node of an ATen graph on hotgrad's tensors, and finding out whether that can be done.

What PyTorch would hold in bfloat16, under autocast or in such a model, may be held in float32 here,
and is rounded when it leaves. The op that makes it runs under `hotgrad.autocast`.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate, map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ...core.context import changed
from ...core.tensor import Tensor, wrap
from ...kernels.arrays.planning import Planning, planned
from . import rules  # noqa: F401  # which fills the table
from .aten_program import AtenStep, Program
from .aten_rules import COMPOSITES, RULES, AtenRule, require

DTYPES = {
    getattr(torch, name): name
    for name in ("bool", "uint8", "int32", "int64", "bfloat16", "float32", "float64")
}
SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
NUMBERS = (int, float, bool, *SYMBOLS)


def as_tensor(number: float, dtype: torch.dtype) -> torch.Tensor:
    """The way in which a number that changes enters one of hotgrad's parts."""
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def as_number(tensor: torch.Tensor) -> float:
    """It undoes `as_tensor` if PyTorch runs the part. On hotgrad, the rules get the tensor."""
    return tensor.item()


_SIZES: dict[object, Callable[..., Any]] = {
    as_number: lambda x: x,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}
# The dtypes that PyTorch allows for the arguments of these names, which are not operands.
_SELECTORS = {
    "index": {torch.int32, torch.int64},
    "indices": {torch.int32, torch.int64, torch.bool},
    "offsets": {torch.int32, torch.int64},
    "offs": {torch.int32, torch.int64},
    "mask": {torch.bool},
    "condition": {torch.bool},
    "attn_mask": {torch.bool},
    "target": {torch.int64},
}
_SCALAR_TYPES = "number", "Optional[number]", "Tensor"  # in a schema, those that take a number
_GUESSED_SIZE = 2
UNDER_AUTOCAST = "hotgrad_autocast"  # in a node's `meta`


class Block:
    """The target of a node that stands for several ops, all of which hotgrad takes.

    It writes to nothing, and gives new tensors. Calling it runs it in PyTorch.
    """

    __name__: str
    graph: fx.Graph  # the ATen ops of its forward pass

    def __call__(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def on_examples(self, *inputs: Any) -> Any:
        return self(*inputs)

    def on_hotgrad(self, *inputs: Any) -> list[Any]:
        raise NotImplementedError


def name_of(node: fx.Node) -> str:
    """Such as "linear", or with its overload "add.Tensor"."""
    if isinstance(node.target, OpOverload):
        return str(node.target).removeprefix("aten.").removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


def example_of(node: fx.Node) -> Any:
    """The node's value while tracing: tensors without memory, whose sizes may be symbols."""
    return node.meta.get("val")


def is_bookkeeping(node: fx.Node) -> bool:
    """Whether it only picks one of several results, or computes with sizes and other numbers."""
    if node.target in (operator.getitem, as_tensor, *_SIZES):
        return True
    values = [example_of(each) for each in (node, *node.all_input_nodes)]
    return not isinstance(node.target, OpOverload) and all(isinstance(x, NUMBERS) for x in values)


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def _has_rule(node: fx.Node) -> bool:
    """A few ops of other libraries have one too."""
    return isinstance(node.target, OpOverload) and name_of(node) in RULES


def has_side_effects(node: fx.Node) -> bool:
    """Whether it may do more than its schema says: turn gradients off, say, or run a user's op."""
    is_ours = _has_rule(node) or isinstance(node.target, Block)
    return not (is_aten(node) or is_bookkeeping(node) or is_ours)


def all_arguments(node: fx.Node) -> list[Any]:
    """Every argument of the op's schema, in order."""
    assert isinstance(node.target, OpOverload)
    later = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in later)]


def named_arguments(node: fx.Node) -> dict[torch.Argument, Any]:
    assert isinstance(node.target, OpOverload)
    return dict(zip(node.target._schema.arguments, all_arguments(node), strict=True))


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The node's inputs, other than indices and masks."""
    given = [x for each, x in named_arguments(node).items() if each.name not in _SELECTORS]
    return [x for x in tree_leaves(given) if isinstance(x, fx.Node)]


def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that takes the same arguments as an in-place one, but makes a new tensor.

    Their overloads' names may differ: `pow_.Scalar` is `pow.Tensor_Scalar`, not `pow.Scalar`.
    """

    def parameters(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_"):
        return None
    name = name.replace("__i", "__") if name.startswith("__i") else name[:-1]
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if parameters(each) == parameters(op)), None)


def _widened(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


def step_of(node: fx.Node) -> AtenStep:
    """All that can be decided about running the node before its sizes are known."""
    if is_bookkeeping(node):
        function: Any = _SIZES.get(node.target, node.target)
        return AtenStep(node, function, node.args, copied=_copied_operands(node))
    if isinstance(node.target, Block):
        return AtenStep(node, node.target.on_hotgrad, node.args)
    if (pieces := node.meta.get("hotgrad_pieces")) is not None:
        program = Program(pieces, step_of)
        return AtenStep(node, program, node.all_input_nodes, copied=_copied_operands(node))
    rule, given = RULES[name_of(node)], all_arguments(node)
    dtypes = [DTYPES[x.dtype] for x in tree_leaves(example_of(node))]
    function, dtype, takes = rule.function, dtypes[0], None
    if rule.dtype == "common":
        takes = DTYPES[torch.result_type(*map_arg(given, example_of))]
    elif rule.dtype == "result":
        takes = _widened(dtype)
    elif rule.dtype == "keyword":
        function = partial(function, dtype=dtype)
    makes = [None if each == "bfloat16" else each for each in dtypes]
    return AtenStep(
        node, function, given, takes, makes, dtype == "bfloat16", _copied_operands(node)
    )


def storages_of(examples: Any) -> set[Hashable]:
    tensors = [x for x in tree_leaves(examples) if isinstance(x, torch._subclasses.FakeTensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout == torch.strided}


def memory_of(node: fx.Node) -> set[Hashable]:
    """The storages that the node's tensors lie in. A view has its base's."""
    return storages_of(example_of(node))


def _copied_operands(node: fx.Node) -> list[fx.Node]:
    """Those whose memory the node's value might be here, where PyTorch would have made a copy."""
    if not isinstance(example := example_of(node), torch.Tensor):
        return []
    own = memory_of(node)
    alike = [x for x in node.all_input_nodes if getattr(example_of(x), "dtype", 0) == example.dtype]
    return [x for x in alike if memory_of(x) != own]


def hint(size: Any) -> Any:
    """What a symbol stood for while tracing. Asking this way does not tie the graph to it."""
    value = size.node.hint if isinstance(size, SYMBOLS) else size
    if value is None:  # it depends on the data, and each real value is tried when it comes
        formula, hints = size.node.expr, size.node.shape_env.backed_var_to_val
        guessed = formula.subs({x: hints.get(x, _GUESSED_SIZE) for x in formula.free_symbols})
        return size.node.pytype(guessed)
    return value


def _stand_in(example: Any) -> Any:
    if isinstance(example, NUMBERS):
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
        made = step_of(node).run(values)
    if isinstance(made, list):  # a rule gives None for a result that it lacks
        used = {user.args[1] for user in node.users if user.users}
        pairs = enumerate(zip(made, expected, strict=True))
        expected = [None if x is None and at not in used else y for at, (x, y) in pairs]
    require(shapes(made) == shapes(expected), "these shapes, or one of these results")


def _dtypes_of(value: Any) -> set[torch.dtype]:
    examples = tree_leaves(map_arg(value, example_of))
    return {x.dtype for x in examples if isinstance(x, torch.Tensor)}


def _fits(number: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < math.inf
    return dtype == torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _check_dtypes(node: fx.Node, rule: AtenRule) -> None:
    """Tracing lets some calls pass that PyTorch's kernels refuse, so those must not be taken."""
    operands, results, numbers = set[torch.dtype](), _dtypes_of(node), []
    for argument, value in named_arguments(node).items():
        found = _dtypes_of(value)
        if argument.name not in _SELECTORS:
            operands |= found
        elif found - _SELECTORS[argument.name]:
            may_be_float = argument.name in ("attn_mask", "target")
            require(may_be_float, f"{argument.name} of this dtype")
            operands |= found
        is_element = str(argument.type) in _SCALAR_TYPES or argument.name == "value"
        if is_element and type(value) in (int, float):
            numbers.append(value)
    dtypes = operands | results
    require(rule.bfloat16 or torch.bfloat16 not in dtypes, "bfloat16 here")
    for number in numbers:
        require(all(_fits(number, each) for each in dtypes), f"{number} with this dtype")
    if rule.takes == "floats":
        mixed = {torch.bfloat16, torch.float32} if node.meta.get(UNDER_AUTOCAST) else set()
        require(all(each.is_floating_point for each in dtypes), "integers or booleans here")
        require(len(dtypes) == 1 or dtypes == mixed, "operands of different dtypes")
    elif rule.takes == "fractions":
        require(all(each.is_floating_point for each in results), "integers or booleans here")
    elif rule.takes == "alike":
        require(len(operands) == 1, "operands of different dtypes")
    elif rule.takes == "numbers":
        require(torch.bool not in dtypes, "booleans here")


def _check_gradient(node: fx.Node, pieces: Iterable[fx.Node]) -> None:
    """If the node needs a gradient, the rules that compute it must give one."""
    picked = [user for user in node.users if user.target is operator.getitem]
    if any(getattr(x.meta.get("tensor_meta"), "requires_grad", False) for x in (node, *picked)):
        used = [RULES[name] for name in map(name_of, pieces) if name in RULES]
        require(all(each.differentiable for each in used), "it with a gradient")


def _is_composite(node: fx.Node) -> bool:
    """Whether it is listed, and this overload of it has no kernel or gradient of its own."""
    keys = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.CPU
    return (
        isinstance(node.target, OpOverload)
        and name_of(node).partition(".")[0] in COMPOSITES
        and [node.target.has_kernel_for_dispatch_key(key) for key in keys] == [True, False]
    )


def _pieces_of(node: fx.Node) -> fx.Graph:
    """The ops that a composite one calls, each of which hotgrad can run."""

    def call(*inputs: Any) -> Any:
        given = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return [node.target(*args, **kwargs)]  # type: ignore[operator]

    examples = [example_of(each) for each in node.all_input_nodes]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, node.meta[UNDER_AUTOCAST]):
        graph: fx.Graph = make_fx(call, tracing_mode="symbolic")(*examples).graph
    for piece in graph.nodes:
        if piece.op not in ("placeholder", "output"):
            require(piece.op == "call_function" and not why_not(piece), f"its {name_of(piece)}")
    require(_dtypes_of(graph.output_node().args) == _dtypes_of(node), "it under autocast")
    return graph


def why_not(node: fx.Node) -> str | None:
    """Why hotgrad cannot run the node, or None if it can."""
    try:
        if is_bookkeeping(node) or isinstance(node.target, Block):
            pass
        elif not (is_aten(node) or _has_rule(node)):
            return "it is not an ATen op"
        elif any(argument.is_write for argument in named_arguments(node)):
            return "it writes to a tensor that is shared"
        elif name_of(node) in RULES:
            _check_dtypes(node, RULES[name_of(node)])
            _check_gradient(node, [node])
        elif _is_composite(node):
            map_aggregate(example_of(node), _stand_in)
            node.meta["hotgrad_pieces"] = pieces = _pieces_of(node)
            _check_gradient(node, pieces.nodes)
        else:
            return "hotgrad has no such op"
        _try_out(node)
    except NotImplementedError as error:
        return f"hotgrad does not take {str(error) or 'this call'}"
    except Exception as error:  # whatever the cause, PyTorch can run the op
        return f"hotgrad does not take this call ({type(error).__name__}: {error})"
    return None
