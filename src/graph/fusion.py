"""Passes that join neighbouring ops into fewer, for every back end. They leave dead work behind."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..core.device import CPU
from ..core.dispatch import ASTYPE
from ..core.typing import TensorSpec
from ..kernels.arrays.array import is_bfloat16
from ..ops.basic import ADD, CONCAT
from ..ops.linalg.matrix_products import BIAS_ADD, LINEAR, MATMUL, PRODUCT
from ..ops.nn.activations import RELU, RELU_GRAD
from ..ops.nn.convolution import CONVOLVE
from ..ops.nn.pooling import MAX_POOL, UNPOOL
from .graph import Graph, Node

# A product of at most this depth spends much of its time on reading and writing the sum.
_SHALLOW = 48
# Stacking stops at this depth, where the tile is near its full rate. More would hold more memory.
_STACKED_DEPTH = 256


def rectify_after_pooling(graph: Graph) -> Graph:
    """Relu's gradient needs only the elements that pooling chose, so take it before unpooling."""
    pools: dict[int | None, Node] = {}  # by the choices that they give
    unpools: dict[int | None, Node] = {}
    specs, nodes = list(graph.specs), []
    for node in graph.nodes:
        if node.op is MAX_POOL:
            _, chosen = node.outputs
            pools[chosen] = node
        elif node.op is UNPOOL:
            unpools[node.output] = node
        elif node.op is RELU_GRAD and (unpool := unpools.get(node.operands.g)):
            pool = pools.get(unpool.operands.chosen)
            if pool and pool.operands.x == node.operands.out:
                rectified = len(specs)
                specs.append(specs[pool.output])
                nodes.append(Node.of(RELU_GRAD, (rectified,), g=unpool.operands.g, out=pool.output))
                node = unpool.changed(node.outputs, g=rectified)
        nodes.append(node)
    return replace(graph, nodes=nodes, specs=specs)


def _as_product(graph: Graph, node: Node) -> Node:
    if node.op is MATMUL:
        return Node.of(
            PRODUCT,
            node.outputs,
            a=node.operands.a,
            b=node.operands.b,
            autocast=node.attrs.autocast,
            dtype=graph.specs[node.output].dtype,
        )
    if node.op is LINEAR:
        x, weight, bias = node.inputs
        return Node.of(
            PRODUCT,
            node.outputs,
            a=x,
            b=weight,
            addend=bias,
            transpose_b=True,
            autocast=node.attrs.autocast,
            dtype=graph.specs[node.output].dtype,
        )
    return node


def _absorbed(graph: Graph, maker: Node, node: Node) -> Node | None:
    """One node that does both, where `maker` gives one of the inputs of `node`."""
    shape, dtype = graph.specs[node.output]
    if node.op is ASTYPE:
        rounds = is_bfloat16(dtype) and graph.specs[maker.output].dtype == "float32"
        makes = graph.devices.get(node.output, CPU)._dtypes(maker.op).makes
        return maker.changed(node.outputs, dtype=dtype) if rounds and "bfloat16" in makes else None
    if shape != graph.specs[maker.output].shape or maker.attrs.relu:
        return None
    if maker.op is PRODUCT and (maker.operands.mask is not None or maker.attrs.by_columns):
        return None
    if node.op is RELU:
        return maker.changed(node.outputs, relu=True)
    if maker.op is not PRODUCT:
        return None
    if node.op is RELU_GRAD:
        gates_it = node.operands.g == maker.output
        return maker.changed(node.outputs, mask=node.operands.out) if gates_it else None
    adds = node.op is ADD or (node.operands.x == maker.output and node.attrs.axis == len(shape) - 1)
    if adds and maker.operands.addend is None:
        (other,) = (value for value in node.inputs if value != maker.output)
        return maker.changed(node.outputs, addend=other)
    return None


def fuse_into_products(graph: Graph) -> Graph:
    """Do a bias, a sum, relu, its gradient or rounding while a product's tile is in registers."""
    uses = graph.use_counts()
    makers: dict[int | None, Node] = {}
    nodes = []
    for node in [_as_product(graph, each) for each in graph.nodes]:
        if node.op in (ADD, ASTYPE, BIAS_ADD, RELU, RELU_GRAD):
            for value in node.inputs:
                maker = makers.get(value) if uses[value] == 1 else None
                if maker and (fused := _absorbed(graph, maker, node)):
                    node = fused
                    break
        if node.op is PRODUCT or node.op is CONVOLVE:
            makers[node.output] = node
        nodes.append(node)
    return replace(graph, nodes=nodes)


class _Run(NamedTuple):
    """Products that each add to the one before, and the sum of their depths."""

    products: tuple[Node, ...] = ()
    depth: int = 0


def _shallow_depth(graph: Graph, node: Node) -> int:
    """The depth of a shallow `addend + a.T @ b` on matrices, and 0 for any other node."""
    if node.op is not PRODUCT or graph.touches_bfloat16(node):
        return 0
    attrs, operands = node.attrs, node.operands
    if not attrs.transpose_a or attrs.transpose_b or attrs.by_columns or attrs.relu:
        return 0
    shapes = [graph.specs[value].shape for value in (operands.a, operands.b, node.output)]
    if operands.mask is not None or any(len(shape) != 2 for shape in shapes):
        return 0
    depth, _ = shapes[0]
    return depth if depth <= _SHALLOW else 0


def stack_shallow_products(graph: Graph) -> Graph:
    """Turn `a.T @ b + c.T @ d + ...`, a recurrent weight's gradient, into a few deeper products."""
    specs, uses = list(graph.specs), graph.use_counts()
    runs: dict[int | None, _Run] = {}  # by the value that they give
    for node in graph.nodes:
        if depth := _shallow_depth(graph, node):
            addend = node.operands.addend
            joins = uses[addend] == 1 and addend in runs and runs[addend].depth < _STACKED_DEPTH
            run = runs.pop(addend) if joins else _Run()
            runs[node.output] = _Run((*run.products, node), run.depth + depth)
    nodes = []
    for node in graph.nodes:
        run = runs.get(node.output, _Run()) if node.op is PRODUCT else _Run()
        if len(run.products) > 2:
            stacked, (shape, dtype) = {}, specs[node.output]
            for side, width in zip("ab", shape, strict=True):
                stacked[side] = len(specs)
                specs.append(TensorSpec((run.depth, width), dtype))
                parts = tuple(getattr(each.operands, side) for each in run.products)
                along_depth = CONCAT.attribute_values((), {"axis": 0})
                nodes.append(Node(CONCAT, parts, along_depth, (stacked[side],)))
            autocast = all(each.attrs.autocast for each in run.products)
            node = node.changed(
                addend=run.products[0].operands.addend, autocast=autocast, **stacked
            )
        nodes.append(node)
    return replace(graph, nodes=nodes, specs=specs)
