"""Folding what follows a convolution into it: a batch norm in eval mode, a residual, and relu."""

from __future__ import annotations

from dataclasses import replace

from ..ops.basic import ADD
from ..ops.nn.activations import RELU
from ..ops.nn.convolution import CONVOLVE, FOLD_NORM, FUSED_CONVOLVE
from ..ops.nn.normalization import BATCH_NORM
from .graph import Graph, Node


def fuse_into_convolutions(graph: Graph) -> Graph:
    """It applies where nothing else reads the convolution's own result, as in inference."""
    uses, specs = graph.use_counts(), list(graph.specs)
    makers: dict[int | None, Node] = {}  # the convolutions whose result has one use
    nodes = []

    def folded(maker: Node, norm: Node) -> Node:
        given, scale, shift = norm.operands, len(specs), len(specs) + 1
        specs.extend([specs[given.center]] * 2)
        statistics = {
            name: getattr(given, name) for name in ("center", "variance", "weight", "bias")
        }
        nodes.append(
            Node.of(
                FOLD_NORM,
                (scale, shift),
                offset=maker.operands.bias,
                eps=norm.attrs.eps,
                **statistics,
            )
        )
        named = maker.operands._asdict() | maker.attrs._asdict() | {"scale": scale, "bias": shift}
        return Node.of(FUSED_CONVOLVE, norm.outputs, **named)

    for node in graph.nodes:
        if node.op is BATCH_NORM and node.operands.own is None:
            if (maker := makers.get(node.operands.x)) and maker.op is CONVOLVE:
                node = folded(maker, node)
        elif node.op is RELU:
            if (maker := makers.get(node.operands.x)) and maker.op is FUSED_CONVOLVE:
                node = maker.changed(node.outputs, relu=True)
        elif node.op is ADD and specs[node.operands.a] == specs[node.operands.b]:
            for own, other in (node.inputs, reversed(node.inputs)):
                maker = makers.get(own)
                if maker and maker.op is FUSED_CONVOLVE and maker.operands.addend is None:
                    node = maker.changed(node.outputs, addend=other)
                    break
        if node.op in (CONVOLVE, FUSED_CONVOLVE) and uses[node.output] == 1 and not node.attrs.relu:
            makers[node.output] = node
        nodes.append(node)
    return replace(graph, nodes=nodes, specs=specs)
