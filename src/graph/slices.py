"""Rules for an array that is taken apart in slices: for its layout, and for its gradient."""

import math

from ..core.device import CPU
from ..core.typing import Sizes
from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import planned
from ..kernels.launchers.elementwise import Formula
from ..kernels.launchers.views import narrow, subscript
from ..ops.basic import CONCAT, PERMUTE, SUM_TO
from ..ops.math.reductions import SUM
from ..ops.shape.slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT
from .graph import Node
from .neighbours import FEWEST_ELEMENTS
from .rewriting import Rewriter, rule
from .used_rows import positions_taken

_LONG_RUN = 128  # adjacent elements. An op spends more on starting a shorter run than on its work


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
    """Slices that cover an array, as queries, keys and values do, add their gradients to zeros.

    Joining those writes every element once, and in any dtype.
    """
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


def _axis_cut_finely(shape: Sizes, order: list[int], key: tuple[object, ...]) -> int | None:
    """Of a row-major array that is permuted and sliced: the one axis that is cut, in short runs."""
    whole = planned(shape, bool)
    taken = dict(zip(order, positions_taken(tuple(shape[x] for x in order), key), strict=True))
    cut = [axis for axis, x in taken.items() if x != range(shape[axis])]
    if len(cut) != 1 or (step := whole.strides[cut[0]]) == 1:
        return None
    kept = taken[cut[0]]
    run = step * len(kept) if kept.step == 1 else step
    return cut[0] if 0 < run < _LONG_RUN <= whole.size // shape[cut[0]] else None


def _axes_cut(graph: Rewriter, origin: int) -> set[int | None]:
    """Those of all slices of the values that inherit a layout from `origin`.

    None stands for any use that may be better off with that layout as it is.
    """
    shape, found = graph.shape(origin), set[int | None]()
    orders = {origin: list(range(len(shape)))}  # which of the origin's axes each value has
    for value in (heirs := [origin]):
        order, own = orders[value], graph.shape(value)
        if graph.is_returned(value):
            return {None}
        for node in graph.consumers(value):
            if node.op is SUBSCRIPT:
                found.add(_axis_cut_finely(shape, order, node.attrs.key))
            elif node.op is PERMUTE:
                orders[node.output] = [order[axis] for axis in node.attrs.axes]
                heirs.append(node.output)
            elif type(node.op.cpu) is Formula:
                whole = [x for x in node.inputs if graph.shape(x) == graph.shape(node.output)]
                is_heir = whole and whole[0] == value and graph.shape(node.output) == own
                if is_heir and node.output not in orders:
                    orders[node.output] = order
                    heirs.append(node.output)
            elif node.op not in (SUM, SUM_TO):
                return {None}
    return found


@rule()
def lay_out_for_slices(graph: Rewriter, node: Node) -> Node | None:
    """An op that broadcasts all its inputs may choose its layout, and later ops inherit that.

    It puts the axis that will be sliced outermost, such as a scan's time, so that slices are dense.
    """
    if type(node.op.cpu) is not Formula or node.has_effect or graph.target is not CPU:
        return None
    shape = graph.shape(node.output)
    if (
        graph.devices
        or math.prod(shape) < FEWEST_ELEMENTS
        or shape in map(graph.shape, node.inputs)
    ):
        return None
    axis, *others = _axes_cut(graph, node.output) or [None]
    if axis is None or others:
        return None
    order = (axis, *(x for x in range(len(shape)) if x != axis))
    inputs = list(node.inputs)
    for place, value in enumerate(node.inputs):
        if value is not None and (own := graph.shape(value)):
            aligned = graph.reshape(value, (1,) * (len(shape) - len(own)) + own)
            inputs[place] = graph.emit(PERMUTE, aligned, axes=order)
    made = graph.emit(node.op, *inputs, **node.attrs._asdict())
    return Node.of(PERMUTE, node.outputs, made, axes=tuple(map(order.index, range(len(shape)))))
