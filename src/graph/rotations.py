"""Recognising rotary positions that are written in simple ops, and their gradient.

With a and b the halves of x, they are written as `concat([a * cos - b * sin, b * cos + a * sin])`
or as `x * cos + concat([-b, a]) * sin`. Either takes several passes over short strided rows, and
two copies. The rope kernel gives the same values in one pass.
"""

import itertools
from typing import NamedTuple

from ..core.typing import Sizes
from ..kernels.arrays.planning import planned
from ..kernels.launchers.views import split, subscript
from ..ops.basic import ADD, CONCAT, MULTIPLY, NEGATIVE, SPLIT, SUBTRACT
from ..ops.nn.rotary import FUSED_ROPE
from ..ops.shape.slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT
from .graph import Node
from .rewriting import Rewriter, rule

Value = int | None


def _may_be_rotation(graph: Rewriter, node: Node) -> bool:
    shape, dtype = graph.specs[node.output]
    return node.output not in graph.devices and dtype in ("float32", "float64") and bool(shape)


def _bounds(shape: Sizes) -> tuple[tuple[int, int], ...]:
    """Those of the two halves of the last axis."""
    half = shape[-1] // 2
    return (0, half), (half, 2 * half)


def _side(shape: Sizes, key: tuple[object, ...]) -> int | None:
    """0 or 1 if the subscript picks that half of the last axis."""
    if not shape or shape[-1] % 2:
        return None
    whole = planned(shape, bool)
    views = subscript(whole, key), *split(whole, len(shape) - 1, _bounds(shape))
    picked, *halves = [(x.shape, x.strides, x.offset) for x in views]
    return halves.index(picked) if picked in halves else None


def _whole(graph: Rewriter, first: Value, second: Value) -> Value:
    """The value of which these are the two halves."""
    a, b = graph.producer(first, SPLIT, SUBSCRIPT), graph.producer(second, SPLIT, SUBSCRIPT)
    if not (a and b and (a.op, a.inputs) == (b.op, b.inputs)):
        return None
    shape = graph.shape(a.inputs[0])
    if a.op is SUBSCRIPT:
        are_halves = [_side(shape, each.attrs.key) for each in (a, b)] == [0, 1]
    else:
        are_halves = (a.outputs, *a.attrs) == ((first, second), len(shape) - 1, _bounds(shape))
    return a.inputs[0] if are_halves else None


def _parts(graph: Rewriter, node: Node | None) -> tuple[Value, ...]:
    """The two halves that a node joins, or nothing. Slices' gradients are added to zeros."""
    if node is None:
        return ()
    shape, parts = graph.shape(node.output), node.inputs
    if node.op is ADD_TO_SUBSCRIPT:
        inner = graph.private_producer(node.operands.base, ADD_TO_SUBSCRIPT)
        if not inner or inner.operands.base is not None:
            return ()
        sides = {_side(shape, each.attrs.key): each.operands.values for each in (inner, node)}
        parts = (sides[0], sides[1]) if sides.keys() == {0, 1} else ()
    doubled = [(*x[:-1], 2 * sum(x[-1:])) for x in map(graph.shape, parts)]
    return parts if doubled == [shape, shape] else ()


def _signed(graph: Rewriter, value: Value) -> tuple[bool, Value]:
    """Whether the value is a negative, and of what. Otherwise the value itself."""
    negation = graph.producer(value, NEGATIVE)
    return (True, negation.operands.x) if negation else (False, value)


def _factors(graph: Rewriter, value: Value) -> list[tuple[Value, ...]]:
    """Those of a product that has one use, in both orders."""
    product = graph.private_producer(value, MULTIPLY)
    return [product.inputs, product.inputs[::-1]] if product else []


def _fits(graph: Rewriter, node: Node, x: Value, width: int, *tables: Value) -> bool:
    spec = graph.specs[node.output]
    found = {(graph.shape(t)[-1:], graph.specs[t].dtype) for t in tables if t is not None}
    return x is not None and graph.specs[x] == spec and found == {((width,), spec.dtype)}


class _Term(NamedTuple):
    """`half * table`, or its negative."""

    is_negative: bool
    half: Value
    table: Value


def _terms(graph: Rewriter, value: Value, is_subtracted: bool) -> list[_Term]:
    """Each way to read a value as a term."""
    readings = [(*_signed(graph, half), table) for half, table in _factors(graph, value)]
    return [_Term(sign != is_subtracted, half, table) for sign, half, table in readings]


def _sums(graph: Rewriter, value: Value) -> list[tuple[_Term, _Term]]:
    """Each way to read a value as the sum of two terms."""
    if not (total := graph.private_producer(value, ADD, SUBTRACT)):
        return []
    left, right = total.inputs
    terms = _terms(graph, left, False), _terms(graph, right, total.op is SUBTRACT)
    return [*itertools.product(*terms), *itertools.product(*terms[::-1])]


@rule(CONCAT, ADD_TO_SUBSCRIPT)
def fuse_rotated_halves(graph: Rewriter, node: Node) -> Node | None:
    if not (_may_be_rotation(graph, node) and (parts := _parts(graph, node))):
        return None
    for (a_cos, b_sin), others in itertools.product(*[_sums(graph, part) for part in parts]):
        (_, a, cos), (is_forwards, b, sin) = a_cos, b_sin
        if (
            not a_cos.is_negative
            and others == ((False, b, cos), (not is_forwards, a, sin))
            and _fits(graph, node, x := _whole(graph, a, b), graph.shape(parts[0])[-1], cos, sin)
        ):
            sin = sin if is_forwards else graph.emit(NEGATIVE, sin)
            return Node.of(FUSED_ROPE, node.outputs, x, cos, sin)
    return None


def _swapped(graph: Rewriter, value: Value) -> tuple[Value, bool]:
    """For `concat([-b, a])` or `concat([b, -a])`: what a and b are halves of, and if the former."""
    if not (parts := _parts(graph, graph.private_producer(value, CONCAT, ADD_TO_SUBSCRIPT))):
        return None, False
    (is_forwards, b), (is_backwards, a) = [_signed(graph, part) for part in parts]
    return _whole(graph, a, b) if is_forwards != is_backwards else None, is_forwards


def _sines(graph: Rewriter, node: Node, term: Value, x: Value) -> Value:
    """The table for which the term is `concat([-b, a]) * table`, if there is one."""
    shape = graph.shape(x)
    for swapped, sin in _factors(graph, term):
        whole, is_forwards = _swapped(graph, swapped)
        if whole == x and _fits(graph, node, x, shape[-1], sin):
            return sin if is_forwards else graph.emit(NEGATIVE, sin)
    whole, is_forwards = _swapped(graph, term)  # the gradient multiplies first, and then swaps
    product = graph.producer(whole, MULTIPLY)
    for factor, sin in (product.inputs, product.inputs[::-1]) if product else ():
        if factor == x and _fits(graph, node, x, shape[-1], sin):
            last = len(graph.shape(sin)) - 1
            halves = graph.emit_node(SPLIT, sin, axis=last, bounds=_bounds(shape)).outputs
            sin = graph.emit(CONCAT, *halves[::-1], axis=last)
            return sin if is_forwards else graph.emit(NEGATIVE, sin)
    return None


@rule(CONCAT, ADD_TO_SUBSCRIPT)
def fuse_rotated_whole(graph: Rewriter, swap: Node) -> None:
    """It starts from the swap of the halves, since sums are far more common."""
    node = swap
    while node is swap or node.op is MULTIPLY:
        if not graph.has_one_use(crossed := node.output):
            return
        (node,) = graph.consumers(crossed)
    if node.op is not ADD or not _may_be_rotation(graph, node):
        return
    (straight,) = set(node.inputs) - {crossed}
    graph.cursor = graph.position(node.output)
    for x, cos in _factors(graph, straight):
        fits = _fits(graph, node, x, graph.shape(node.output)[-1], cos)
        if fits and (sin := _sines(graph, node, crossed, x)) is not None:
            graph.replace(node, Node.of(FUSED_ROPE, node.outputs, x, cos, sin))
            return


RULES = fuse_rotated_halves, fuse_rotated_whole
