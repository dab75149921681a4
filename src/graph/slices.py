"""Recognising the gradient of slices that cover an array, such as its queries, keys and values.

Each slice's gradient is added to zeros. Joining them writes every element once, and in any dtype.
"""

from ..core.device import CPU
from ..core.typing import Sizes
from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import planned
from ..kernels.launchers.views import narrow, subscript
from ..ops.basic import CONCAT
from ..ops.shape.slicing import ADD_TO_SUBSCRIPT
from .graph import Node
from .rewriting import Rewriter, rule


def _elements(x: Array) -> tuple[int, list[tuple[int, int]]]:
    return x.offset, [
        (size, step) for size, step in zip(x.shape, x.strides, strict=True) if size > 1
    ]


def _bounds(whole: Array, views: list[Array], axis: int) -> list[tuple[int, int]] | None:
    """Those of each view, if they are runs along the axis that cover it once."""
    length, bounds, end = whole.shape[axis], [], 0
    for view in views:
        stop = end + view.size * length // whole.size
        if not end < stop <= length or _elements(view) != _elements(narrow(whole, axis, end, stop)):
            return None
        bounds.append((end, stop))
        end = stop
    return bounds if end == length else None


def _resized(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


@rule(ADD_TO_SUBSCRIPT)
def join_slices(graph: Rewriter, node: Node) -> Node | None:
    chain, whole = [node], planned(shape := graph.shape(node.output), bool)
    while inner := graph.private_producer(chain[-1].operands.base, ADD_TO_SUBSCRIPT):
        chain.append(inner)
    if graph.target is CPU or chain[-1].operands.base is not None or not whole.size:
        return None
    parts = [(subscript(whole, each.attrs.key), each.operands.values) for each in chain]
    parts.sort(key=lambda part: part[0].offset)
    if any(graph.specs[x] != (view.shape, graph.specs[node.output].dtype) for view, x in parts):
        return None
    for axis in range(len(shape)):
        if bounds := _bounds(whole, [view for view, _ in parts], axis):
            joined = [
                graph.reshape(x, _resized(shape, axis, stop - start))
                for (_, x), (start, stop) in zip(parts, bounds, strict=True)
            ]
            return Node.of(CONCAT, node.outputs, *joined, axis=axis)
    return None
