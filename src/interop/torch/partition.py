"""Cutting an ATen graph into the subgraphs that hotgrad runs, with PyTorch's ops between them."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg
from torch.fx.passes.utils.fuser_utils import fuse_as_graphmodule
from torch.utils._pytree import tree_leaves

from .aten_nodes import (
    as_number,
    example_of,
    has_side_effects,
    hint,
    is_aten,
    is_bookkeeping,
    memory_of,
    name_of,
    named_arguments,
    operands_of,
    out_of_place,
    why_not,
)
from .aten_tracing import copy_for_pytorch
from .changing_numbers import pass_as_tensors

Reasons = dict[fx.Node, str | None]
REAL_VIEW = "PyTorch or the caller needs it as a real view"
_WAS_IN_PLACE = "hotgrad_was_in_place"  # so its example has its operand's memory, but is no view
_RETURNED = "hotgrad_returned"  # and also used by the graph
_MOST_COPIED = 1 << 16  # elements of a buffer, so that a memory bank is not copied at each call
_WHOLE_VIEWS = set(
    "alias contiguous detach flatten moveaxis movedim permute reshape squeeze t to transpose "
    "unflatten unsqueeze view".split()
)


def _written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node changes in place. A norm's schema does not say that it does."""
    if not isinstance(node.target, OpOverload):
        return []
    given = named_arguments(node)
    is_training = next((x for each, x in given.items() if each.name == "training"), True)
    return [
        leaf
        for each, value in given.items()
        if each.is_write or (is_training and each.name in ("running_mean", "running_var"))
        for leaf in tree_leaves(value)
        if isinstance(leaf, fx.Node)
    ]


def _memory(nodes: Iterable[fx.Node]) -> set[Hashable]:
    return {storage for node in nodes for storage in memory_of(node)}


def _written_memory(graph: fx.Graph) -> set[Hashable]:
    return _memory(each for node in graph.nodes for each in _written_by(node))


def written_inputs(graph: fx.Graph) -> set[int]:
    """The places of the inputs that the graph changes."""
    written = _written_memory(graph)
    return {at for at, x in enumerate(graph.find_nodes(op="placeholder")) if memory_of(x) & written}


def _base_of(node: fx.Node) -> fx.Node | None:
    """The argument that the node is a view of, if any."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0] if _base_of(node.all_input_nodes[0]) else None
    own = set() if _written_by(node) or _WAS_IN_PLACE in node.meta else memory_of(node)
    return next((each for each in node.all_input_nodes if own & memory_of(each)), None)


def _fits_in_place(node: fx.Node) -> bool:
    """Whether the op's result has its first operand's shape and dtype. Tracing does not check."""
    args, kwargs = map_arg((node.args, node.kwargs), example_of)
    try:
        made = node.target(*args, **kwargs)  # type: ignore[operator]
    except RuntimeError:
        return False
    operand: Any = args[0]
    return bool(made.dtype == operand.dtype and str(made.shape) == str(operand.shape))


def _make_out_of_place(graph: fx.Graph) -> None:
    """Turn `x += y` and `relu_(x)` into `x + y` and `relu(x)`, where `x` has no other name."""
    owners: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(example_of(node), list | tuple):  # each result is named by a node of its own
            continue
        if not _written_by(node) or not name_of(node).partition(".")[0].endswith("_"):
            for storage in memory_of(node):
                owners[storage].append(node)
    order = {node: place for place, node in enumerate(graph.nodes)}
    modes = [order[x] for x in graph.nodes if x.op == "call_function" and has_side_effects(x)]
    for node in list(graph.nodes):
        if len(written := _written_by(node)) != 1 or written[0] is not node.args[0]:
            continue
        # A view that is made later is one of the new value.
        sharers = [x for at in memory_of(node) for x in owners[at] if order[x] < order[node]]
        if (
            isinstance(node.target, OpOverload)
            and (plain := out_of_place(node.target))
            and len(sharers) == 1
            and sharers[0].op == "call_function"
            and not any(order[sharers[0]] < place < order[node] for place in modes)
            and all(
                getattr(example_of(x), "dtype", None) in (None, torch.bool, example_of(node).dtype)
                for x in operands_of(node)
            )
        ):
            in_place, node.target = node.target, plain
            if why_not(node) or not _fits_in_place(node):
                node.target = in_place  # in PyTorch, the other op might give another layout
            else:
                node.meta[_WAS_IN_PLACE] = True
                written[0].replace_all_uses_with(node, lambda user: order[user] > order[node])  # noqa: B023


def _requires_grad(node: fx.Node) -> bool:
    if isinstance(example_of(node), list | tuple):
        return any(map(_requires_grad, node.users))
    return getattr(node.meta.get("tensor_meta"), "requires_grad", False)


def _shape_of(node: fx.Node) -> str:
    """As text, since comparing symbolic sizes would tie the graph to them."""
    return str(getattr(example_of(node), "shape", None))


def _names_of(node: fx.Node) -> set[fx.Node]:
    """It and the earlier nodes that may be the same tensor, as `contiguous` or `to` can give."""
    if not _base_of(node):
        return {node}
    op = node.all_input_nodes[0] if node.target is operator.getitem else node
    bases = [x for x in op.all_input_nodes if memory_of(x) & memory_of(node)]
    return {node, op}.union(*(_names_of(x) for x in bases if _shape_of(x) == _shape_of(node)))


def _mark_returned(graph: fx.Graph) -> None:
    """Mark the results that the graph also uses, since the caller may ask for their gradients."""
    for node in filter(_requires_grad, graph.output_node().all_input_nodes):
        names = _names_of(node)
        if any(_requires_grad(user) and user not in names for x in names for user in x.users):
            for name in names:
                name.meta[_RETURNED] = True


def _may_see_layouts(node: fx.Node) -> bool:
    is_foreign = isinstance(node.target, OpOverload) and not is_aten(node)
    return is_foreign or "stride" in name_of(node) or "storage" in name_of(node)


def _hand_out_real_views(graph: fx.Graph, reasons: Reasons) -> None:
    """Repeat in PyTorch each of hotgrad's views that PyTorch or the caller uses.

    It then has eager PyTorch's strides, and shares memory with all that it should.
    """

    def is_ours(node: fx.Node) -> bool:
        return node in reasons and reasons[node] is None

    users, twins = [x for x in graph.nodes if not is_ours(x)], dict[fx.Node, fx.Node]()
    leaving = {node for user in users for node in user.all_input_nodes}
    names = Counter(storage for node in leaving for storage in memory_of(node))
    keeps_rows = not any(map(_may_see_layouts, users))

    def stands_alone(node: fx.Node) -> bool:
        """Whether it is all of a result of ours, or the only row of one that is computed."""
        if not is_ours(node) or (base := _base_of(node)) is None:
            return is_ours(node)
        if name_of(node) == "select.int":
            return keeps_rows and len(base.users) == 1 and is_ours(base) and not _base_of(base)
        return name_of(node).partition(".")[0] in _WHOLE_VIEWS and stands_alone(base)

    def real(node: fx.Node) -> fx.Node:
        if node in twins or not is_ours(node) or (base := _base_of(node)) is None:
            return twins.get(node, node)
        arguments = {each: real(each) if each is base else each for each in node.all_input_nodes}
        with graph.inserting_after(node):
            twins[node] = graph.node_copy(node, arguments.__getitem__)
        reasons[twins[node]] = REAL_VIEW
        return twins[node]

    alone = {x for x in leaving if stands_alone(x) and all(names[at] == 1 for at in memory_of(x))}
    for user in users:
        for node in user.all_input_nodes:
            user.replace_input_with(node, node if node in alone else real(node))
    for node in reversed(twins):
        if not node.users:
            graph.erase_node(node)


def reasons_to_stay(graph: fx.Graph) -> Reasons:
    """For each op, why it stays in PyTorch, or None if hotgrad runs it."""
    _make_out_of_place(graph)
    _mark_returned(graph)
    written, reasons = _written_memory(graph), Reasons()
    for node in (each for each in graph.nodes if each.op == "call_function"):
        if _RETURNED in node.meta and _base_of(node):  # its uses must be of the caller's own view
            reasons[node] = "it is a view that the graph both returns and uses"
        elif node.target is operator.getitem:
            reasons[node] = reasons.get(node.all_input_nodes[0], "its input is PyTorch's")
        elif _base_of(node) and memory_of(node) & written:
            reasons[node] = "it is a view of a tensor that is written to"
        else:
            reasons[node] = why_not(node)
        if reasons[node] is None and any(x.op != "placeholder" for x in _written_by(node)):
            reasons[node] = "it writes to a tensor that is shared"
    pass_as_tensors(graph, reasons)
    _hand_out_real_views(graph, reasons)
    return {node: reasons[node] for node in graph.nodes if node in reasons}


def takes_any_op(reasons: Reasons) -> bool:
    return any(reason is None and not is_bookkeeping(node) for node, reason in reasons.items())


def _results_reached(nodes: list[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """For each op with a gradient, the graph's last results from which a gradient can reach it."""
    reached: dict[fx.Node, set[fx.Node]] = {}
    for node in filter(_requires_grad, reversed(nodes)):
        later = {result for user in node.users for result in reached.get(user, ())}
        if later or any(user.op == "output" for user in node.users):
            reached[node] = later or {node}
    return reached


def assign_parts(reasons: Reasons) -> dict[fx.Node, int]:
    """Number the parts in the order that they run. The odd ones are hotgrad's.

    One of PyTorch's ops goes before hotgrad's present part, and so leaves that whole, if it needs
    nothing from it and neither writes to what the other uses.

    Autograd sees a part as one step. So a part ends before it would use a tensor that it returns,
    whose hooks must see every use. And all its ops lead to the same results, so that the backward
    pass of one result neither frees what another has saved nor calls the hooks of its weights.
    """
    parts: dict[fx.Node, int] = {}
    ours, used, changed = 1, set[Hashable](), dict[Hashable, fx.Node]()
    reached, results = _results_reached(list(reasons)), dict[int, set[fx.Node]]()
    for node, reason in reasons.items():
        inputs = node.all_input_nodes
        needs_ours = any(parts.get(each, 0) >= ours for each in inputs)
        if reason == REAL_VIEW:  # which hotgrad never uses, so it can wait
            parts[node] = ours + 1 if needs_ours else ours - 1
            continue
        if reason is None:  # within a part, a new value is known only under the name that it got
            must_wait = any(changed.get(at, x) is not x for x in inputs for at in memory_of(x))
            if _requires_grad(node) and not is_bookkeeping(node):
                must_wait |= any(_RETURNED in x.meta and parts.get(x) == ours for x in inputs)
                must_wait |= node in reached and results.get(ours, reached[node]) != reached[node]
        else:
            clashes = _memory(_written_by(node)) & used or _memory(inputs) & changed.keys()
            must_wait = needs_ours or has_side_effects(node) or bool(clashes)
        if must_wait:
            ours, used, changed = ours + 2, set(), {}
        parts[node] = ours if reason is None else ours - 1
        if reason is None:
            used |= _memory(inputs)
            if node in reached:
                results.setdefault(ours, reached[node])
            changed |= {at: x for x in _written_by(node) for at in memory_of(x)}
    return parts | {x: parts[next(iter(x.users))] for x in parts if x.target is as_number}


def _without_gradients(part: fx.Graph) -> list[bool]:
    """For each input, whether it requires a gradient that the part cannot give.

    Autograd must not see such an input, or it would call its hooks with None.
    """
    inputs, reached = part.find_nodes(op="placeholder"), _results_reached(list(part.nodes))
    return [_requires_grad(node) and node not in reached for node in inputs]


def _buffers_to_copy(part: list[fx.Node], written: set[Hashable]) -> set[fx.Node]:
    """The small inputs that the rest of the graph writes to, such as spectral norm's vectors.

    A second derivative runs the part again, perhaps after later calls, and needs the old values.
    """
    others = written - _memory(x for node in part for x in _written_by(node))
    inputs = {x for node in part for x in node.all_input_nodes if memory_of(x) & others}
    return {
        x
        for x in (inputs if any(map(_requires_grad, part)) else ())
        if torch.is_tensor(example_of(x))
        and not _requires_grad(x)
        and hint(example_of(x).numel()) <= _MOST_COPIED
    }


def split(
    module: fx.GraphModule,
    parts: dict[fx.Node, int],
    replace: Callable[[fx.Graph], torch.nn.Module],
) -> fx.GraphModule:
    """The same graph, with each of hotgrad's parts replaced by one call.

    PyTorch's `split_module` cannot do this. In a graph that changes the gradient mode, it refuses
    parts that interleave, and it would copy that change into hotgrad's parts.
    """
    graph, copies, members = fx.Graph(), dict[fx.Node, fx.Node](), defaultdict(list)
    state = _written_memory(module.graph) & _memory(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        members[math.inf if node.op == "output" else parts.get(node, -2)].append(node)
    for number, nodes in sorted(members.items()):
        if number % 2 == 1:
            name = f"hotgrad_{number}"
            part, taken, given = fuse_as_graphmodule(module, nodes, name, always_return_tuple=True)
            module.add_module(name, replace(part.graph))
            buffers = _buffers_to_copy(nodes, state)
            values = [
                graph.call_method("clone", (copies[x],)) if x in buffers else copies[x]
                for x in taken
            ]
            inputs = [
                graph.call_method("detach", (value,)) if is_cut else value
                for value, is_cut in zip(values, _without_gradients(part.graph), strict=True)
            ]
            # Calling the module itself would run the hooks that the user has set on all modules.
            call = graph.call_method("forward", (graph.get_attr(name), *inputs))
            for place, node in enumerate(given):
                copies[node] = graph.call_function(operator.getitem, (call, place))
        else:
            for node in nodes:
                copies[node] = copy_for_pytorch(graph, node, copies)
    return fx.GraphModule(module, graph)
