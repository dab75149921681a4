"""The rules for remainders, and for quotients that are rounded to whole numbers."""

import functools
from collections.abc import Callable
from typing import Any

from .... import ops
from ....core.tensor import Tensor
from ....ops.math.arithmetic import copysign, trunc
from ..aten_rules import require, require_range, rule
from .gradients import flat, with_gradients


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder that has the sign of `a`."""
    if a._is_float:
        return copysign(abs(a) % abs(b), a)
    rest = a % b
    return ops.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _towards_zero(a: Tensor, b: Tensor) -> Tensor:
    return trunc(a / b) if a._is_float else (a - _fmod(a, b)) // b


def _divide(op: Callable[..., Tensor], a: Any, b: Any, dtype: str) -> Tensor:
    if "float" not in dtype and isinstance(b, Tensor):  # PyTorch raises an error at zero
        require_range(ops.any(b.astype(dtype) == 0), 0, 0)
    elif "float" not in dtype:
        require(b != 0, "a division of integers by zero")
    return op(ops.astype(a, dtype), ops.astype(b, dtype))


_dividing = functools.partial(rule, dtype="keyword", takes="numbers", bfloat16=False)
_truncated = with_gradients(_towards_zero, flat, flat)
_rest = with_gradients(_fmod, lambda g, *_: g, lambda g, _, a, b: -g * _truncated(a, b))
_BY_ROUNDING = {None: ops.divide, "floor": ops.floor_divide, "trunc": _truncated}

_dividing("fmod.Tensor fmod.Scalar")(functools.partial(_divide, _rest))
_dividing("remainder.Tensor remainder.Scalar")(functools.partial(_divide, ops.remainder))
_dividing("div.Tensor_mode div.Scalar_mode")(
    lambda a, b, mode, dtype: _divide(_BY_ROUNDING[mode], a, b, dtype)
)
for _names, _op in (
    ("floor_divide floor_divide.Scalar", ops.floor_divide),
    ("remainder.Scalar_Tensor", ops.remainder),
):
    _dividing(_names, differentiable=False)(functools.partial(_divide, _op))
