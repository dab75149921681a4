"""The rules for reductions and cumulative ops."""

import functools
import math
from collections.abc import Callable, Sequence

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ..aten_rules import require, rule


def _axes(axes: Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple(axes) if axes else None  # an empty list means all


rule("sum", "result", "any")(lambda x, _: ops.sum(x))
rule("sum.dim_IntList", "result", "any")(lambda x, axes, keep, _: ops.sum(x, _axes(axes), keep))
rule("mean", "result", "fractions")(lambda x, _: ops.mean(x))
rule("mean.dim", "result", "fractions")(lambda x, axes, keep, _: ops.mean(x, _axes(axes), keep))
rule("softmax.int", "result", "fractions")(lambda x, axis, _: ops.softmax(x, axis))
rule("log_softmax.int", "result", "fractions")(lambda x, axis, _: ops.log_softmax(x, axis))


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
