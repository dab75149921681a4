"""A traced function under an outer tape, which replays a forward and then a backward plan.

The tape gets one node for the call. If one result leads to another, as logits do to a loss, it
gets a node for each stage instead, so that it can give the gradient of the one by the other.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..autodiff.conditional import flag_of, masked, only_if
from ..autodiff.op_log import OpLog
from ..autodiff.tape import Tape
from ..core.context import changed, context
from ..core.dispatch import IDENTITY, Op, Recorder, Runner, is_differentiated, record
from ..core.tensor import Deferred, Tensor, next_id, stand_in, wrap
from ..core.typing import Attributes, Inputs, Results
from ..graph.graph import READ, Graph
from ..graph.interpreter import interpret
from ..graph.liveness import live_nodes
from ..kernels.arrays.planning import Planning, planned
from . import checks, sources
from .cache import is_observed
from .capture import Capture
from .guards import Guard
from .outputs import Unrepeatable
from .places import Call
from .plans import HostResults
from .traces import Trace, TracedProgram
from .two_passes import BackwardPass, Gradients, TwoPasses, saved_for

# Each stage's backward pass walks the whole tape, so a long chain of results is not traced.
_MOST_STAGES = 4
# Finds a tensor of this call, from the guards' slots and the graph's results.
Finder = Callable[[list[Any], list[Tensor]], Tensor]

REPLAYED = Op(
    "function", None, "*inputs", "pullback", backward=lambda g, pullback: pullback(list(g))
)


class Stage(NamedTuple):
    """Results that do not depend on each other, and the inputs that they are differentiated by."""

    results: list[int]  # their places among the graph's
    inputs: list[Finder]
    upstream: slice  # its share of the backward pass's upstream gradients
    gradients: slice  # and of its results
    flagged: list[int]  # the gradients that may not exist. Their flags follow the last gradient

    def gradients_among(self, results: Gradients) -> list[Any]:
        found: list[Any] = list(results[self.gradients])
        for at in reversed(self.flagged):
            live = found.pop()
            found[at] = only_if(found[at], live, True)
        return found


class Unfused(NamedTuple):
    """The backward ops as the eager function ran them, for a later tape to differentiate."""

    originals: list[Finder]  # of the values that the forward pass keeps for this
    recompute: Graph  # from those, what the plain function's tape would have saved
    backward: BackwardPass

    def __call__(self, kept: list[Tensor], upstream: Gradients) -> Gradients:
        with changed(recorders=()):
            saved = interpret(self.recompute, kept)
        return self.backward(saved, upstream, op_by_op=True)


@dataclass(eq=False, slots=True, kw_only=True)
class TapedProgram(TracedProgram):
    """Replays the forward pass, and tells the tape how to replay the backward one."""

    passes: TwoPasses
    stages: list[Stage]
    unfused: Unfused

    def plan(self, slots: list[Any]) -> None:
        """Each pass is planned when it first runs."""

    def _run(self, slots: list[Any], host_results: HostResults | None) -> list[Tensor]:
        outputs, saved = self.passes.forward([slots[at] for at in self.input_slots], host_results)
        count = len(self.graph.results)
        kept = [
            stand_in(find(slots, outputs), values)
            for find, values in zip(self.unfused.originals, outputs[count:], strict=True)
        ]
        for stage in self.stages:
            inputs = tuple([find(slots, outputs) for find in stage.inputs])
            pullback = functools.partial(self._pull_back, stage, saved, kept)
            record(REPLAYED, inputs, (pullback,), tuple([outputs[at] for at in stage.results]))
        return outputs[:count]

    def _pull_back(
        self, stage: Stage, saved: list[Tensor], kept: list[Tensor], given: Gradients
    ) -> Gradients:
        upstream: Gradients = [None] * self.stages[-1].upstream.stop
        upstream[stage.upstream] = given
        if is_observed(context()):
            return stage.gradients_among(self.unfused(kept, upstream))
        return stage.gradients_among(self.passes.backward(saved, upstream))


class _OuterTensors(Recorder):
    """Makes a tape follow each tensor from outside the call that the outer tape follows."""

    def __init__(self, outer: Tape, tape: Tape) -> None:
        self._outer, self._tape, self._first_id = outer, tape, next_id()
        # By id, since a rule's stand-in shares it, and `==` between tensors is an op.
        self._seen: dict[int, tuple[Tensor, bool]] = {}
        self.needs_python = False  # in the backward pass, for a user's rule or a checkpoint

    def record(self, op: Op, inputs: Inputs, attrs: Attributes, result: Results) -> None:
        self.needs_python |= op.cpu is None or (op.on_host and op.differentiable)
        self.needs_python |= any(isinstance(each, OpLog) for each in context().recorders)
        for tensor in inputs:
            if tensor is not None and tensor.id < self._first_id and tensor._is_float:
                _, is_tracked = self._seen.setdefault(
                    tensor.id, (tensor, self._outer.tracks(tensor))
                )
                if is_tracked:
                    self._tape.follow(tensor)

    @property
    def seen(self) -> list[tuple[Tensor, bool]]:
        """Each of them, and whether the outer tape follows it."""
        return list(self._seen.values())


class _WithoutValues(Runner):
    """For a backward pass that is traced on arrays without memory, which nothing may read."""

    def refuse(self, cause: str) -> None:
        """Unlike a profiler, this runner does not prevent a replay."""

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Any:
        if op.on_host:
            raise Unrepeatable
        return super().run(op, inputs, attrs)

    def reading(self, tensor: Tensor, how: str) -> None:
        raise Unrepeatable


def _in_slot(slot: int) -> Finder:
    return lambda slots, results: slots[slot]


def _in_results(place: int) -> Finder:
    return lambda slots, results: results[place]


def _itself(tensor: Tensor) -> Finder:
    return lambda slots, results: tensor


class TapedCapture(Capture):
    """The outer tape records this call as usual. A second tape gives the backward pass to trace.

    Where only that pass cannot be replayed, the function runs eagerly with no warning.
    """

    def __init__(self, call: Call, on_death: Callable[[Any], None]) -> None:
        state, self._tape = context(), Tape()
        (outer,) = state.recorders
        assert isinstance(outer, Tape)
        self._outer_tensors = _OuterTensors(outer, self._tape)
        ours = self._outer_tensors, self._tape
        try:
            # A tensor that the outer tape held would seem to have escaped from the function.
            state.recorders, outer.keeps_stand_ins = (outer, *ours), True
            super().__init__(call, on_death)
        finally:
            outer.keeps_stand_ins = False
            state.recorders = tuple([each for each in state.recorders if each not in ours])

    def trace(self) -> Trace:
        return Trace(self._argument_guards()) if self._tracer.graph.devices else super().trace()

    def _finder(self, tensor: Tensor) -> Finder:
        place = self._reach.places.get(id(tensor))
        return _itself(tensor) if place is None else _in_slot(place.slot)

    def _program(self) -> TracedProgram:
        forward = super()._program()
        freezes = any(event[1:] == ("_trainable",) for event in self._tracer.events)
        if freezes or self._outer_tensors.needs_python:
            raise Unrepeatable
        for tensor, is_tracked in self._outer_tensors.seen:
            source, check = sources.Computed(is_differentiated), checks.Identical(is_tracked)
            guard = Guard(self._place_of(tensor).slot, source, check, "what the tape watches")
            self._reach.guards.append(guard)
        graph, count = self._tracer.graph, len(self._tracer.graph.nodes)
        with (
            Planning(),
            changed(runner=self._tracer, recorders=()),
            changed(runner=_WithoutValues()),
        ):
            stages, gradients = self._trace_backward()
        self._tape.clear()
        if any(node.variables for node in graph.nodes[count:]):
            raise Unrepeatable
        unfused = self._unfused(count, gradients, forward.input_slots)
        outputs = graph.results + unfused.recompute.arguments
        return TapedProgram(
            forward.graph,
            forward.input_slots,
            forward.result,
            forward.stores,
            forward.recovery,
            passes=TwoPasses(replace(graph, results=outputs + gradients), len(outputs)),
            stages=stages,
            unfused=unfused,
        )

    def _stage_numbers(self) -> dict[int, int]:
        """For each differentiable result, the longest chain of other results that leads to it."""
        graph, tensors = self._tracer.graph, self.outputs.tensors
        places = [at for at, tensor in enumerate(tensors) if self._tape.tracks(tensor)]
        results, depths = {graph.results[at] for at in places}, dict[int | None, int]()
        for node in graph.nodes:
            depth = max((depths.get(x, 0) + (x in results) for x in node.inputs), default=0)
            depths.update(dict.fromkeys(node.outputs, depth))
        return {at: depths.get(graph.results[at], 0) for at in places}

    def _trace_backward(self) -> tuple[list[Stage], list[int]]:
        """The stages, and the values of all their gradients."""
        tracer, tensors, numbers = self._tracer, self.outputs.tensors, self._stage_numbers()
        late, stages, values = tracer.graph.late_arguments, list[Stage](), list[int]()
        inputs = {x: self._finder(x) for x, tracked in self._outer_tensors.seen if tracked}
        if len(set(numbers.values())) > _MOST_STAGES:
            raise Unrepeatable
        for number in sorted(set(numbers.values())):
            places = [at for at in numbers if numbers[at] == number]
            ends, first_upstream, first = [tensors[at] for at in places], len(late), len(values)
            seeds = [
                tracer.builder.new_argument(wrap(planned(y.shape, y.dtype)), late=True)
                for y in ends
            ]
            found = self._tape.backward(
                ends, seeds, list(inputs), True, stops_at_sources=True, finishes=False
            )
            flags = [flag_of(g) for g in found if g is not None]
            found = list(map(masked, found))
            if any(isinstance(gradient, Deferred) for gradient in found):
                raise Unrepeatable  # a plan would make a sparse gradient dense
            values += [tracer.value_of(IDENTITY(g)) for g in found + flags if g is not None]
            finders = [f for f, g in zip(inputs.values(), found, strict=True) if g is not None]
            shares = slice(first_upstream, len(late)), slice(first, len(values))
            flagged = [at for at, live in enumerate(flags) if live is not None]
            stages.append(Stage(places, finders, *shares, flagged))
            inputs |= {tensors[at]: _in_results(at) for at in places}
        return stages, values

    def _unfused(self, forward_count: int, gradients: list[int], input_slots: list[int]) -> Unfused:
        graph = self._tracer.graph
        forward, backward = graph.nodes[:forward_count], graph.nodes[forward_count:]
        # The values that cannot be recomputed, with how to find the tensor that tapes know each
        # by. A random draw has no such tensor.
        kept: dict[int, Finder | None] = {
            y: None for x in forward if x.op.on_host for y in x.outputs
        }
        kept |= {x.output: _itself(x.variables[0]) for x in forward if x.op is READ}
        kept |= {value: _in_results(at) for at, value in enumerate(graph.results)}
        kept |= dict(zip(graph.arguments, map(_in_slot, input_slots), strict=True))
        saved = saved_for(backward, gradients, {*kept, *(y for x in forward for y in x.outputs)})
        nodes = live_nodes(forward, saved, given=kept, effects=False)
        arguments = saved_for(nodes, saved, set(kept))
        return Unfused(
            [kept[x] or _in_results(len(graph.results) + at) for at, x in enumerate(arguments)],
            replace(graph, nodes=nodes, arguments=arguments, results=saved),
            BackwardPass(replace(graph, nodes=backward, arguments=saved, results=gradients)),
        )
