"""The rules for arithmetic, comparisons and other elementwise functions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .... import ops
from ....core.dispatch import is_differentiated
from ....core.tensor import Tensor
from ....ops.math.arithmetic import copysign, trunc
from ..aten_rules import require, rule
from .gradients import with_gradients

for _name in "reciprocal rsqrt sqrt".split():
    rule(_name, "result", "fractions")(getattr(ops, _name))
for _name in "ceil floor relu round square".split():
    rule(_name, "result", "numbers")(getattr(ops, _name))
for _name in "eq ne lt le gt ge".split():
    rule(f"{_name}.Tensor {_name}.Scalar", "common", "any")(getattr(operator, _name))
for _name in "isnan isinf isfinite logical_not logical_and logical_or logical_xor".split():
    rule(_name, takes="any")(getattr(ops, _name))
for _name in "and or xor".split():
    _names = f"__{_name}__.Tensor __{_name}__.Scalar bitwise_{_name}.Tensor bitwise_{_name}.Scalar"
    rule(f"{_names} bitwise_{_name}.Scalar_Tensor", "result", "any")(
        getattr(operator, f"__{_name}__")
    )
for _name, _shift in ("left", "lshift"), ("right", "rshift"):
    _names = " ".join(
        f"bitwise_{_name}_shift.{x}" for x in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    )
    rule(f"{_names} __{_shift}__.Tensor __{_shift}__.Scalar", "result", "numbers")(
        getattr(operator, _shift)
    )
rule("isposinf", takes="any")(lambda x: ops.isinf(x) & (x > 0))
rule("isneginf", takes="any")(lambda x: ops.isinf(x) & (x < 0))
rule("trunc", "result", "numbers")(trunc)
rule("frac")(lambda x: x - trunc(ops.stop_gradient(x)))
rule("sign sgn", takes="numbers")(lambda x: ops.sign(ops.where(ops.isnan(x), 0, x)))
rule("copysign.Tensor copysign.Scalar", "result", "fractions")(copysign)
rule("deg2rad", "result", "fractions")(lambda x: x * (math.pi / 180))
rule("rad2deg", "result", "fractions")(lambda x: x * (180 / math.pi))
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
def absolute(x: Tensor) -> Tensor:
    """PyTorch's gradient at NaN is zero, which lets a loss mask out targets that are missing."""
    if not is_differentiated(x):
        return abs(x)
    is_nan = ops.isnan(x)
    return ops.where(is_nan, math.nan, abs(ops.where(is_nan, 0, x)))


@rule("pow.Tensor_Scalar", "result", "numbers")
def _power(x: Tensor, exponent: float) -> Tensor:
    require(x._is_float or exponent >= 0, "a negative power of integers")
    require(not isinstance(exponent, bool), "a boolean power")  # whose traced dtype may be wrong
    require(exponent != 0, "the power 0")  # whose gradient is zero even at NaN
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}  # which differ from a power at -0 and -inf
    return roots[exponent](x) if exponent in roots else ops.pow(x, exponent)


@rule("pow.Scalar", "result", "fractions")
def _exponential(base: float, x: Tensor) -> Tensor:
    require(base > 0, "a base that is not positive")
    return ops.pow(base, x)


def _power_by_exponent(g: Tensor, _: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    is_flat = (base == 0) & (exponent >= 0)
    out = _tensor_power(base, exponent)  # so that second derivatives follow these formulas too
    return g * ops.where(is_flat, 0, out * ops.log(ops.where(is_flat, 1, base)))


def _power_by_base(g: Tensor, _: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    is_flat = exponent == 0
    return ops.where(is_flat, 0, g * (exponent * ops.where(is_flat, 1, base) ** (exponent - 1)))


_tensor_power = with_gradients(ops.pow, _power_by_base, _power_by_exponent)
rule("pow.Tensor_Tensor", "result", "fractions", bfloat16=False)(_tensor_power)


@rule("lerp.Scalar lerp.Tensor", "result")
def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """It goes from the nearer end, so that a weight of 1 gives exactly `end`."""
    gap = end - start
    if isinstance(weight, Tensor):
        return ops.where(abs(weight) < 0.5, start + gap * weight, end - gap * (1 - weight))
    result: Tensor = start + gap * weight if abs(weight) < 0.5 else end - gap * (1 - weight)
    return result


@rule("round.decimals", "result")
def _round(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return ops.round(x / scale) * scale if decimals < 0 else ops.round(x * scale) / scale


@rule("nan_to_num", "keyword", "any")
def _nan_to_num(x: Tensor, *given: float | None, dtype: str) -> Tensor:
    if not x._is_float:
        return x
    largest = torch.finfo(getattr(torch, dtype)).max
    nan, high, low = (
        b if a is None else a for a, b in zip(given, (0, largest, -largest), strict=True)
    )
    return ops.nan_to_num(x, nan=nan, posinf=high, neginf=low)


@rule("masked_fill.Scalar masked_fill.Tensor", takes="any")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):  # PyTorch checks that its value fits
        require(value.dtype == x.dtype, "a value of another dtype")
    return ops.where(mask, ops.astype(value, x.dtype), x)


@functools.cache
def _splits_ties(op: Callable[..., torch.Tensor]) -> bool:
    """Whether the installed PyTorch halves the gradient of equal operands, as newer ones do."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return torch.autograd.grad(op(x, x.detach()), x)[0].item() != 1


def _skipping_nan(
    theirs: Callable[..., torch.Tensor], ours: Callable[..., Tensor], a: Tensor, b: Tensor
) -> Tensor:
    best = ours(a, b)
    if not _splits_ties(theirs):
        best = ops.where(best == a, a, b)
    return ops.where(ops.isnan(b), a, ops.where(ops.isnan(a), b, best))


rule("fmax", "result", "any")(functools.partial(_skipping_nan, torch.fmax, ops.maximum))
rule("fmin", "result", "any")(functools.partial(_skipping_nan, torch.fmin, ops.minimum))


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


@functools.cache
def _slopes_at_tensor_bounds() -> list[list[float]]:
    """Those of the installed PyTorch, by each operand of `clamp`, where some are equal."""
    with torch.inference_mode(False), torch.enable_grad():
        points = [0.0, 1, 0, -1, 1], [0.0, 0, 0, 0, 0], [1.0, 1, 0, 0, 0]
        operands = [torch.tensor(each, device="cpu", requires_grad=True) for each in points]
        return [g.tolist() for g in torch.autograd.grad(torch.clamp(*operands).sum(), operands)]


_clamp_between = with_gradients(
    ops.clip,
    lambda g, _, x, low, high: ops.where((x >= low) & (x <= high), g, 0),
    lambda g, _, x, low, high: ops.where((x < low) & (low < high), g, 0),
    lambda g, _, x, low, high: ops.where((x > high) | (high < low), g, 0),
)


@rule("clamp.Tensor clamp_min.Tensor", "result", "numbers")
def _clamp_to_tensors(x: Tensor, low: Tensor | None, high: Tensor | None = None) -> Tensor:
    if not x._is_float:
        return ops.clip(x, low, high)
    known = [[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 1]]
    require(_slopes_at_tensor_bounds() == known, "this PyTorch's gradient at a bound")
    return _clamp_between(x, -math.inf if low is None else low, math.inf if high is None else high)


rule("clamp_max.Tensor", "result", "numbers")(lambda x, high: _clamp_to_tensors(x, None, high))
