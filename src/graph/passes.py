"""Passes that simplify a graph. Each takes time linear in its size, and gives a new graph."""

from __future__ import annotations

import math
from dataclasses import replace

from ..core.context import changed
from ..core.dispatch import IDENTITY, apply
from .convolution_fusion import fuse_into_convolutions
from .fusion import fuse_into_products, rectify_after_pooling, stack_shallow_products
from .graph import Graph
from .linear_losses import fuse_linear_losses
from .lookup_products import multiply_tables
from .norm_fusion import fuse_into_norms, fuse_norm_gradients
from .variable_updates import update_variables_in_place

# A larger constant would hold its memory for good, where an intermediate shares the arena's.
LARGEST_FOLDED = 1 << 14


def simplify(graph: Graph) -> Graph:
    graph = fold_constants(drop_dead_work(graph).with_subgraphs(simplify))
    graph = drop_dead_work(fuse_into_convolutions(drop_dead_work(graph)))
    graph = fuse_linear_losses(graph)
    graph = fuse_into_products(drop_dead_work(rectify_after_pooling(graph)))
    graph = multiply_tables(drop_dead_work(graph))
    graph = fuse_into_norms(drop_dead_work(fuse_norm_gradients(drop_dead_work(graph))))
    graph = drop_dead_work(stack_shallow_products(drop_dead_work(graph)))
    return drop_dead_work(update_variables_in_place(graph))


def drop_dead_work(graph: Graph) -> Graph:
    """Keep what leads to a result or to a Variable, and whatever can raise."""
    wanted: set[int | None] = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs) or node.has_effect:
            wanted.update(node.inputs)
            kept.append(node)
    constants = {value: tensor for value, tensor in graph.constants.items() if value in wanted}
    return replace(graph, nodes=kept[::-1], constants=constants)


def fold_constants(graph: Graph) -> Graph:
    """Run now the small ops whose inputs are all constants, and pass over identities."""
    constants, kept = dict(graph.constants), []
    same: dict[int | None, int] = {}
    with changed(recorders=(), runner=None, device=None):
        for node in graph.nodes:
            if same and not same.keys().isdisjoint(node.inputs):
                node = node._replace(inputs=tuple([same.get(x, x) for x in node.inputs]))
            op, inputs, attrs, outputs, variables = node
            if op is IDENTITY and inputs[0] is not None:
                same[outputs[0]] = inputs[0]
            elif (
                not (variables or op.on_host or node.subgraphs)
                and all(x is None or x in constants for x in inputs)
                and all(math.prod(graph.specs[y].shape) <= LARGEST_FOLDED for y in outputs)
            ):
                made = apply(op, tuple(x if x is None else constants[x] for x in inputs), attrs)
                constants.update(
                    zip(outputs, made if type(made) is tuple else (made,), strict=True)
                )
            else:
                kept.append(node)
    results = [same.get(value, value) for value in graph.results]
    return replace(graph, nodes=kept, constants=constants, results=results)
