"""The rule that leaves out the rows which a model computes and then throws away.

A text classifier reads only `hidden[:, 0]`, and generation only `logits[:, -1]`. The ops before
such a subscript treat each row by itself, so the subscript can move to their inputs:
`f(x)[:, 0]` becomes `f(x[:, 0])`. It stops at any value that something else reads whole, as the
backward pass of a traced step does, so the unread rows never had any effect.
"""

import math
from typing import Any

from ..core.dispatch import ASTYPE, IDENTITY
from ..core.tensor import wrap
from ..core.typing import Sizes
from ..kernels.arrays.array import scalar
from ..kernels.launchers.elementwise import Formula
from ..ops.basic import MULTIPLY, RESHAPE
from ..ops.conversion import COPYING
from ..ops.linalg.matrix_products import LINEAR, MATMUL
from ..ops.nn.dropout import DROPOUT
from ..ops.nn.normalization import LAYER_NORM, RMS_NORM
from ..ops.shape.slicing import SUBSCRIPT
from .graph import Node
from .rewriting import Rewriter, RewriteRule, rule

# These mix values only along the last axis of their first input. So does every elementwise op.
_ROW_WISE = ASTYPE, COPYING, IDENTITY, LAYER_NORM, LINEAR, MATMUL, RMS_NORM
# A value with more readers is being taken apart, as an unrolled loop does with a sequence.
_MOST_READERS = 8
Rows = list[range]  # the positions that are read along each axis but the last


def positions_taken(shape: Sizes, key: tuple[Any, ...]) -> list[range]:
    """By a subscript, along each axis."""
    parts = [x for x in key if x is not None]
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + (... in parts))
    taken = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    return [x if isinstance(x, range) else range(x, x + 1) for x in taken]


def _rows_read(graph: Rewriter, node: Node) -> Rows | None:
    """None unless the node is a subscript that takes whole rows in order, and at most half."""
    if node.op is not SUBSCRIPT:
        return None
    shape = graph.shape(node.operands.x)
    if not (shape and 0 < 2 * math.prod(graph.shape(node.output)) <= math.prod(shape)):
        return None
    *rows, columns = positions_taken(shape, node.attrs.key)
    return rows if columns == range(shape[-1]) and all(x.step == 1 for x in rows) else None


def _key(shape: Sizes, rows: Rows) -> tuple[slice, ...] | None:
    """The subscript for those rows of an operand, which may be broadcast. None for all of them."""
    pairs = list(zip(shape[:-1], rows[len(rows) + 1 - len(shape) :], strict=False))
    if all(size in (1, len(x)) for size, x in pairs):
        return None
    return tuple(slice(None) if size == 1 else slice(x.start, x.stop) for size, x in pairs)


def _dropout_of_rows(graph: Rewriter, dropout: Node, part: int, key: tuple[slice, ...]) -> int:
    """It takes those rows of the whole mask, so the same elements are dropped."""
    shape, dtype = spec = graph.specs[dropout.output]
    graph.specs.append(spec)
    graph.constants[ones := len(graph.specs) - 1] = wrap(scalar(1, dtype).broadcast_to(shape))
    scales = graph.emit(DROPOUT, ones, dropout.operands.draw, p=dropout.attrs.p)
    return graph.emit(MULTIPLY, part, graph.emit(SUBSCRIPT, scales, key=key))


def used_rows_rule(through_dropout: bool = False) -> RewriteRule:
    """The rule. Going `through_dropout` saves the ops before it, but not the making of its mask."""

    @rule(SUBSCRIPT)
    def compute_only_used_rows(graph: Rewriter, node: Node) -> None:
        whole = node.operands.x
        if not (producer := graph.producer(whole)) or producer.has_effect or graph.devices:
            return
        op, is_elementwise = producer.op, type(producer.op.cpu) is Formula
        if not (is_elementwise or op in _ROW_WISE or (through_dropout and op is DROPOUT)):
            return
        if op is MATMUL and len(graph.shape(producer.operands.b)) != 2:
            return
        if graph.is_returned(whole) or graph.consumer_count(whole) > _MOST_READERS:
            return
        readers, rows = graph.consumers(whole), _rows_read(graph, node)
        if rows is None or any(_rows_read(graph, reader) != rows for reader in readers):
            return
        graph.cursor, inputs = graph.position(whole), list(producer.inputs)
        for place, value in enumerate(inputs if is_elementwise else inputs[:1]):
            if key := _key(graph.shape(value), rows):
                inputs[place] = narrow = graph.emit(SUBSCRIPT, value, key=key)
                graph.revisit(narrow)
        if op is DROPOUT and key:
            part = _dropout_of_rows(graph, producer, narrow, key)
        else:
            part = graph.emit(op, *inputs, **producer.attrs._asdict())
        for reader in readers:  # which may have dropped axes of one element, or added some
            shape = graph.shape(reader.output)
            if shape == graph.shape(part):
                graph.replace(reader, Node.of(IDENTITY, reader.outputs, part))
            else:
                graph.replace(reader, Node.of(RESHAPE, reader.outputs, part, shape=shape))

    return compute_only_used_rows
