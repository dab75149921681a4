"""One graph as two plans, for a caller that runs the backward pass later.

The gradient's ops are traced on arrays without memory, so nothing is computed. The graph is then
simplified whole, and cut where the outputs' gradients come in.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.dispatch import peek
from ..core.tensor import Tensor, wrap
from ..graph.graph import Graph, Node
from ..graph.interpreter import interpret
from ..graph.passes import simplify
from ..kernels.arrays.array import scalar
from ..ops.conversion import COPYING
from .plans import HostResults, PlanCache, PlannedGraph

Gradients = list[Tensor | None]
_MOST_GRADIENT_PATTERNS = 32


def _planned(graph: Graph) -> PlannedGraph:
    """Constant results are copied, since the plan owns them and the caller may write to them."""
    graph = graph.pruned()
    specs, results = list(graph.specs), list(graph.results)
    for place, value in enumerate(graph.results):
        if value in graph.constants:
            results[place] = len(specs)
            specs.append(specs[value])
            graph.nodes.append(Node.of(COPYING, (results[place],), value))
    return PlannedGraph(replace(graph, specs=specs, results=results))


# The part of a backward graph that some upstream gradients reach, and which results it has.
_PartialBackward = tuple[PlannedGraph, list[bool]]


class BackwardPass:
    """A graph that takes saved values, and then the upstream gradients as its late arguments."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._parts = graph, PlanCache[_PartialBackward](_MOST_GRADIENT_PATTERNS)

    @property
    def nbytes(self) -> int:
        """Until it has run, it is counted as one graph without plans."""
        parts = [planned for planned, _ in self._parts.values()] or [PlannedGraph(self._graph)]
        return sum(each.nbytes for each in parts)

    def __call__(
        self, saved: list[Tensor], upstream: Gradients, *, op_by_op: bool = False
    ) -> Gradients:
        """A gradient is None if none of the upstream ones that it depends on is given."""
        given = tuple([g is not None for g in upstream])
        planned, has_result = self._parts.get(given, lambda: self._prune(given))
        arguments = saved + [g for g in upstream if g is not None]
        results = iter(interpret(planned.graph, arguments) if op_by_op else planned(arguments))
        return [next(results) if has else None for has in has_result]

    def _prune(self, given: tuple[bool, ...]) -> _PartialBackward:
        """Ops on absent gradients alone are dropped, since zero times an infinite slope is NaN."""
        graph = self._graph
        used = [value for value, has in zip(graph.late_arguments, given, strict=True) if has]
        absent = graph.dependents(graph.late_arguments) - graph.dependents(used)
        nodes = [node for node in graph.nodes if absent.isdisjoint(node.outputs)]
        zeros = {
            value: wrap(scalar(0, graph.specs[value].dtype).broadcast_to(graph.specs[value].shape))
            for node in nodes
            for value in node.inputs
            if value is not None and value in absent
        }
        part = replace(
            graph,
            nodes=nodes,
            arguments=graph.arguments + used,
            late_arguments=[],
            constants=graph.constants | zeros,
            results=[value for value in graph.results if value not in absent],
        )
        return _planned(part), [value not in absent for value in graph.results]


class Forward(NamedTuple):
    outputs: list[Tensor]
    saved: list[Tensor]  # for the backward pass


class TwoPasses:
    """The graph's results are `output_count` outputs, and then gradients."""

    def __init__(self, graph: Graph, output_count: int) -> None:
        if any(peek(tensor).storage.planned for tensor in graph.constants.values()):
            raise RuntimeError("a constant of the backward pass was never computed")
        graph = simplify(graph)
        outputs, gradients = graph.results[:output_count], graph.results[output_count:]
        late = graph.dependents(graph.late_arguments)
        early = [node for node in graph.nodes if late.isdisjoint(node.inputs)]
        # What only the gradients need, such as a mask or a transposed view, waits for them.
        read = [node.output for node in early if node.variables and node.outputs]
        forward = replace(graph, nodes=early, results=outputs + read).pruned()
        known = {*graph.arguments, *(value for node in forward.nodes for value in node.outputs)}
        nodes = [node for node in graph.nodes if node.outputs and known.isdisjoint(node.outputs)]
        saved = saved_for(nodes, gradients, known)
        self._output_count = output_count
        self._forward = _planned(replace(forward, late_arguments=[], results=outputs + saved))
        self.backward = BackwardPass(
            replace(graph, nodes=nodes, arguments=saved, results=gradients)
        )

    @property
    def nbytes(self) -> int:
        return self._forward.nbytes + self.backward.nbytes

    def forward(self, inputs: list[Tensor], log: HostResults | None = None) -> Forward:
        results = self._forward(inputs, log)
        return Forward(results[: self._output_count], results[self._output_count :])


def saved_for(nodes: Sequence[Node], results: list[int], known: set[int]) -> list[int]:
    """The known values that the nodes take, or that are results, each once."""
    taken = dict.fromkeys([*(value for node in nodes for value in node.inputs), *results])
    return [value for value in taken if value is not None and value in known]
