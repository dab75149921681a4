"""The rules for arithmetic, comparisons and other elementwise functions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ..aten_rules import require, rule

for _name in ("cos erf exp expm1 log log1p reciprocal rsqrt sigmoid sin sqrt tan tanh").split():
    rule(_name, "result", "fractions")(getattr(ops, _name))
for _name in "ceil floor relu square".split():
    rule(_name, "result", "numbers")(getattr(ops, _name))
for _name in "eq ne lt le gt ge".split():
    rule(f"{_name}.Tensor {_name}.Scalar", "common", "any")(getattr(operator, _name))
for _name in "isnan isinf isfinite logical_not logical_and logical_or".split():
    rule(_name, takes="any")(getattr(ops, _name))
rule("__and__.Tensor bitwise_and.Tensor", "result", "any")(operator.and_)
rule("__or__.Tensor bitwise_or.Tensor", "result", "any")(operator.or_)
rule("bitwise_not", takes="any")(operator.invert)
rule("neg", "result", "numbers")(ops.negative)
rule("mul.Tensor mul.Scalar", "result", "any")(ops.multiply)
rule("div.Tensor div.Scalar", "result", "fractions")(ops.divide)
rule("minimum min.other", "result", "any")(ops.minimum)
rule("maximum max.other", "result", "any")(ops.maximum)
rule("where.self where.ScalarOther where.ScalarSelf where.Scalar", "keyword", "any")(
    lambda condition, a, b, dtype: ops.where(condition, ops.astype(a, dtype), ops.astype(b, dtype))
)
rule("addcmul")(lambda x, a, b, factor: x + scaled(a, factor) * b)
rule("addcdiv")(lambda x, a, b, factor: x + scaled(a, factor) / b)


def scaled(x: Any, factor: float) -> Any:
    if type(factor) is int and factor == 1:
        return x
    is_float = x._is_float if isinstance(x, Tensor) else isinstance(x, float)
    require(is_float and not isinstance(factor, bool), "a factor for integers")
    return x * factor


rule("add.Tensor add.Scalar", "result", "any")(lambda a, b, alpha: a + scaled(b, alpha))
rule("sub.Tensor sub.Scalar", "result", "numbers")(lambda a, b, alpha: a - scaled(b, alpha))
rule("rsub.Tensor rsub.Scalar", "result", "numbers")(lambda a, b, alpha: b - scaled(a, alpha))


@rule("abs", "result", "numbers")
def _abs(x: Tensor) -> Tensor:
    """PyTorch's gradient at NaN is zero, which lets a loss mask out targets that are missing."""
    return abs(ops.where(ops.isnan(x), ops.stop_gradient(x), x) if is_differentiated(x) else x)


@rule("pow.Tensor_Scalar", "result", "numbers")
def _power(x: Tensor, exponent: float) -> Tensor:
    require(x._is_float or exponent >= 0, "a negative power of integers")
    require(exponent != 0, "the power 0")  # whose gradient is zero even at NaN
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}  # which differ from a power at -0 and -inf
    return roots[exponent](x) if exponent in roots else ops.pow(x, exponent)


@rule("pow.Scalar", "result", "fractions")
def _exponential(base: float, x: Tensor) -> Tensor:
    require(base > 0, "a base that is not positive")
    return ops.pow(base, x)


@rule("masked_fill.Scalar masked_fill.Tensor", takes="any")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):  # PyTorch checks that its value fits
        require(value.dtype == x.dtype, "a value of another dtype")
    return ops.where(mask, ops.astype(value, x.dtype), x)


@functools.cache
def _passes_at_bounds(op: Callable[..., torch.Tensor], bounds: tuple[float | None, ...]) -> bool:
    """Whether the installed PyTorch gives a gradient to an element that is exactly at a bound."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.tensor([each for each in bounds if each is not None], device="cpu")
        clamped = op(x.requires_grad_(), *bounds)
        slopes = set(torch.autograd.grad(clamped.sum(), x)[0].tolist())
    require(slopes in ({0}, {1}), "this PyTorch's gradient at a bound")
    return slopes == {1}


def clamp(op: Callable[..., torch.Tensor], x: Tensor, *bounds: float | None) -> Tensor:
    """`op` is PyTorch's, and takes the same arguments. Its gradient at NaN is zero."""
    low, high = bounds
    require(low is None or high is None or low < high, "bounds that are equal or out of order")
    require(all(each == each for each in bounds), "a bound of NaN")
    clamped = ops.clip(ops.stop_gradient(x), low, high)
    if not x._is_float:
        return clamped
    probe = None if low is None else 0.0, None if high is None else 1.0
    below = operator.le if _passes_at_bounds(op, probe) else operator.lt
    tests = [below(a, b) for a, b in ((low, x), (x, high)) if a is not None and b is not None]
    return ops.where(functools.reduce(operator.and_, tests), x, clamped)


def _clamp_min(x: torch.Tensor, low: float, _: None) -> torch.Tensor:
    return x.clamp_min(low)


def _clamp_max(x: torch.Tensor, _: None, high: float) -> torch.Tensor:
    return x.clamp_max(high)


rule("clamp", "result", "numbers")(functools.partial(clamp, torch.clamp))
rule("clamp_min", "result", "numbers")(lambda x, low: clamp(_clamp_min, x, low, None))
rule("clamp_max", "result", "numbers")(lambda x, high: clamp(_clamp_max, x, None, high))
