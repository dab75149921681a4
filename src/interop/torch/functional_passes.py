"""A pure function's two passes, traced ahead of any call, on arrays without memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ...autodiff.tape import Tape
from ...core.context import changed
from ...core.dispatch import IDENTITY
from ...core.tensor import Tensor, wrap
from ...graph.graph import ASSIGN, READ, Graph, Node
from ...graph.interpreter import interpret
from ...graph.liveness import live_nodes
from ...graph.rewriting import rewrite
from ...graph.used_rows import used_rows_rule
from ...kernels.arrays.array import Array, scalar
from ...kernels.arrays.planning import Planning, planned, planned_like
from ...ops.shape.slicing import SUBSCRIPT
from ...tracing.tracer import Tracer
from ...tracing.two_passes import Forward, Gradients, TwoPasses
from ...tracing.watcher import CodeWatcher
from .seeded_draws import Seeded

Function = Callable[[list[Tensor]], list[Tensor]]
_NO_SEED = wrap(scalar(0, "int64").broadcast_to((1,)))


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


class _ForwardTrace:
    """A function's ops, with a tape that follows the `wanted` inputs."""

    def __init__(self, function: Function, examples: Sequence[Array], wanted: list[int]) -> None:
        self.tracer, self.tape = Tracer(CodeWatcher(None)), Tape()
        inputs = [self.tracer.builder.new_argument(wrap(planned_like(x))) for x in examples]
        self.sources = [inputs[place] for place in wanted]
        for source in self.sources:
            self.tape.follow(source)
        with changed(runner=self.tracer, recorders=(self.tape,)):
            self.outputs = function(inputs)
        self.tracer.graph.results = [self.tracer.value_of(x) for x in self.outputs]

    def with_only_used_rows(self) -> Graph | None:
        """None if all rows are used."""
        graph = self.tracer.graph
        if not any(node.op is SUBSCRIPT for node in graph.nodes):
            return None
        narrowed = rewrite(_without_variables(graph), [used_rows_rule(through_dropout=True)])
        return narrowed if len(narrowed.specs) > len(graph.specs) else None


def _inputs_read(graph: Graph, results: list[int]) -> list[int]:
    """The places of the inputs, after the seed, that these results or any checks of values read."""
    read = {value for node in live_nodes(graph.nodes, results) for value in node.inputs}
    inputs = [value for value in graph.arguments[1:] if value not in graph.late_arguments]
    return [at for at, value in enumerate(inputs) if value in read] if results else []


class FunctionalPasses:
    """`function` takes tensors like `examples`, changes none, and gives a list of tensors.

    Gradients flow to the inputs that `wanted` lists, from those of the first `output_count` outputs
    that depend on them. `differentiable` then lists those.

    For second derivatives, the attribute `function` takes the seed and the inputs and repeats the
    forward pass's draws. `gradients_read` lists the inputs on whose values the gradients depend.
    """

    is_random: bool

    def __init__(
        self,
        function: Function,
        examples: Sequence[Array],
        wanted: Sequence[int],
        output_count: int,
        has_blocks: bool = False,
    ) -> None:
        def seeded(inputs: list[Tensor]) -> list[Tensor]:
            with changed(runner=(runner := Seeded(lambda: inputs[0]))):
                outputs = function(inputs[1:])
            self.is_random = runner.draws > 0
            return outputs

        self.function: Function = seeded
        self.input_specs = [(x.shape, x.dtype) for x in examples]
        examples, wanted = [planned((1,), "int64"), *examples], [at + 1 for at in wanted]
        with Planning(), changed(runner=None, recorders=(), device=None, autocast=False):
            forward = _ForwardTrace(seeded, examples, wanted)
            # Differentiating the narrowed graph leaves those rows out of the backward pass too.
            # But a graph holds neither a custom gradient nor a checkpoint.
            if not has_blocks and (narrowed := forward.with_only_used_rows()):
                self.function = partial(interpret, narrowed)
                forward = _ForwardTrace(self.function, examples, wanted)
            tracer, tape, outputs = forward.tracer, forward.tape, forward.outputs
            self.differentiable = [
                at for at, y in enumerate(outputs[:output_count]) if tape.tracks(y)
            ]
            ends = [outputs[place] for place in self.differentiable]
            upstream = [
                tracer.builder.new_argument(wrap(planned(y.shape, y.dtype)), late=True)
                for y in ends
            ]
            with changed(runner=tracer):
                gradients = tape.backward(ends, upstream, forward.sources, False)
                found = [IDENTITY(gradient) for gradient in gradients if gradient is not None]
            tracer.graph.results += [tracer.value_of(gradient) for gradient in found]
        self._has_gradient = [gradient is not None for gradient in gradients]
        graph = _without_variables(tracer.graph)
        self.gradients_read = _inputs_read(graph, graph.results[len(outputs) :])
        self._passes = TwoPasses(graph, len(outputs))

    @property
    def nbytes(self) -> int:
        return self._passes.nbytes

    def forward(
        self, inputs: list[Tensor], seed: Callable[[], Tensor] = lambda: _NO_SEED
    ) -> Forward:
        """Only if it `is_random` does it ask for the seed, which decides its draws."""
        return self._passes.forward([seed() if self.is_random else _NO_SEED, *inputs])

    def backward(self, saved: list[Tensor], upstream: Gradients) -> Gradients:
        """A gradient for each wanted input, or None if no output that has one depends on it."""
        found = iter(self._passes.backward(saved, upstream))
        return [next(found) if has else None for has in self._has_gradient]
