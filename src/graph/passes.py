"""Passes that simplify a graph. Each takes time linear in its size, and gives a new graph."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from ..core.context import changed
from ..core.dispatch import apply
from ..ops.activations import RELU, RELU_GRAD
from ..ops.basic import ADD, CONCAT, IDENTITY
from ..ops.images import CONVOLVE, MAX_POOL, UNPOOL
from ..ops.matrix_products import BIAS_ADD, LINEAR, MATMUL, PRODUCT
from .graph import Graph, Node

# A larger constant would hold its memory for good, where an intermediate shares the arena's.
LARGEST_FOLDED = 1 << 14
# A product this shallow spends much of its time on reading and writing the sum.
SHALLOW, STACKED_DEPTH = 48, 256


def simplify(graph: Graph) -> Graph:
    graph = fold_constants(drop_dead_work(graph))
    graph = fuse_into_products(drop_dead_work(rectify_after_pooling(graph)))
    return drop_dead_work(stack_shallow_products(drop_dead_work(graph)))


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
                not (variables or op.on_host)
                and all(x is None or x in constants for x in inputs)
                and all(math.prod(graph.specs[y][0]) <= LARGEST_FOLDED for y in outputs)
            ):
                made = apply(op, tuple(x if x is None else constants[x] for x in inputs), attrs)
                constants.update(
                    zip(outputs, made if type(made) is tuple else (made,), strict=True)
                )
            else:
                kept.append(node)
    results = [same.get(value, value) for value in graph.results]
    return replace(graph, nodes=kept, constants=constants, results=results)


def rectify_after_pooling(graph: Graph) -> Graph:
    """Relu's gradient needs only the elements that pooling chose, so take it before unpooling."""
    makers: dict[int | None, Node] = {}
    specs, nodes = list(graph.specs), []
    for node in graph.nodes:
        if node.op is MAX_POOL or node.op is UNPOOL:
            makers[node.outputs[-1]] = node
        elif node.op is RELU_GRAD and (unpool := makers.get(node.inputs[0])):
            upstream, chosen = unpool.inputs
            if (
                (pool := makers.get(chosen))
                and pool.op is MAX_POOL
                and pool.inputs[0] == node.inputs[1]
            ):
                specs.append(specs[pool.outputs[0]])
                nodes.append(Node(RELU_GRAD, (upstream, pool.outputs[0]), (), (len(specs) - 1,)))
                node = Node(UNPOOL, (len(specs) - 1, chosen), unpool.attrs, node.outputs)
        nodes.append(node)
    return replace(graph, nodes=nodes, specs=specs)


def _uses(graph: Graph) -> Counter[int | None]:
    return Counter([value for node in graph.nodes for value in node.inputs] + [*graph.results])


def _as_product(node: Node) -> Node:
    if node.op is MATMUL:
        return Node(PRODUCT, (None, *node.inputs, None), (False,) * 4, node.outputs)
    if node.op is LINEAR:
        x, weight, bias = node.inputs
        return Node(PRODUCT, (bias, x, weight, None), (False, True, False, False), node.outputs)
    return node


def _absorbed(graph: Graph, maker: Node, node: Node, place: int) -> Node | None:
    """One node that does both, where `maker` gives input `place` of `node`."""
    shape = graph.specs[node.outputs[0]][0]
    if shape != graph.specs[maker.outputs[0]][0] or maker.attrs[-1]:
        return None
    if maker.op is CONVOLVE:
        rectified = maker._replace(attrs=(*maker.attrs[:-1], True), outputs=node.outputs)
        return rectified if node.op is RELU else None
    addend, a, b, mask = maker.inputs
    if mask is not None or maker.attrs[2]:
        return None
    if node.op is RELU:
        return Node(PRODUCT, maker.inputs, (*maker.attrs[:-1], True), node.outputs)
    if node.op is RELU_GRAD and place == 0:
        return Node(PRODUCT, (addend, a, b, node.inputs[1]), maker.attrs, node.outputs)
    adds = node.op is ADD or (
        node.op is BIAS_ADD and place == 0 and node.attrs[0] == len(shape) - 1
    )
    if adds and addend is None:
        return Node(PRODUCT, (node.inputs[1 - place], a, b, None), maker.attrs, node.outputs)
    return None


def fuse_into_products(graph: Graph) -> Graph:
    """Do a bias, a sum, relu or its gradient while a product's tile is in registers."""
    uses = _uses(graph)
    makers: dict[int | None, Node] = {}
    nodes = []
    for node in map(_as_product, graph.nodes):
        if node.op in (ADD, BIAS_ADD, RELU, RELU_GRAD):
            for place, value in enumerate(node.inputs):
                maker = makers.get(value) if uses[value] == 1 else None
                if maker and (fused := _absorbed(graph, maker, node, place)):
                    node = fused  # the maker is dead work now
                    break
        if node.op is PRODUCT or node.op is CONVOLVE:
            makers[node.outputs[0]] = node
        nodes.append(node)
    return replace(graph, nodes=nodes)


def stack_shallow_products(graph: Graph) -> Graph:
    """Turn `a.T @ b + c.T @ d + ...`, a recurrent weight's gradient, into a few deeper products."""
    specs, uses = list(graph.specs), _uses(graph)
    runs: dict[int | None, tuple[list[Node], int]] = {}  # and their depths, by what they give
    for node in graph.nodes:
        if node.op is PRODUCT and node.attrs == (True, False, False, False):
            addend, a, b, mask = node.inputs
            left, right = (specs[value][0] for value in (a, b) if value is not None)
            flat = len(left) == len(right) == len(specs[node.outputs[0]][0]) == 2
            if flat and 0 < left[0] <= SHALLOW and mask is None:
                joins = uses[addend] == 1 and addend in runs and runs[addend][1] < STACKED_DEPTH
                run, depth = runs.pop(addend) if joins else ([], 0)
                runs[node.outputs[0]] = [*run, node], depth + left[0]
    nodes = []
    for node in graph.nodes:
        run, depth = runs.get(node.outputs[0], ([], 0)) if node.op is PRODUCT else ([], 0)
        if len(run) > 2:
            for place, width in enumerate(specs[node.outputs[0]][0], start=1):
                parts = tuple(each.inputs[place] for each in run)
                nodes.append(Node(CONCAT, parts, (0,), (len(specs),)))
                specs.append(((depth, width), specs[node.outputs[0]][1]))
            node = node._replace(inputs=(run[0].inputs[0], len(specs) - 2, len(specs) - 1, None))
        nodes.append(node)
    return replace(graph, nodes=nodes, specs=specs)
