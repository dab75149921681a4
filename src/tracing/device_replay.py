"""Replaying a graph that uses devices. A device may take all its ops in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from ..core.context import changed
from ..core.device import CPU, Device
from ..core.dispatch import COPY, peek
from ..core.execution import went_through_host
from ..core.placement import rebind
from ..core.tensor import Tensor, Variable, wrap
from ..graph.graph import READ, Graph, Node
from ..graph.interpreter import interpret
from ..graph.passes import simplify
from ..graph.rewriting import Rewriter, rewrite, rule
from ..kernels.arrays.array import Array, scalar
from .plans import PlannedGraph

_Replay = Callable[[list[Tensor]], list[Tensor]]  # from a graph's arguments to its results


@dataclass(eq=False)
class DeviceGraph:
    """The ops of a graph that run on one device. It has stand-ins in place of the Variables."""

    graph: Graph
    stand_ins: list[Variable]
    written: list[int]  # the places of the Variables that it changes

    @contextmanager
    def holding(self, arrays: list[Array]) -> Iterator[None]:
        """Move the arrays into the stand-ins, and what those hold afterwards back into the list."""
        for stand_in in reversed(self.stand_ins):
            rebind(stand_in, arrays.pop())
        try:
            yield
        finally:
            for stand_in in self.stand_ins:
                arrays.append(peek(stand_in))
                rebind(stand_in, scalar(0, bool))

    def without_devices(self) -> tuple[DeviceGraph, list[Tensor]]:
        """The same ops for the CPU, and the constants that follow their arguments."""
        nodes = [
            node._replace(op=node.attrs.op, attr_values=node.attrs.attrs)
            if node.op.handles_devices
            else node
            for node in self.graph.nodes
        ]
        arguments = [*self.graph.arguments, *self.graph.constants]
        graph = replace(self.graph, nodes=nodes, arguments=arguments, constants={}, devices={})
        return DeviceGraph(graph, self.stand_ins, self.written), list(self.graph.constants.values())

    @cached_property
    def _planned(self) -> PlannedGraph:
        return PlannedGraph(simplify(self.graph))

    def run_on_cpu(self, variables: list[Array], arguments: list[Tensor]) -> list[Array]:
        with self.holding(variables):
            return list(map(peek, self._planned(arguments)))


def _is_on(device: Device, graph: Graph, node: Node) -> bool:
    if node.op.handles_devices:
        return not node.inputs and getattr(node.attrs, "device", None) is device
    if node.variables and not node.inputs:
        return graph.devices.get(node.outputs[0]) is device
    return any(graph.devices.get(value) is device for value in node.inputs if value is not None)


class SplitReplay:
    """Runs the rest of the graph op by op, and then the device's share in one call."""

    def __init__(
        self, graph: Graph, device: Device, inside: list[Node], outside: list[Node]
    ) -> None:
        constants = dict(graph.constants)
        for node in outside:
            if node.op is COPY and node.inputs[0] in graph.constants:
                constants[node.outputs[0]] = COPY(constants[node.inputs[0]], node.attrs.device)
        outside = [x for x in outside if not (x.op is COPY and x.outputs[0] in constants)]
        made = {value for node in inside for value in node.outputs}
        taken = dict.fromkeys(x for node in inside for x in node.inputs if x is not None)
        crossing = [value for value in taken if value not in made and value not in constants]
        self._variables = list({v.id: v for node in inside for v in node.variables}.values())
        stand_ins = {v.id: Variable(wrap(scalar(0, bool))) for v in self._variables}
        changing = {v.id for node in inside if node.op is not READ for v in node.variables}
        share = replace(
            graph,
            nodes=[
                x._replace(variables=tuple(stand_ins[v.id] for v in x.variables)) for x in inside
            ],
            arguments=crossing,
            constants={value: constants[value] for value in taken if value in constants},
            results=[value for value in graph.results if value in made],
        )
        written = [place for place, key in enumerate(stand_ins) if key in changing]
        self.replayer = device._replayer(DeviceGraph(share, list(stand_ins.values()), written))
        if device._replays_host_arguments:
            sources = {
                node.output: node.operands.x
                for node in outside
                if node.op is COPY and node.attrs.device is device
            }
            crossing = [sources.get(value, value) for value in crossing]
        others = [value for value in graph.results if value not in made]
        rest = replace(graph, nodes=outside, constants=constants, results=crossing + others)
        self._rest = rest.pruned()
        self._is_whole = not (self._rest.nodes or others) and set(crossing) <= set(graph.arguments)
        self._places = [graph.arguments.index(x) for x in crossing] if self._is_whole else []
        self._count, self._from_device = len(crossing), [value in made for value in graph.results]

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        if self._is_whole:
            return self.replayer(self._variables, [arguments[at] for at in self._places])
        values = interpret(self._rest, arguments)
        inner = iter(self.replayer(self._variables, values[: self._count]))
        outer = iter(values[self._count :])
        return [next(inner if from_device else outer) for from_device in self._from_device]


def _with_each_copy_once(graph: Graph) -> Graph:
    """Each op copies its own operands between devices, so a tensor may be copied many times."""
    first: dict[tuple[int | None, Device], int] = {}

    @rule(COPY)
    def skip_round_trip(rewriter: Rewriter, node: Node) -> int | None:
        there = rewriter.producer(node.operands.x, COPY)
        is_back = there and graph.devices.get(there.operands.x, CPU) is node.attrs.device
        return there.inputs[0] if there and is_back and node.output not in graph.results else None

    @rule(COPY)
    def reuse_first_copy(_: Rewriter, node: Node) -> int | None:
        earlier = first.setdefault((node.inputs[0], node.attrs.device), node.output)
        return None if earlier == node.output or node.output in graph.results else earlier

    return rewrite(graph, [skip_round_trip], [reuse_first_copy]).pruned()


def _with_bodies(node: Node) -> Iterator[Node]:
    yield node
    for body in node.subgraphs:
        for inner in body.nodes:
            yield from _with_bodies(inner)


def _needs_host(device: Device, node: Node) -> bool:
    ops = (x.op for x in _with_bodies(node) if not x.subgraphs)
    return any(went_through_host(device, op) or (op.on_host and op.can_fail) for op in ops)


def _with_late_downloads(graph: Graph) -> Iterator[Node]:
    """The nodes, with each copy to the CPU put off until it is needed."""
    waiting: dict[int | None, Node] = {}
    for node in graph.nodes:
        yield from [waiting.pop(value) for value in node.inputs if value in waiting]
        if node.op is COPY and node.attrs.device is CPU:
            waiting[node.output] = node
        else:
            yield node
    yield from waiting.values()


class _Part(NamedTuple):
    """Consecutive nodes, of which those `outside` the device's share can run first."""

    inside: list[Node]
    outside: list[Node]


def _parts_of(graph: Graph, device: Device) -> list[_Part]:
    """A part ends where the host needs one of its results.

    It also ends before a condition whose reading may raise, if it has changed a Variable, since a
    share's changes take effect at its end.
    """
    parts, made, has_changed, may_fail = [_Part([], [])], set[int | None](), False, False
    for node in _with_late_downloads(graph):
        is_on, within = _is_on(device, graph, node), list(_with_bodies(node))
        is_inside = is_on and not _needs_host(device, node)
        may_fail |= is_on and any(x.op.can_fail for x in within)
        if is_inside:
            reads = any(x.op.label in ("while_loop", "cond") for x in within)
            ends = reads and has_changed and may_fail
        else:
            ends = not made.isdisjoint(node.inputs) or (is_on and bool(parts[-1].inside))
        if ends:
            parts.append(_Part([], []))
            made, has_changed = set(), False
        (parts[-1].inside if is_inside else parts[-1].outside).append(node)
        if is_inside:
            made.update(node.outputs)
            has_changed |= bool(node.variables) and node.op is not READ
    return parts


class _ReplayInParts:
    def __init__(self, graph: Graph, device: Device, parts: list[_Part]) -> None:
        self._graph, needed = graph, set(graph.results)
        self._steps: list[tuple[Graph, _Replay, set[int]]] = []  # with the values that outlive each
        for inside, outside in reversed(parts):
            nodes = outside + inside
            made = {value for node in nodes for value in node.outputs}
            taken = {x for node in nodes for x in node.inputs if x is not None} - made
            arguments, results = sorted(taken - graph.constants.keys()), sorted(made & needed)
            part = replace(graph, nodes=nodes, arguments=arguments, results=results)
            replay = (
                SplitReplay(part, device, inside, outside) if inside else partial(interpret, part)
            )
            self._steps.insert(0, (part, replay, needed))
            needed = needed - made | taken

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        values = dict(zip(self._graph.arguments, arguments, strict=True)) | self._graph.constants
        for part, replay, needed in self._steps:
            made = replay([values[value] for value in part.arguments])
            values.update(zip(part.results, made, strict=True))
            values = {value: values[value] for value in needed}
        return [values[value] for value in self._graph.results]


def replay_across_devices(graph: Graph) -> _Replay:
    device, *others = dict.fromkeys(graph.devices.values())
    if others or not device._replays:
        return partial(interpret, graph)
    graph = _with_each_copy_once(graph)
    parts = _parts_of(graph, device)
    is_whole = len(parts) == 1 and not any(_is_on(device, graph, x) for x in parts[0].outside)
    if not (is_whole or device._replays_loops):
        return partial(interpret, graph)
    with changed(recorders=(), runner=None, device=None):
        if is_whole:
            return SplitReplay(graph, device, *parts[0])
        return _ReplayInParts(graph, device, parts)
