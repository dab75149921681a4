"""A pure function's two passes, traced ahead of any call, on arrays without memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...autodiff.tape import Tape
from ...core.context import changed
from ...core.dispatch import IDENTITY, Op, Runner
from ...core.tensor import Tensor, wrap
from ...core.typing import Attributes, Inputs, Results
from ...graph.graph import ASSIGN, READ, Graph, Node
from ...kernels.arrays.array import Array, scalar
from ...kernels.arrays.planning import Planning, planned, planned_like
from ...ops.basic import CONCAT
from ...ops.draws import ADVANCE
from ...tracing.tracer import Tracer
from ...tracing.two_passes import Forward, Gradients, TwoPasses
from ...tracing.watcher import CodeWatcher


class _Seeded(Runner):
    """Makes each random draw from one seed, which is an input, in place of the global state."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self._seed, self.draws = seed, 0

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        if op is not ADVANCE:
            results: Results = super().run(op, inputs, attrs)
            return results
        self.draws += 1
        with changed(recorders=()):
            return CONCAT(self._seed, self._seed * 0 + self.draws, 0)


def _without_variables(graph: Graph) -> Graph:
    """Variables that the function made for itself become plain values."""
    held: dict[int, int | None] = {}
    nodes = []
    for node in graph.nodes:
        if node.op is ASSIGN:
            held[node.variables[0].id] = node.operands.x
        elif node.op is READ:
            nodes.append(Node.of(IDENTITY, node.outputs, x=held[node.variables[0].id]))
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


class FunctionalPasses:
    """`function` takes tensors like `examples`, changes none, and gives a list of tensors.

    Gradients flow to the inputs that `wanted` lists, from those of the first `output_count` outputs
    that depend on them. `differentiable` then lists those.
    """

    def __init__(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        examples: Sequence[Array],
        wanted: Sequence[int],
        output_count: int,
    ) -> None:
        tracer, tape = Tracer(CodeWatcher(None)), Tape()
        graph, argument = tracer.graph, tracer.builder.new_argument
        with Planning(), changed(runner=tracer, recorders=(), device=None, autocast=False):
            seeded = _Seeded(argument(wrap(planned((1,), "int64"))))
            inputs = [argument(wrap(planned_like(x))) for x in examples]
            for place in wanted:
                tape.follow(inputs[place])
            with changed(runner=seeded, recorders=(tape,)):
                outputs = function(inputs)
            self.differentiable = [at for at in range(output_count) if tape.tracks(outputs[at])]
            ends = [outputs[place] for place in self.differentiable]
            upstream = [argument(wrap(planned(end.shape, end.dtype)), late=True) for end in ends]
            gradients = tape.backward(ends, upstream, [inputs[place] for place in wanted], False)
            found = [IDENTITY(gradient) for gradient in gradients if gradient is not None]
            graph.results = [tracer.value_of(tensor) for tensor in (*outputs, *found)]
        self.is_random = seeded.draws > 0
        self._has_gradient = [gradient is not None for gradient in gradients]
        self._passes = TwoPasses(_without_variables(graph), len(outputs))

    def forward(self, inputs: list[Tensor], seed: int) -> Forward:
        """If it `is_random`, the seed decides its draws."""
        return self._passes.forward([wrap(scalar(seed, "int64").broadcast_to((1,))), *inputs])

    def backward(self, saved: list[Tensor], upstream: Gradients) -> Gradients:
        """A gradient for each wanted input, or None if no output that has one depends on it."""
        found = iter(self._passes.backward(saved, upstream))
        return [next(found) if has else None for has in self._has_gradient]
