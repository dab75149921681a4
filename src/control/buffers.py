"""Buffers: carries of which each step reads and updates only a small part.

A step must cost what it touches, and not the whole buffer. So a plan changes a buffer where it
lies, and a gradient keeps what each step read of it, in place of a copy for each step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.dispatch import IDENTITY
from ..graph.graph import Graph, Node
from ..graph.rewriting import Rewriter, rewrite, rule
from ..ops.basic import RESHAPE
from ..ops.conversion import COPYING
from ..ops.nn.embedding import EMBEDDING
from ..ops.shape.indexing import GATHER, SCATTER_ADD
from ..ops.shape.slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT
from ..ops.shape.updates import SCATTER_SET, SET_SUBSCRIPT, UPDATES
from .staging import Body

_VIEWS = IDENTITY, RESHAPE
# No gradient rule of these reads the values of their first input.
_WRITES = SET_SUBSCRIPT, ADD_TO_SUBSCRIPT, SCATTER_SET, SCATTER_ADD
_READS = SUBSCRIPT, GATHER, EMBEDDING


def _size(graph: Graph, value: int) -> int:
    return math.prod(graph.specs[value].shape)


def _overwritten(node: Node) -> Iterator[tuple[int | None, int]]:
    """Pairs of an input and the output that can take its memory."""
    if node.op in UPDATES:
        yield node.inputs[0], node.output
    elif node.op.overwrites and node.op.label == "cond":
        for result, argument in updated_by(*node.subgraphs).items():
            yield node.inputs[1 + argument], node.outputs[result]
    elif node.op.overwrites and node.subgraphs:
        for at in updated_carries(node.subgraphs[0], node.attrs.info.carries):
            yield node.inputs[at], node.outputs[at]


def _versions(graph: Graph) -> tuple[dict[int | None, int], set[int]]:
    """The argument's index for each value that is a version of one, and the updated versions."""
    places: dict[int | None, int] = {value: at for at, value in enumerate(graph.arguments)}
    updated = set[int]()
    for node in graph.nodes:
        is_view = node.op in _VIEWS
        for old, new in [(node.inputs[0], node.output)] if is_view else _overwritten(node):
            if old in places:
                places[new] = places[old]
                updated.update([new] if old in updated or not is_view else [])
    return places, updated


def updated_by(*graphs: Graph) -> dict[int, int]:
    """Maps a result's index to an argument's, if each graph gives that one updated or as it is."""
    versions, found = list(map(_versions, graphs)), dict[int, int]()
    for at, values in enumerate(zip(*(graph.results for graph in graphs), strict=True)):
        pairs = list(zip(values, versions, strict=True))
        source, *others = {places.get(value) for value, (places, _) in pairs}
        if others or source is None or source in found.values():
            continue
        first = graphs[0]
        is_alike = first.specs[values[0]] == first.specs[first.arguments[source]]
        if is_alike and any(value in updated for value, (_, updated) in pairs):
            found[at] = source
    return found


def updated_carries(graph: Graph, carries: int) -> list[int]:
    return [at for at, source in updated_by(graph).items() if at == source < carries]


def reading_first(body: Body) -> Body:
    """Put off each update of an argument until it is needed, so that no old version is read later.

    The gradient then starts from that of the updates, and those of the reads are added in place.
    """
    if not (buffers := set(updated_by(body).values())):
        return body
    places, nodes, waiting = _versions(body)[0], list[Node](), list[Node]()
    for node in body.pruned().nodes:
        if node.op in UPDATES and places.get(node.inputs[0]) in buffers:
            waiting.append(node)
            continue
        due = max((at + 1 for at, x in enumerate(waiting) if x.output in node.inputs), default=0)
        nodes += [*waiting[:due], node]
        del waiting[:due]
    return replace(body, nodes=nodes + waiting)


def copying_views(graph: Body, buffers: Sequence[int]) -> Body:
    """Copy each slice of those arguments, since a view would stop an update from being in place."""
    places = _versions(graph)[0]

    @rule(SUBSCRIPT)
    def copy_view(rewriter: Rewriter, node: Node) -> Node | None:
        if places.get(node.inputs[0]) not in buffers:
            return None
        return Node.of(
            COPYING, node.outputs, rewriter.emit(SUBSCRIPT, *node.inputs, key=node.attrs.key)
        )

    return rewrite(graph, [copy_view])


class BufferUses(NamedTuple):
    versions: list[int]  # whose values no gradient needs
    reads: list[int]


def as_buffer(graph: Graph, argument: int) -> BufferUses | None:
    """None if the graph does anything else with that value, or reads much of it."""
    found = BufferUses([argument], [])
    for node in graph.nodes:
        if any(x in found.versions for x in node.inputs[1:]):
            return None
        if node.inputs and node.inputs[0] in found.versions:
            if node.op not in (*_VIEWS, *_WRITES, *_READS):
                return None
            (found.reads if node.op in _READS else found.versions).append(node.output)
    read = sum(_size(graph, value) for value in found.reads)
    return found if 2 * read < _size(graph, argument) else None
