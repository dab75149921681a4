"""The ops that the tape itself needs, and that other ops' rules are written in."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from ...kernels import _reductions, _views
from ...kernels._array import Array
from ...kernels._elementwise import Formula, full
from .._dispatch import PASS, VARIADIC, Op, Partial, Via
from .._tensor import Tensor


def elementwise(name: str, *rules: Any, formula: str | None = None) -> Op:
    """An op of one formula, with a rule for each input."""
    return Op(name, Formula(name, len(rules), formula), len(rules), vjp=rules, jvp="elementwise")


def linear(name: str, cpu: Any, rule: Any) -> Op:
    return Op(name, cpu, vjp=[rule], jvp="linear")


def filled_like(tensor: Tensor, value: float) -> Tensor:
    return FULL(tensor.shape, value, tensor.dtype)


def same_array(array: Array) -> Array:
    return array


def _unpermute(g: Tensor, _out: Tensor, _x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return PERMUTE(g, tuple([axes.index(axis) for axis in range(len(axes))]))


def _join_parts(needs: Any, g: Any, _out: Any, _x: Tensor, axis: int, bounds: Any) -> list[Tensor]:
    parts = [filled_like(y, 0) if part is None else part for part, y in zip(g, _out, strict=True)]
    return [CONCAT(*parts, axis)]


def _split_whole(needs: Any, g: Tensor, _out: Tensor, _inputs: Any, axis: int) -> Any:
    ends = accumulate((x.shape[axis] for x in _inputs), initial=0)
    return SPLIT(g, axis, tuple(pairwise(ends)))


FULL = Op("full", full, 0)
IDENTITY = linear("identity", same_array, PASS)
RESHAPE = linear("reshape", _views.reshape, lambda g, _out, _x, shape: RESHAPE(g, _x.shape))
PERMUTE = linear("permute_dims", _views.permute, _unpermute)
BROADCAST = linear("broadcast_to", Array.broadcast_to, PASS)
SUM_TO = linear("sum", _reductions.sum_to, lambda g, _out, _x, shape: BROADCAST(g, _x.shape))
SUBSCRIPT = linear(
    "index", _views.subscript, lambda g, _out, _x, key: Partial(ADD_TO_SUBSCRIPT, g, _x.shape, key)
)
ADD_TO_SUBSCRIPT = Op(
    "index_add",
    _views.add_to_subscript,
    2,
    vjp=[PASS, lambda g, _out, _base, _values, shape, key: SUBSCRIPT(g, key)],
    jvp="linear",
    overwrites=True,
)
# The bounds of the parts follow each other, and cover the axis.
SPLIT = Op("split", _views.split, backward=_join_parts, jvp="linear")
CONCAT = Op(
    "concat", _views.concatenate, VARIADIC, attributes=1, backward=_split_whole, jvp="linear"
)

ADD = elementwise("add", PASS, PASS)
NEGATIVE = elementwise("negative", Via(None))
SUBTRACT = elementwise("subtract", PASS, Via(NEGATIVE))
MULTIPLY = elementwise("multiply", Via(None, 2), Via(None, 1))
