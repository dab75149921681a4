"""Recognising rotary positions that are written in simple ops, and their gradient.

`concat([a * cos - b * sin, b * cos + a * sin])`, where a and b are the halves of one tensor, is six
passes over short strided rows and two copies. The rope kernel gives the same bits in one pass.
"""

import itertools
from typing import NamedTuple

from ..ops.basic import ADD, CONCAT, MULTIPLY, NEGATIVE, SPLIT, SUBTRACT
from ..ops.nn.rotary import ROPE
from .graph import Node
from .rewriting import Rewriter, rule


class _Term(NamedTuple):
    """`half * table`, or its negative."""

    is_negative: bool
    half: int | None
    table: int | None


def _readings(graph: Rewriter, value: int | None, is_negative: bool) -> list[_Term]:
    """Each way to read a value as a term."""
    if not (product := graph.private_producer(value, MULTIPLY)):
        return []
    terms = []
    for half, table in (product.inputs, product.inputs[::-1]):
        if negation := graph.producer(half, NEGATIVE):
            terms.append(_Term(not is_negative, negation.operands.x, table))
        else:
            terms.append(_Term(is_negative, half, table))
    return terms


def _sums(graph: Rewriter, value: int | None) -> list[tuple[_Term, _Term]]:
    """Each way to read a value as the sum of two terms."""
    if not (total := graph.private_producer(value, ADD, SUBTRACT)):
        return []
    left, right = total.inputs
    terms = _readings(graph, left, False), _readings(graph, right, total.op is SUBTRACT)
    return [*itertools.product(*terms), *itertools.product(*terms[::-1])]


@rule(CONCAT)
def fuse_rotation(graph: Rewriter, node: Node) -> Node | None:
    spec, last = graph.specs[node.output], node.attrs.axis
    if len(node.inputs) != 2 or node.output in graph.devices or last != len(spec.shape) - 1:
        return None
    first, second = (_sums(graph, part) for part in node.inputs)
    for (a_cos, b_sin), others in itertools.product(first, second):
        (_, a, cos), (is_forwards, b, sin) = a_cos, b_sin
        split = graph.producer(a, SPLIT)
        if (
            split
            and (split.outputs, split.attrs.axis) == ((a, b), last)
            and graph.specs[split.operands.x] == spec
            and not a_cos.is_negative
            and others == ((False, b, cos), (not is_forwards, a, sin))
            and all(2 * sum(graph.shape(x)[-1:]) == spec.shape[-1] for x in (a, cos, sin))
            and spec.dtype in ("float32", "float64")
        ):
            sin = sin if is_forwards else graph.emit(NEGATIVE, sin)
            return Node.of(ROPE, node.outputs, split.operands.x, cos, sin, interleaved=False)
    return None
