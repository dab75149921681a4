"""Tracing one call: running it watched, and deciding whether a replay would be the same."""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..autodiff.conditional import flag_of, value_of
from ..core.context import changed
from ..core.tensor import Tensor
from ..graph.graph import READ, Graph
from ..kernels.arrays.buffers import run_once
from . import checks, sources
from .bytecode import Use
from .guards import Guard, Guards
from .listener import Listener
from .outputs import Outputs, Unrepeatable
from .places import Call, Place
from .plans import without_collecting
from .reach import Reach
from .recovery import Recovery
from .tracer import Tracer
from .traces import Trace, TracedProgram
from .watcher import CodeWatcher

# Rough costs, from the benchmarks of an op's overhead and of the guards. They only have to tell
# a few guards from thousands, or from comparing a whole data set.
_GUARD_SECONDS, _BYTE_SECONDS, _SAVED_SECONDS_PER_OP = 2e-8, 5e-11, 1e-6
_NEGLIGIBLE_SECONDS = 5e-5
_MOST_GUARDS_OF_AN_EAGER_CALL = _NEGLIGIBLE_SECONDS / _GUARD_SECONDS


class Capture:
    """One watched call of a function. It has taken effect once, and gave `result`."""

    def __init__(self, call: Call, on_death: Callable[[Any], None], undoable: bool = False) -> None:
        self._reach, self._roots = Reach(call, on_death, undoable), dict[int, Place]()
        self._listener = Listener(self._reach)
        watcher = CodeWatcher(self._listener)
        self._tracer = Tracer(watcher)
        with changed(runner=self._tracer):
            # A collection would run other code, such as finalisers, in the middle of the call.
            watched = partial(watcher.call, call.function, call.args, call.kwargs)
            self.result = without_collecting(partial(run_once, watched))
        self._reach.close()
        self.outputs = Outputs(self._reach)

    @property
    def op_count(self) -> int:
        return len(self._tracer.graph.nodes)

    @property
    def was_first_use(self) -> bool:
        """Whether it made a Variable, which the next call will find there."""
        return "new variable" in self._tracer.events

    def trace(self) -> Trace:
        """The guards, with the program to replay or the reason why there is none."""
        reach = self._reach
        if reach.causes and len(reach.guards) > _MOST_GUARDS_OF_AN_EAGER_CALL:
            return Trace(self._argument_guards(), cause=reach.causes[0])
        if reach.is_too_large:
            return Trace(self._argument_guards())
        for field in list(reach.fields.values()):
            if Use.STORE in field.uses and field not in self.outputs.changed_fields:
                reach.guard_field(field)
        try:
            program = without_collecting(self._program)
            self._check_for_escapes()
        except Unrepeatable as error:
            return Trace(self._all_guards(), cause=str(error) or None)
        if not self._is_worth_checking(program.graph):
            return Trace(self._argument_guards())
        return Trace(self._all_guards(), program)

    def graph(self) -> Graph:
        """The ops that it ran. This raises if they depend on more than the function's inputs."""
        return self._program().graph

    def _argument_guards(self) -> Guards:
        call = self._reach.call
        return self._guards().first(min(self._reach.argument_guards, 9 + 2 * len(call.args)))

    def _guards(self) -> Guards:
        return Guards(self._reach.guards, self._reach.distinct)

    def _place_of(self, owner: Any) -> Place:
        """Where guards find an object. One that the walk did not reach is held weakly."""
        reach, roots = self._reach, self._roots
        if id(owner) not in reach.places and id(owner) not in roots:
            check = checks.SameTensorType(owner) if isinstance(owner, Tensor) else checks.Check()
            roots[id(owner)] = reach.add(None, reach.weak_root(owner), check, "a Variable")
        return reach.places.get(id(owner)) or roots[id(owner)]

    def _all_guards(self) -> Guards:
        """With guards for the Variables, modes and options that hotgrad's own code read."""
        reach, place_of = self._reach, self._place_of
        for node in self._tracer.graph.nodes:
            for variable in node.variables:
                place_of(variable)
        for (_, name), (reference, value) in self._tracer.live.items():
            if (owner := reference()) is not None:  # or it was made for this call alone
                source = (
                    sources.Trainable() if name == "_trainable" else sources.NamedAttribute(name)
                )
                path = f"{type(owner).__name__}.{name.strip('_')}"
                reach.guards.append(Guard(place_of(owner).slot, source, checks.Equal(value), path))
        return self._guards()

    def _program(self) -> TracedProgram:
        tracer, reach, graph = self._tracer, self._reach, self._tracer.graph
        for cause in (*tracer.causes, *reach.causes):
            raise Unrepeatable(cause)
        result, stores = self.outputs.recipe(self.result, "it returns"), self.outputs.stores()
        graph.results = [tracer.value_of(tensor) for tensor in self.outputs.tensors]
        inputs = self._inputs()
        graph.arguments = list(inputs)
        for value in inputs:
            del graph.constants[value]
        graph = graph.pruned()
        recovery = Recovery.of(graph, tracer, self._listener.handles_errors, bool(stores))
        returns_one_tensor = not stores and graph.results and self.result is self.outputs.tensors[0]
        slots = [place.slot for place in inputs.values()]
        return TracedProgram(graph, slots, None if returns_one_tensor else result, stores, recovery)

    def _inputs(self) -> dict[int, Place]:
        """The values that guards will find anew for each replay, with their places."""
        tracer, reach = self._tracer, self._reach
        read = self._sources_of_reads()
        inputs = {}
        for value, tensor in tracer.graph.constants.items():
            place = reach.places.get(id(tensor))
            if place is None:
                if tensor.id < tracer.first_id and value not in tracer.saved:
                    raise Unrepeatable("it takes a tensor from a place that cannot be watched")
            elif value in read and place.slot <= reach.argument_guards:
                raise Unrepeatable(_reads_values(read[value]))
            elif value in read:
                reach.guards[place.slot - 1].check = checks.Identical(tensor)
            else:
                inputs[value] = place
        return dict(sorted(inputs.items(), key=lambda pair: pair[1].slot))

    def _sources_of_reads(self) -> dict[int | None, str]:
        """The values behind those that Python read. This raises if one can change between calls."""
        read: dict[int | None, str] = {**self._tracer.reads}
        for node in reversed(self._tracer.graph.nodes) if read else ():
            for how in {read[value] for value in node.outputs if value in read}:
                if node.op is READ or (node.op.on_host and (node.op.can_fail or not node.inputs)):
                    raise Unrepeatable(_reads_values(how))
                read |= dict.fromkeys(node.inputs, how)
        return read

    def _check_for_escapes(self) -> None:
        """Raise if a tensor outlives the call somewhere that a replay would not store it."""
        if any(self._escaped()):
            gc.collect(0)  # it may be garbage in a cycle
        if any(self._escaped()):
            raise Unrepeatable("it keeps a tensor in a place that cannot be watched")

    def _escaped(self) -> Iterator[bool]:
        graph = self._tracer.graph
        known, tensors = set[int](), list(self.outputs.tensors)
        for tensor in tensors:
            known.add(id(tensor))
            for tangent in (tensor._tangents or {}).values():
                tensors += [
                    x for x in (value_of(tangent), flag_of(tangent)) if isinstance(x, Tensor)
                ]
        fresh = [y for x in graph.nodes if x.op is READ or x.op.on_host for y in x.outputs]
        varying = graph.dependents(graph.arguments + fresh)
        for value, reference in self._tracer.made.items():
            yield value in varying and reference() is not None and id(reference()) not in known

    def _is_worth_checking(self, graph: Graph) -> bool:
        # The plain call copies an array that it hands to an op, which takes as long as comparing.
        specs = (graph.specs[value] for value in graph.constants)
        copied = sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)
        cost = len(self._reach.guards) * _GUARD_SECONDS
        cost += max(self._reach.compared_bytes - copied, 0) * _BYTE_SECONDS
        return cost < _NEGLIGIBLE_SECONDS + len(self._tracer.graph.nodes) * _SAVED_SECONDS_PER_OP


def _reads_values(how: str) -> str:
    return (
        f"{how} reads a tensor's values. Choose with hotgrad.where instead of `if` or a mask, "
        "return the tensor and read it outside, or wrap NumPy code with hotgrad.register_op"
    )
