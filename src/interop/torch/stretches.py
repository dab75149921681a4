"""Plans for the stretches of a subgraph that a changing size never reaches.

At each step of `generate` the cache has a new length, but only the ops of attention see it. The ops
between them have the same shapes every time, so they can keep their plans.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from ...core.dispatch import peek
from ...core.tensor import Tensor
from .aten_nodes import SYMBOLS, example_of, step_of
from .aten_program import AtenStep, Program
from .functional_passes import FunctionalPasses
from .partition import written_inputs
from .shape_plans import ShapePlans

_FEWEST_OPS = 8  # that repay the cost of calling a plan


class _Stretch:
    """Consecutive nodes, which take the values of `inputs` and give those of `outputs`."""

    def __init__(self, nodes: list[fx.Node]) -> None:
        members, graph = set(nodes), fx.Graph()
        operands = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        self.inputs = [x for x in operands if x not in members]
        self.outputs = [x for x in nodes if not members.issuperset(x.users)]
        copies = {x: _like(graph.placeholder(x.name), x) for x in self.inputs}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[x] for x in self.outputs])
        self._program = Program(graph, step_of)
        self._plans = ShapePlans[FunctionalPasses](len(nodes))

    def passes_only_single_values(self) -> bool:
        examples = map(example_of, (*self.inputs, *self.outputs))
        return not any(isinstance(x, list | tuple) for x in examples)

    def run(self, *inputs: Any) -> list[Any]:
        key = tuple(
            [(x.shape, peek(x).strides) if isinstance(x, Tensor) else repr(x) for x in inputs]
        )
        if self._plans.is_worth_a_plan(key):
            passes = self._plans.get(key, lambda: self._planned(inputs))
            if not passes.is_random:  # or its draws would not be those of the whole subgraph
                return passes.forward([x for x in inputs if isinstance(x, Tensor)]).outputs
        outputs, _, elements = self._program.run(list(inputs), False)
        self._plans.ran_without_a_plan(key, len(self._program), elements)
        return outputs

    def _planned(self, inputs: Sequence[Any]) -> FunctionalPasses:
        program, numbers = self._program, [None if isinstance(x, Tensor) else x for x in inputs]

        def function(tensors: list[Tensor]) -> list[Tensor]:
            given = iter(tensors)
            return program.run([next(given) if x is None else x for x in numbers], False)[0]

        examples = [peek(x) for x in inputs if isinstance(x, Tensor)]
        return FunctionalPasses(function, examples, [], 0)


def _like(new: fx.Node, node: fx.Node) -> fx.Node:
    new.meta["val"] = example_of(node)
    return new


def _symbols_of(node: fx.Node) -> set[object]:
    examples = tree_leaves([example_of(x) for x in (node, *node.all_input_nodes)])
    return set(free_symbols([x for x in examples if isinstance(x, (torch.Tensor, *SYMBOLS))]))


def _steady_nodes(graph: fx.Graph) -> set[fx.Node] | None:
    """The ops on tensors that no rarely seen size reaches. None if there is no such size."""
    symbols = {x: _symbols_of(x) for x in graph.nodes if x.op == "call_function"}
    counts = Counter(symbol for each in symbols.values() for symbol in each)
    rare = {symbol for symbol, count in counts.items() if 2 * count < len(symbols)}
    ops = [x for x in symbols if isinstance(example_of(x), torch.Tensor | list | tuple)]
    return {x for x in ops if rare.isdisjoint(symbols[x])} if rare else None


def in_stretches(graph: fx.Graph) -> Program | None:
    """The same program for calls without gradients, or None if it has nothing to gain."""
    if not (steady := _steady_nodes(graph)) or written_inputs(graph):
        return None
    outer, copies, calls = fx.Graph(), dict[fx.Node, fx.Node](), dict[fx.Node, _Stretch]()
    in_order = sorted(graph.nodes, key=lambda node: node.op != "placeholder")
    for is_steady, group in itertools.groupby(in_order, steady.__contains__):
        nodes = list(group)
        stretch = _Stretch(nodes) if is_steady and len(nodes) >= _FEWEST_OPS else None
        if stretch is None or not stretch.passes_only_single_values():
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        call = outer.call_function(stretch.run, tuple([copies[x] for x in stretch.inputs]))
        calls[call] = stretch
        for place, node in enumerate(stretch.outputs):
            copies[node] = _like(outer.call_function(operator.getitem, (call, place)), node)

    def step(node: fx.Node) -> AtenStep:
        return AtenStep(node, calls[node].run, node.args) if node in calls else step_of(node)

    return Program(outer, step) if calls else None
