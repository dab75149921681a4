"""Cutting an ATen graph into the stretches that hotgrad runs, with PyTorch's ops between them."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from .aten_nodes import all_arguments, example_of, memory_of, name_of, sets_a_mode, why_not


def _written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node changes in place. A norm's schema does not say that it does."""
    if not isinstance(node.target, OpOverload):
        return []
    given = dict(zip(node.target._schema.arguments, all_arguments(node), strict=True))
    is_training = next((x for each, x in given.items() if each.name == "training"), True)
    return [
        leaf
        for each, value in given.items()
        if each.is_write or (is_training and each.name in ("running_mean", "running_var"))
        for leaf in tree_leaves(value)
        if isinstance(leaf, fx.Node)
    ]


def _make_out_of_place(graph: fx.Graph) -> None:
    """Turn `x += y` and `relu_(x)` into `x + y` and `relu(x)`, where `x` has no other name."""
    owners: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if not _written_by(node) or not name_of(node).partition(".")[0].endswith("_"):
            for storage in memory_of(node):
                owners[storage].append(node)
    order = {node: place for place, node in enumerate(graph.nodes)}
    modes = [order[x] for x in graph.nodes if x.op == "call_function" and sets_a_mode(x)]
    for node in list(graph.nodes):
        if len(written := _written_by(node)) != 1 or written[0] is not node.args[0]:
            continue
        name, _, overload = name_of(node).partition(".")
        twin = getattr(getattr(torch.ops.aten, name[:-1], None), overload or "default", None)
        sharers = [each for storage in memory_of(node) for each in owners[storage]]
        if (
            name.endswith("_")
            and twin is not None
            and len(sharers) == 1
            and sharers[0].op == "call_function"
            and not any(order[sharers[0]] < place < order[node] for place in modes)
            and all(
                getattr(example_of(x), "dtype", None) in (None, torch.bool, example_of(node).dtype)
                for x in node.all_input_nodes
            )
        ):
            node.target = twin
            written[0].replace_all_uses_with(node, lambda user: order[user] > order[node])  # noqa: B023


def _shared_memory(graph: fx.Graph) -> set[Hashable]:
    """The storages whose views must be real ones: someone writes to them, or the caller could."""
    shared = {x for node in graph.nodes for each in _written_by(node) for x in memory_of(each)}
    seen = {x for node in graph.nodes if node.op != "call_function" for x in memory_of(node)}
    seen -= memory_of(graph.output_node())
    seen |= {x for node in graph.find_nodes(op="placeholder") for x in memory_of(node)}
    for node in graph.output_node().all_input_nodes:
        shared |= seen & memory_of(node)
        seen |= memory_of(node)
    return shared


def reasons_to_stay(graph: fx.Graph) -> dict[fx.Node, str | None]:
    """For each op, why it stays in PyTorch, or None if hotgrad runs it."""
    _make_out_of_place(graph)
    shared, reasons = _shared_memory(graph), dict[fx.Node, str | None]()
    for node in (each for each in graph.nodes if each.op == "call_function"):
        bases = {storage for each in node.all_input_nodes for storage in memory_of(each)}
        if node.target is operator.getitem:
            reasons[node] = reasons.get(node.all_input_nodes[0], "its input is PyTorch's")
        elif memory_of(node) & bases & shared and not _written_by(node):
            reasons[node] = "it is a view of a tensor that may be written to"
        else:
            reasons[node] = why_not(node)
        if reasons[node] is None and any(x.op != "placeholder" for x in _written_by(node)):
            reasons[node] = "it writes to a tensor that is shared"
    return reasons


def assign_parts(graph: fx.Graph, reasons: dict[fx.Node, str | None]) -> dict[fx.Node, int]:
    """Number the parts in the order that they run. The odd ones are hotgrad's.

    One of PyTorch's ops goes before hotgrad's present part, and so leaves that whole, if it needs
    nothing from it and neither writes to what the other uses.
    """
    parts: dict[fx.Node, int] = {}
    ours, used, written = 1, set[Hashable](), set[Hashable]()
    for node, reason in reasons.items():
        reads = {storage for each in node.all_input_nodes for storage in memory_of(each)}
        writes = {storage for each in _written_by(node) for storage in memory_of(each)}
        if reason is None:
            parts[node], used, written = ours, used | reads, written | writes
            continue
        needs_ours = any(parts.get(each) == ours for each in node.all_input_nodes)
        if needs_ours or sets_a_mode(node) or writes & used or reads & written:
            ours, used, written = ours + 2, set(), set()
        parts[node] = ours - 1
    return parts


def _extracted(nodes: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """A graph of just these nodes, with the others that it takes, and those of its own it gives."""
    members, graph = set(nodes), fx.Graph()
    taken = [
        x for x in dict.fromkeys(x for n in nodes for x in n.all_input_nodes) if x not in members
    ]
    given = [node for node in nodes if not members.issuperset(node.users)]
    copies = {node: graph.placeholder(node.name) for node in taken}
    for node, copy in copies.items():
        copy.meta["val"] = example_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in given))
    return graph, taken, given


def split(
    module: fx.GraphModule,
    parts: dict[fx.Node, int],
    replace: Callable[[fx.Graph], torch.nn.Module],
) -> fx.GraphModule:
    """The same graph, with each of hotgrad's parts replaced by one call."""
    graph, copies, members = fx.Graph(), dict[fx.Node, fx.Node](), defaultdict(list)
    for node in module.graph.nodes:
        members[math.inf if node.op == "output" else parts.get(node, -2)].append(node)
    for number, nodes in sorted(members.items()):
        if number % 2 == 1:
            part, taken, given = _extracted(nodes)
            module.add_module(name := f"hotgrad_{number}", replace(part))
            call = graph.call_module(name, tuple(copies[node] for node in taken))
            for place, node in enumerate(given):
                copies[node] = graph.call_function(operator.getitem, (call, place))
        else:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, graph)
