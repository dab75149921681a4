"""Cutting Dynamo's graph into segments that can be traced, with PyTorch's own calls between them.

Such a call may do anything, so nothing moves past it, and each tensor that reaches it is a real
result of a segment.
"""

import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .aten_nodes import name_of, storages_of
from .known_calls import DATA_ATTRIBUTE, changes_a_layout, dynamo_example, is_plain, why_unknown

Staying = dict[fx.Node, str]  # the calls that PyTorch makes as they are, and why
_OPENS, _CLOSES = (
    ("_increment_nesting", "enter_dual_level"),
    ("_decrement_nesting", "exit_dual_level"),
)


def calls_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op.startswith("call")]


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """Its nodes have the same examples, which a deep copy would copy."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    copy.meta = dict(module.meta)
    return copy


class Extract(NamedTuple):
    """Consecutive calls, with a module that makes them. Its nodes have the same names."""

    nodes: Sequence[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    module: fx.GraphModule

    def replace_with(self, function: Callable[..., Any]) -> fx.Node:
        """Put one call in their place. `function` takes the inputs and gives the outputs."""
        graph = self.nodes[0].graph
        with graph.inserting_before(self.nodes[-1]):
            call = graph.call_function(function, _inputs_of(self.nodes))
            for place, node in enumerate(self.outputs):
                result = fx.Proxy(call)[place].node  # type: ignore[index]
                result.meta = dict(node.meta)
                node.replace_all_uses_with(result, lambda user: user not in self.nodes)
        for node in reversed(self.nodes):
            graph.erase_node(node)
        return call


def _inputs_of(nodes: Sequence[fx.Node]) -> tuple[fx.Node, ...]:
    members = set(nodes)
    return tuple({x: None for node in nodes for x in node.all_input_nodes if x not in members})


def extract(
    nodes: Sequence[fx.Node],
    inputs: Iterable[fx.Node] | None = None,
    outputs: Iterable[fx.Node] | None = None,
) -> Extract:
    """By default, the inputs and outputs are all that the calls share with their graph."""
    members, graph, copies = set(nodes), fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = list(_inputs_of(nodes) if inputs is None else inputs)
    used = (node for node in nodes if not members.issuperset(node.users))
    outputs = list(used if outputs is None else outputs)
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return Extract(nodes, inputs, outputs, fx.GraphModule(torch.nn.Module(), graph))


def transformed_regions(graph: fx.Graph) -> list[list[fx.Node]]:
    """The calls of each outermost `vmap`, `grad` or other transform, from its start to its end."""
    regions, depth = list[list[fx.Node]](), 0
    for node in calls_of(graph):
        if name_of(node).endswith(_OPENS):
            regions += [] if depth else [[]]
            depth += 1
        if depth:
            regions[-1].append(node)
        depth -= name_of(node).endswith(_CLOSES)
    return regions


def _before_changes_of_layout(graph: fx.Graph) -> Staying:
    """Dynamo's example of a tensor has its last layout, which is no guide to the earlier calls."""
    staying, changes = Staying(), dict[int, str]()
    for node in reversed(calls_of(graph)):
        if changes_a_layout(node):
            changes[id(dynamo_example(node.all_input_nodes[0]))] = name_of(node)
        for each in node.all_input_nodes:
            if name := changes.get(id(dynamo_example(each))):
                staying[node] = f"it uses a tensor whose layout {name} changes"
    return staying


def _before_writes_through_data(graph: fx.Graph) -> Staying:
    """The calls that use a tensor up to a write through `.data`, which autograd does not notice.

    Their gradients depend on exactly which tensors PyTorch saves.
    """

    def memory(*nodes: fx.Node) -> set[Hashable]:
        return storages_of([dynamo_example(node) for node in nodes])

    aliases = {x for x in calls_of(graph) if x.target is DATA_ATTRIBUTE}
    aliases = {x for x in aliases if dynamo_example(x)._version}
    for node in calls_of(graph) if aliases else ():
        if any(x in aliases and memory(x) & memory(node) for x in node.all_input_nodes):
            aliases.add(node)
    staying, later = Staying(), set[Hashable]()
    for node in reversed(calls_of(graph) if aliases else []):
        later |= memory(*aliases.intersection(node.all_input_nodes))
        if later & memory(node, *node.all_input_nodes):
            staying[node] = "it uses a tensor that is later written to through .data"
    return staying


def before_unseen_changes(graph: fx.Graph) -> Staying:
    return _before_changes_of_layout(graph) | _before_writes_through_data(graph)


def unknown_calls(graph: fx.Graph) -> Staying:
    staying = {node: reason for node in calls_of(graph) if (reason := why_unknown(node))}
    for region in transformed_regions(graph):
        staying |= dict.fromkeys(region, "it runs under vmap or another transform")
    return staying


def _why_not_among(node: fx.Node, members: Container[fx.Node]) -> str | None:
    """Only ordinary tensors and numbers can enter or leave a segment."""
    leaves = any(user not in members for user in node.users)
    for each in [x for x in node.all_input_nodes if x not in members] + [node] * leaves:
        if not is_plain(example := dynamo_example(each)):
            is_tensor = any(map(torch.is_tensor, tree_leaves(example)))
            kind = "a sparse tensor, a subclass or a tuple" if is_tensor else "an object"
            return f"it shares {kind} with PyTorch's own calls"
    return None


def segments_of(graph: fx.Graph, staying: Staying) -> list[tuple[fx.Node, ...]]:
    """The runs of calls between those that stay, to which this adds any others that must."""
    while True:
        runs = itertools.groupby(calls_of(graph), staying.__contains__)
        segments, count = [tuple(nodes) for stays, nodes in runs if not stays], len(staying)
        for nodes, members in zip(segments, map(set, segments), strict=True):
            staying |= {x: reason for x in nodes if (reason := _why_not_among(x, members))}
        if len(staying) == count:
            return segments
