"""From a graph of Dynamo's to a function that runs as much of it as it can on hotgrad."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx

from . import blocks, call_checks, changing_numbers, partition, segments
from .aten_nodes import Block, is_bookkeeping, name_of
from .aten_tracing import UntraceableError, in_aten_ops
from .modes import is_transforming, visit_under_modes
from .subgraph import Subgraph

Function = Callable[..., Any]
Note = Callable[[fx.Node, str | None], None]  # is told of each op, and why it stays in PyTorch
Segment = tuple[fx.Node, ...]


class Translated(NamedTuple):
    function: Function | None  # None if hotgrad takes none of the ops
    notes: list[tuple[fx.Node, str | None]]


def _ops_of(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.target, Block):
        for each in segments.calls_of(node.target.graph):
            yield from _ops_of(each)
    elif not is_bookkeeping(node):
        yield node


def translate_segment(module: fx.GraphModule, follows_a_cut: bool = False) -> Translated:
    """Raise UntraceableError if one of its calls turns out to do more than run ops."""
    traced = in_aten_ops(module)
    reasons = partition.reasons_to_stay(traced.graph)
    notes = [(op, reason) for node, reason in reasons.items() for op in _ops_of(node)]
    if not partition.takes_any_op(reasons):
        return Translated(None, notes)
    whole = partition.split(traced, partition.assign_parts(reasons), Subgraph)
    written = partition.written_inputs(traced.graph)
    function = call_checks.unless_inputs_overlap(module.forward, whole.forward, written)
    if follows_a_cut:
        function = call_checks.unless_surprised(module.forward, function)
    return Translated(function, notes)


def _translate_segments(
    graph: fx.Graph, staying: segments.Staying, floats: list[fx.Node]
) -> list[tuple[segments.Extract, Translated]]:
    """A call that turns out not to be traceable stays too, and cuts its segment in two."""
    done = dict[Segment, tuple[segments.Extract, Translated]]()
    first = next((node for node in segments.calls_of(graph) if node not in floats), None)

    def visit(node: fx.Node) -> None:
        if node in starts and (segment := starts[node]) not in done:
            extract = segments.extract(segment)
            try:
                done[segment] = extract, translate_segment(extract.module, node is not first)
            except UntraceableError as error:
                staying.update({x: str(error) for x in segment if x.name == error.name})

    while True:
        starts = {segment[0]: segment for segment in segments.segments_of(graph, staying)}
        count = len(staying)
        visit_under_modes(graph.nodes, visit)
        if len(staying) == count:
            return [done[segment] for segment in starts.values()]


def _translate(module: fx.GraphModule, note: Note) -> Function:
    module = segments.copy_of(module)
    graph = module.graph
    blocks.take_insides(graph, lambda body: translate(body, note))
    floats = changing_numbers.read_floats_first(graph)
    staying = segments.unknown_calls(graph) | segments.before_unseen_changes(graph)
    staying |= dict.fromkeys(floats, "")
    for extract, (function, notes) in _translate_segments(graph, staying, floats):
        if function:
            extract.replace_with(function)
        for node, reason in notes:
            note(node, reason)
    for node, reason in staying.items():
        if node not in floats and name_of(node) != "getitem":
            note(node, reason)
    module.recompile()
    return module.forward


def translate(module: fx.GraphModule, note: Note) -> Function:
    reason = "it runs under vmap or another transform"
    if not is_transforming():
        try:
            return _translate(module, note)
        except Exception as error:  # whatever the cause, PyTorch can run the graph
            reason = f"its graph could not be translated ({error!r})"
            warnings.warn(f"hotgrad left a model to PyTorch: {reason}", RuntimeWarning, 2)
    for node in segments.calls_of(module.graph):
        note(node, reason)
    return module.forward
