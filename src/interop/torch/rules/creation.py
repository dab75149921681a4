"""The rules for casts, copies and new tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ..aten_rules import require, rule

rule("to.dtype to.device to.dtype_layout to.other type_as _to_copy", "keyword", "any")(
    lambda x, *_, dtype: ops.astype(x, dtype)
)
rule("clone contiguous alias lift_fresh_copy", takes="any")(lambda x, *_: x)
rule("detach", takes="any")(ops.stop_gradient)
_FILLED: dict[str, Callable[..., Tensor]] = {
    "zeros": lambda shape, *_, dtype: ops.zeros(shape, dtype),
    "ones": lambda shape, *_, dtype: ops.ones(shape, dtype),
    "full": lambda shape, value, *_, dtype: ops.full(shape, value, dtype),
    "scalar_tensor": lambda value, *_, dtype: ops.full((), value, dtype),
    "zeros_like": lambda x, *_, dtype: ops.zeros(x.shape, dtype),
    "ones_like": lambda x, *_, dtype: ops.ones(x.shape, dtype),
    "full_like": lambda x, value, *_, dtype: ops.full(x.shape, value, dtype),
    "new_zeros": lambda x, shape, *_, dtype: ops.zeros(shape, dtype),
    "new_ones": lambda x, shape, *_, dtype: ops.ones(shape, dtype),
    "new_full": lambda x, shape, value, *_, dtype: ops.full(shape, value, dtype),
}
for _name, _make in _FILLED.items():
    rule(_name, "keyword", "any")(_make)


@rule("empty.memory_format", "keyword", "any")
def _empty(shape: Sequence[int], *_: object, dtype: str) -> Tensor:
    require(not torch.are_deterministic_algorithms_enabled(), "memory that PyTorch is to mark")
    return ops.zeros(shape, dtype)


rule("empty_like", "keyword", "any")(lambda x, *_, dtype: _empty(x.shape, dtype=dtype))
rule("new_empty", "keyword", "any")(lambda x, shape, *_, dtype: _empty(shape, dtype=dtype))


@rule("arange.start_step", "keyword", "numbers")
def _arange(start: float, stop: float, step: float, *_: object, dtype: str) -> Tensor:
    is_whole = all(isinstance(each, int) for each in (start, stop, step))
    require(is_whole or "float" in dtype, "a range of integers that is given in floats")
    require(step and (stop - start) * step >= 0, "a step that leads away from the end")
    return ops.arange(start, stop, step, dtype)


rule("arange", "keyword", "numbers")(lambda stop, *_, dtype: _arange(0, stop, 1, dtype=dtype))
rule("arange.start", "keyword", "numbers")(lambda a, b, *_, dtype: _arange(a, b, 1, dtype=dtype))


@rule("linspace", "keyword", "fractions", bfloat16=False)
def _linspace(start: float, stop: float, count: int, *_: object, dtype: str) -> Tensor:
    return ops.linspace(start, stop, count, dtype=dtype)


rule("eye", "keyword", "any")(lambda size, *_, dtype: ops.eye(size, dtype=dtype))
rule("eye.m", "keyword", "any")(lambda rows, columns, *_, dtype: ops.eye(rows, columns, 0, dtype))


@rule("one_hot", takes="numbers")
def _one_hot(labels: Tensor, count: int) -> Tensor:
    require(count > 0, "a number of classes that depends on the data")
    require(labels.dtype == "int64", f"labels of {labels.dtype}")
    return ops.one_hot(labels, count, "int64")


def _overwritten(x: Tensor, values: Any, dtype: str) -> Tensor:
    """The values in the shape of `x`, whose gradient is then zero rather than missing."""
    values = ops.broadcast_to(ops.astype(values, dtype), x.shape)
    return ops.where(True, values, x) if is_differentiated(x) else values


rule("fill.Scalar", "keyword", "any")(_overwritten)
rule("zero", "keyword", "any", differentiable=False)(lambda x, dtype: _overwritten(x, 0, dtype))
rule("copy", "keyword", "any", differentiable=False)(
    lambda x, source, _, dtype: _overwritten(x, source, dtype)
)


@rule("fill.Tensor", "keyword", "any")
def _fill(x: Tensor, value: Tensor, dtype: str) -> Tensor:
    require(not value.ndim and value.dtype == dtype, "a value of this shape or dtype")
    return _overwritten(x, value, dtype)
