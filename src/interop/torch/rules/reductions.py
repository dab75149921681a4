"""The rules for reductions and cumulative ops."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ..aten_rules import require, rule
from .elementwise import absolute


def _axes(axes: Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple(axes) if axes else None  # an empty list means all


rule("sum", "result", "any")(lambda x, _: ops.sum(x))
rule("sum.dim_IntList", "result", "any")(lambda x, axes, keep, _: ops.sum(x, _axes(axes), keep))
rule("mean", "result", "fractions")(lambda x, _: ops.mean(x))
rule("mean.dim", "result", "fractions")(lambda x, axes, keep, _: ops.mean(x, _axes(axes), keep))
rule("softmax.int _softmax", "result", "fractions")(lambda x, axis, _: ops.softmax(x, axis))
rule("log_softmax.int _log_softmax", "result", "fractions")(
    lambda x, axis, _: ops.log_softmax(x, axis)
)


@rule("cumsum", "result", "any")
def _cumsum(x: Tensor, axis: int, _: object) -> Tensor:
    require(x.dtype != "bool", "a result of booleans")
    return ops.cumulative_sum(x, axis)


def _extreme(op: Callable[..., Tensor], x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if is_differentiated(x):  # one NaN makes PyTorch's gradient NaN for all that it is reduced with
        x = x * ops.where(ops.any(ops.isnan(x), _axes(axes), True), math.nan, 1.0).astype(x.dtype)
    return op(x, _axes(axes), keep)


rule("amax", takes="any")(functools.partial(_extreme, ops.max))
rule("amin", takes="any")(functools.partial(_extreme, ops.min))
rule("max", takes="any")(ops.max)
rule("min", takes="any")(ops.min)
rule("argmax", takes="numbers")(ops.argmax)
rule("argmin", takes="numbers")(ops.argmin)
rule("aminmax", takes="any", differentiable=False)(
    lambda x, axis, keep: [ops.min(x, axis, keep), ops.max(x, axis, keep)]
)


def _with_position(find: Callable[..., Tensor], x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    """Unlike `amax`, this gives the whole gradient to the first of several equal elements."""
    position = find(x, axis, True)
    pair = [ops.take_along_axis(x, position, axis), position]
    return pair if keep else [ops.squeeze(each, axis) for each in pair]


rule("max.dim", takes="any")(functools.partial(_with_position, ops.argmax))
rule("min.dim", takes="any")(functools.partial(_with_position, ops.argmin))


def _truth(op: Callable[..., Tensor], x: Tensor, axes: Any = None, keep: bool = False) -> Tensor:
    return op(x, tuple(axes) if isinstance(axes, list) else axes, keep)  # here [] means none


rule("all all.dim all.dims", takes="any")(functools.partial(_truth, ops.all))
rule("any any.dim any.dims", takes="any")(functools.partial(_truth, ops.any))
rule("count_nonzero", takes="any")(lambda x, axis: ops.sum(x != 0, axis))
rule("count_nonzero.dim_IntList", takes="any")(lambda x, axes: ops.sum(x != 0, _axes(axes)))
rule("logsumexp", "result", "fractions")(lambda x, axes, keep: ops.logsumexp(x, _axes(axes), keep))


@rule("nansum", "result")
def _nansum(x: Tensor, axes: list[int] | None, keep: bool, _: object = None) -> Tensor:
    return ops.sum(ops.where(ops.isnan(x), 0, x), _axes(axes), keep)


@rule("nanmean", "result")
def _nanmean(x: Tensor, axes: list[int] | None, keep: bool, _: object) -> Tensor:
    return _nansum(x, axes, keep) / ops.sum(~ops.isnan(x), _axes(axes), keep).astype(x.dtype)


def _product(op: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    require(x.dtype != "bool", "a result of booleans")
    return op(x, *arguments[:-1])


# Our gradients guard against overflow, and so take several times as long as PyTorch's.
for _names, _op in ("prod prod.dim_int", ops.prod), ("cumprod", ops.cumprod):
    rule(_names, "result", "any", differentiable=False, bfloat16=False)(
        functools.partial(_product, _op)
    )


def _spread(
    op: Callable[..., Tensor],
    x: Tensor,
    axes: list[int] | None,
    correction: float | None,
    keep: bool,
) -> Tensor:
    correction = 1 if correction is None else correction
    count = math.prod(x.shape[axis] for axis in axes) if axes else x.size
    require(x.size and count > correction >= 0, "no degrees of freedom")  # PyTorch warns of that
    return op(x, _axes(axes), keep, correction=correction)


def _spread_and_mean(op: Callable[..., Tensor], x: Tensor, *arguments: Any) -> list[Tensor]:
    axes, _, keep = arguments
    return [_spread(op, x, *arguments), ops.mean(x, _axes(axes), keep)]


for _name in "var", "std":
    rule(f"{_name}.correction", "result")(functools.partial(_spread, getattr(ops, _name)))
    rule(f"{_name}_mean.correction", "result")(
        functools.partial(_spread_and_mean, getattr(ops, _name))
    )


@rule("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", "result")
def _norm(
    x: Tensor, order: float | None, axes: list[int] | None = None, keep: bool = False, *_: object
) -> Tensor:
    require(x.size and (order is None or order >= 1), "an empty tensor, or an order below 1")
    if order in (1, math.inf):  # for PyTorch's gradient at NaN
        return (ops.sum if order == 1 else ops.max)(absolute(x), _axes(axes), keep)
    return ops.norm(x, _axes(axes), keep, ord=2 if order is None else order)


rule("dist", "result")(lambda a, b, order: _norm(a - b, order))
