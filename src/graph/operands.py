"""Which operands of an op may be bfloat16 in a plan, and how its launcher is told of them."""

from functools import cache

import numpy as np

from ..core.device import Device
from ..core.dispatch import Op
from ..core.op import Activations
from ..core.typing import Attributes, DType
from ..kernels.arrays.array import BFLOAT16_BITS
from ..kernels.launchers.elementwise import Formula
from ..ops.basic import ADD, BROADCAST, CONCAT, PERMUTE, RESHAPE, SPLIT, SUBTRACT
from ..ops.nn.convolution import CHANNELS_LAST
from ..ops.shape.slicing import SUBSCRIPT
from .graph import Graph, Node

SUMS = ADD, SUBTRACT
_MOVES = RESHAPE, PERMUTE, BROADCAST, SUBSCRIPT, SPLIT, CONCAT, CHANNELS_LAST
# Every formula can mix the two dtypes, but only these are safe at 8 bits. The gradients of sigmoid
# and tanh are not, since they subtract the rounded result from one.
_ACTIVATIONS = "relu relu6 leaky_relu silu elu hardswish mish gelu gelu_tanh glu".split()
_FORMULAS = {
    *"add subtract negative multiply sigmoid tanh".split(),
    *_ACTIVATIONS,
    *[f"{name}_grad" for name in _ACTIVATIONS],
}
_FLOAT32 = np.dtype(np.float32)


def only_moves(op: Op) -> bool:
    """Whether its results are elements of its inputs, and so have their dtype."""
    return op in _MOVES


@cache
def _of_formula(inputs: tuple[str, ...]) -> Activations:
    return Activations(inputs, {"dtype": [0]}, (), None)


def activations_of(op: Op, device: Device) -> Activations | None:
    """What the op declares, or else what holds for its whole family."""
    if only_moves(op):
        return Activations(op.inputs, {}, (), None)
    if (declared := device._dtypes(op).activations) or type(op.cpu) is not Formula:
        return declared
    return _of_formula(op.inputs) if op.cpu.formula in _FORMULAS else None


def with_result_dtypes(graph: Graph, node: Node) -> tuple[Attributes, dict[str, DType]]:
    """The attributes and keywords for the launcher of a node that has a bfloat16 operand."""
    declared = activations_of(node.op, graph.target)
    assert declared is not None
    keywords = {
        name: BFLOAT16_BITS if node.outputs[places[0]] in graph.in_bfloat16 else _FLOAT32
        for name, places in declared.makes.items()
        if places[0] < len(node.outputs)
    }
    named = zip(node.op.attributes, node.attr_values, strict=True)
    return tuple([keywords.pop(name, value) for name, value in named]), keywords
