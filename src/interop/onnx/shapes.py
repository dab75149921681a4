"""The shapes of the results of the ops that have an ONNX rule, from sizes that may be free.

A shape rule gets the op's inputs and attributes. It gives a shape, or a list of them. It also makes
every comparison that decides whether the op takes those sizes, since the exported model checks only
what was asked. The op itself then raises the error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...core.tensor import Tensor
from ...core.typing import Attributes, Inputs
from ...kernels.launchers.pooling import Slides
from ...ops.arguments import broadcast_shapes
from .sizes import FreeSize, Size, larger, smaller, with_sizes

Shape = tuple[Size, ...]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Shape | list[Shape]]] = {}


def entering(table: dict[str, Any], names: str) -> Callable[[_Rule], _Rule]:
    """A decorator that puts a function in a table, for each of the ops that are named."""

    def enter(function: _Rule) -> _Rule:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return enter


_shape_rule = functools.partial(entering, _RULES)


def _require(condition: object, reason: str = "the shapes do not fit") -> None:
    if not condition:
        raise ValueError(f"export_onnx: {reason}")


def _is_number(size: Size, number: int) -> bool:
    return not isinstance(size, FreeSize) and size == number


def _require_broadcast(shape: Shape, wanted: Shape) -> None:
    _require(len(shape) <= len(wanted))
    for own, other in zip(shape[::-1], wanted[::-1], strict=False):
        _require(_is_number(own, 1) or own == other or own == 1)


def result_shapes(name: str, inputs: Inputs, attrs: Attributes) -> Shape | list[Shape]:
    """An op without a rule here is elementwise."""
    if name in _RULES:
        return _RULES[name](*inputs, *attrs)
    return broadcast_shapes(*(x.shape for x in inputs if x is not None))


@_shape_rule("full")
def _new(shape: Shape, *_: Any) -> Shape:
    _require(all(size >= 0 for size in shape))
    return tuple(shape)


_shape_rule("arange")(lambda count, *_: _new((count,)))
_shape_rule("diagonals eye")(lambda rows, columns, *_: _new((rows, columns)))
_shape_rule("identity stop_gradient tensor astype cumulative_sum softmax")(lambda x, *_: x.shape)
_shape_rule("permute_dims")(lambda x, axes: tuple(x.shape[axis] for axis in axes))
_shape_rule("embedding")(lambda weight, ids, *_: (*ids.shape, weight.shape[1]))
_shape_rule("check")(lambda bad: ())


@_shape_rule("reshape")
def _reshape(x: Tensor, shape: Shape) -> Shape:
    known = math.prod(_new(tuple(size for size in shape if not _is_number(size, -1))))
    if not any(_is_number(size, -1) for size in shape):
        _require(known == x.size)
        return shape
    _require(x.size % known == 0)
    return tuple(x.size // known if _is_number(size, -1) else size for size in shape)


@_shape_rule("broadcast_to")
def _broadcast(x: Tensor, shape: Shape) -> Shape:
    _require_broadcast(x.shape, shape)
    return _new(shape)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


@_shape_rule("concat")
def _concat(*arguments: Any) -> Shape:
    *parts, axis = arguments
    first = parts[0].shape
    _require(all(_without(x.shape, axis) == _without(first, axis) for x in parts))
    return (*first[:axis], sum(x.shape[axis] for x in parts), *first[axis + 1 :])


def _slice_length(part: slice, length: Size) -> Size:
    step = 1 if part.step is None else part.step
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Size, usual: Size) -> Size:
        if bound is None:
            return usual
        return smaller(bound, high) if bound >= 0 else larger(bound + length, low)

    if step > 0:
        span = clamped(part.stop, high) - clamped(part.start, low)
    else:
        span, step = clamped(part.start, high) - clamped(part.stop, low), -step
    # A slice that runs to an end of the axis cannot have its bounds the wrong way round.
    span = span if part.start is None or part.stop is None else larger(span, 0)
    return (span + step - 1) // step


def spelled_out(key: Sequence[Any], rank: int) -> list[Any]:
    """A subscript with a part for every axis, and no ellipsis."""
    whole = [slice(None)] * (rank - sum(part is not None and part is not ... for part in key))
    at = next((place for place, part in enumerate(key) if part is ...), len(key))
    return [*key[:at], *whole, *key[at + 1 :]]


@_shape_rule("index")
def _index(x: Tensor, key: Sequence[Any]) -> Shape:
    sizes, shape = list(x.shape), []
    for part in spelled_out(key, x.ndim):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            shape.append(_slice_length(part, sizes.pop(0)))
        else:
            length = sizes.pop(0)
            _require(-length <= part < length)
    return tuple(shape)


@_shape_rule("pad")
def _pad(x: Tensor, widths: Sequence[Shape], _: float) -> Shape:
    return tuple(size + sum(_new(pair)) for size, pair in zip(x.shape, widths, strict=True))


def picked_shape(shape: Shape, indices: Shape, axis: int, per_element: bool) -> Shape:
    return indices if per_element else (*shape[:axis], *indices, *shape[axis + 1 :])


@_shape_rule("take")
def _take(x: Tensor, indices: Tensor, axis: int, per_element: bool, *_: Any) -> Shape:
    _require(not per_element or _without(x.shape, axis) == _without(indices.shape, axis))
    return picked_shape(x.shape, indices.shape, axis, per_element)


@_shape_rule("scatter_add")
def _scatter_add(
    base: Tensor | None, indices: Tensor, values: Tensor, shape: Shape, axis: int, *rest: Any
) -> Shape:
    _require_broadcast(values.shape, picked_shape(shape, indices.shape, axis, rest[0]))
    return shape


@_shape_rule("sum")
def _reduced(x: Tensor, axes: Sequence[int], keep: bool, *_: Any) -> Shape:
    sizes = enumerate(x.shape)
    return tuple(1 if axis in axes else size for axis, size in sizes if keep or axis not in axes)


@_shape_rule("max min")
def _extreme(x: Tensor, axes: Sequence[int], keep: bool) -> Shape:
    _require(all(x.shape[axis] > 0 for axis in axes))
    return _reduced(x, axes, keep)


_shape_rule("argmax")(lambda x, axis, keep, _: _extreme(x, [axis], keep))


@_shape_rule("matmul")
def _matmul(a: Tensor, b: Tensor, *_: Any) -> Shape:
    _require(a.shape[-1] == b.shape[-2])
    return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


@_shape_rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, _: bool) -> Shape:
    _require(x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1]))
    return (*x.shape[:-1], weight.shape[0])


# The public functions of the ops below have compared their sizes.

_shape_rule("layer_norm rms_norm batch_norm")(lambda x, *_: x.shape)


@_shape_rule("conv2d_input_grad")
def _spread(x: Tensor, weight: Tensor, shape: Shape, slides: Slides, *_: Any) -> Shape:
    _slid(x, shape[1], slides)
    return tuple(shape)


def _slid(x: Tensor, channels: Size, slides: Slides) -> Shape:
    with_sizes(slides, int)  # ONNX holds a window as numbers
    _require(x.shape[1] > 0 and channels > 0, "ONNX Runtime takes no image without channels")
    return x.shape[0], channels, slides[0].positions(x.shape[2]), slides[1].positions(x.shape[3])


_shape_rule("conv2d")(lambda x, weight, bias, slides, *_: _slid(x, weight.shape[0], slides))
_shape_rule("avg_pool2d")(lambda x, slides: _slid(x, x.shape[1], slides))
_shape_rule("max_pool2d")(lambda x, slides: [_slid(x, x.shape[1], slides)] * 2)


@_shape_rule("recurrent")
def _recurrent(x: Tensor, _: Tensor, weight_hh: Tensor, *rest: Any) -> list[Shape]:
    hidden, cell = rest[2:4]
    _require(x.shape[0] > 0, "ONNX Runtime aborts on a recurrent layer with an empty batch")
    outputs, gates = ((*x.shape[:2], size) for size in weight_hh.shape[::-1])
    return [outputs, gates, outputs, *[hidden.shape] * (1 if cell is None else 2)]
