"""Elementwise formulas as device functions of three operands and a parameter, needed or not.

Those on floats are generated from their definitions in src/ops. This file has what they are built
on, and the formulas on integers and booleans.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.generated import float_formulas
from ..language import device_function, maths

Formulas = dict[str, Callable[[Any, Any, Any, Any], Any]]


@device_function
def larger(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return a if a > b or a != a else b


@device_function
def smaller(a: Any, b: Any) -> Any:
    return a if a < b or a != a else b


_ANY_DTYPE: Formulas = {
    "copy": lambda a, b, c, p: a,
    "cast": lambda a, b, c, p: a,
    "truth": lambda a, b, c, p: a != type(a)(0),
    "where": lambda a, b, c, p: b if a else c,
    "equal": lambda a, b, c, p: a == b,
    "not_equal": lambda a, b, c, p: a != b,
    "less": lambda a, b, c, p: a < b,
    "less_equal": lambda a, b, c, p: a <= b,
    "greater": lambda a, b, c, p: a > b,
    "greater_equal": lambda a, b, c, p: a >= b,
    "logical_not": lambda a, b, c, p: a == type(a)(0),
    "isnan": lambda a, b, c, p: a != a,
    "isinf": lambda a, b, c, p: a - a != a - a and a == a,
    "isfinite": lambda a, b, c, p: a - a == a - a,
}


def _whole_power(base: Any, exponent: int, c: Any, p: Any) -> Any:
    """A negative power is the true one with its fraction dropped."""
    if exponent < 0:
        return base if base == -1 and exponent & 1 else int(base == 1 or base == -1)
    result: Any = 1
    while exponent:
        result = np.int64(result) * np.int64(base if exponent & 1 else 1)
        base, exponent = np.int64(base) * np.int64(base), exponent >> 1
    return result


_WHOLE: Formulas = {
    "add": lambda a, b, c, p: a + b,
    "subtract": lambda a, b, c, p: a - b,
    "multiply": lambda a, b, c, p: a * b,
    "maximum": lambda a, b, c, p: larger(a, b),
    "minimum": lambda a, b, c, p: smaller(a, b),
    "pow": _whole_power,
    "bitwise_and": lambda a, b, c, p: a & b,
    "bitwise_or": lambda a, b, c, p: a | b,
    "bitwise_xor": lambda a, b, c, p: a ^ b,
    "bitwise_left_shift": lambda a, b, c, p: np.int64(a) << np.int64(b) if 0 <= b < 64 else 0,
    "bitwise_right_shift": lambda a, b, c, p: np.int64(a) >> np.int64(b if 0 <= b < 64 else 63),
    "floor_divide": lambda a, b, c, p: 0 if b == 0 else -a if b == -1 else a // b,
    "remainder": lambda a, b, c, p: 0 if b == 0 or b == -1 else a % b,
}


def _hand_written(real: type[np.floating[Any]]) -> dict[str, Callable[..., Any]]:
    """What a GPU does in its own way. Each takes the place of the body that src/ops gives it."""
    half, root_half = real(0.5), real(math.sqrt(0.5))
    return {
        "abs": lambda x: abs(x),
        "floor": lambda x: real(maths.floor(x)),
        "sqrt": lambda x: maths.sqrt(x),
        "exp": lambda x: maths.exp(x),
        "expm1": lambda x: maths.expm1(x),
        "log": lambda x: maths.log(x),
        "log1p": lambda x: maths.log1p(x),
        "sin": lambda x: maths.sin(x),
        "cos": lambda x: maths.cos(x),
        "tanh": lambda x: maths.tanh(x),
        "erf": lambda x: maths.erf(x),
        "pow": lambda a, b: maths.pow(a, b),
        "fmod": lambda a, b: maths.fmod(a, b),
        "copy_sign": lambda size, sign: maths.copysign(size, sign),
        "maximum": lambda a, b: larger(a, b),
        "minimum": lambda a, b: smaller(a, b),
        "normal_cdf": lambda x: half * maths.erfc(-x * root_half),
    }


@functools.cache
def formulas_for(dtype: str) -> Formulas:
    """Integers of any width are worked on as int64."""
    real, is_float = np.dtype(dtype).type, dtype.startswith("float")
    own = float_formulas(real, device_function, _hand_written(real)) if is_float else _WHOLE
    return {name: device_function(formula) for name, formula in (_ANY_DTYPE | own).items()}
