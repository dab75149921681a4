"""The CPU's elementwise formulas. Each takes three operands and a parameter, needed or not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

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
    "add": lambda a, b, c, p: a + b,
    "subtract": lambda a, b, c, p: a - b,
    "multiply": lambda a, b, c, p: a * b,
    "maximum": lambda a, b, c, p: larger(a, b),
    "minimum": lambda a, b, c, p: smaller(a, b),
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
    "pow": _whole_power,
    "floor_divide": lambda a, b, c, p: 0 if b == 0 else -a if b == -1 else a // b,
    "remainder": lambda a, b, c, p: 0 if b == 0 or b == -1 else a % b,
}


def _of_reals(real: Any) -> Formulas:
    zero, half, one, two = real(0), real(0.5), real(1), real(2)
    # Beyond these a gate is fully open or shut, and its powers do not overflow.
    near, far = real(40), real(800)
    root_half, bell_height = real(math.sqrt(0.5)), real(1 / math.sqrt(2 * math.pi))
    linear, cubic = real(math.sqrt(8 / math.pi)), real(0.044715 * math.sqrt(8 / math.pi))

    @device_function
    def sigmoid(x: Any) -> Any:
        small = maths.exp(-abs(x))
        return (small if x < zero else one) / (one + small)

    @device_function
    def soft_excess(x: Any) -> Any:
        return maths.log1p(maths.exp(-abs(x)))

    @device_function
    def normal_cdf(x: Any) -> Any:
        return half * maths.erfc(-x * root_half)

    @device_function
    def down(x: Any) -> Any:
        return real(maths.floor(x))

    @device_function
    def nearest(x: Any) -> Any:
        low = down(x)
        up = x - low > half or (x - low == half and low != two * down(low * half))
        return maths.copysign(low + one if up else low, x)

    @device_function
    def strong_product(a: Any, b: Any) -> Any:
        """Zero times an infinity is zero. A NaN still spreads."""
        return zero if a * b != a * b and a + b == a + b else a * b

    @device_function
    def sigmoid_cross_entropy_of(x: Any, target: Any) -> Any:
        return strong_product(x, (one if x > zero else zero) - target) + soft_excess(x)

    def remainder(a: Any, b: Any, c: Any, p: Any) -> Any:
        rest = maths.fmod(a, b)
        return maths.copysign(rest + b if rest * maths.copysign(one, b) < zero else rest, b)

    def floor_divide(a: Any, b: Any, c: Any, p: Any) -> Any:
        rest = maths.fmod(a, b)
        wraps = one if rest * maths.copysign(one, b) < zero else zero
        return a / b if b == zero else maths.copysign(nearest((a - rest) / b) - wraps, a / b)

    def huber(a: Any, b: Any, c: Any, p: Any) -> Any:
        inner = smaller(abs(a - b), p)
        return inner * (abs(a - b) - half * inner)

    def silu_grad(a: Any, b: Any, c: Any, p: Any) -> Any:
        x = smaller(larger(b, -far), far)
        gate = sigmoid(x)
        return a * gate * (one + x * (one - gate))

    def gelu_grad(a: Any, b: Any, c: Any, p: Any) -> Any:
        x = smaller(larger(b, -near), near)
        return a * (normal_cdf(x) + x * bell_height * maths.exp(-half * x * x))

    def gelu_tanh_grad(a: Any, b: Any, c: Any, p: Any) -> Any:
        x = smaller(larger(b, -near), near)
        gate = sigmoid(x * (linear + cubic * x * x))
        return a * gate * (one + x * (linear + real(3) * cubic * x * x) * (one - gate))

    def finish_product(a: Any, b: Any, c: Any, p: Any) -> Any:
        """A product and its addend, through relu if `p` says so, and then through its mask."""
        return zero if c <= zero or (p > zero and a + b < zero) else a + b

    named = remainder, floor_divide, huber, silu_grad, gelu_grad, gelu_tanh_grad, finish_product
    return {function.__name__: function for function in named} | {
        "negative": lambda a, b, c, p: -a,
        "divide": lambda a, b, c, p: a / b,
        "div_no_nan": lambda a, b, c, p: zero if b == zero else a / b,
        "square": lambda a, b, c, p: a * a,
        "cube": lambda a, b, c, p: a * a * a,
        "pow": lambda a, b, c, p: maths.pow(a, b),
        "sqrt": lambda a, b, c, p: maths.sqrt(a),
        "rsqrt": lambda a, b, c, p: one / maths.sqrt(a),
        "reciprocal": lambda a, b, c, p: one / a,
        "abs": lambda a, b, c, p: abs(a),
        "sign": lambda a, b, c, p: maths.copysign(one, a) if abs(a) > zero else abs(a),
        "floor": lambda a, b, c, p: down(a),
        "ceil": lambda a, b, c, p: -down(-a),
        "round": lambda a, b, c, p: nearest(a),
        "clip": lambda a, b, c, p: smaller(larger(a, b), c),
        "exp": lambda a, b, c, p: maths.exp(a),
        "expm1": lambda a, b, c, p: maths.expm1(a),
        "log": lambda a, b, c, p: maths.log(a),
        "log1p": lambda a, b, c, p: maths.log1p(a),
        "logaddexp": lambda a, b, c, p: larger(a, b) + soft_excess(zero if a == b else a - b),
        "sin": lambda a, b, c, p: maths.sin(a),
        "cos": lambda a, b, c, p: maths.cos(a),
        "tanh": lambda a, b, c, p: maths.tanh(a),
        "tanh_grad": lambda a, b, c, p: a * (one - b * b),
        "erf": lambda a, b, c, p: maths.erf(a),
        "relu": lambda a, b, c, p: larger(a, zero),
        "relu_grad": lambda a, b, c, p: zero if b <= zero else a,
        "leaky_relu": lambda a, b, c, p: a if a > zero else a * p,
        "leaky_relu_grad": lambda a, b, c, p: a if b > zero else a * p,
        "sigmoid": lambda a, b, c, p: sigmoid(a),
        "sigmoid_grad": lambda a, b, c, p: a * (b * (one - b)),
        "silu": lambda a, b, c, p: larger(a, -far) * sigmoid(a),
        "softplus": lambda a, b, c, p: larger(a, zero) + soft_excess(a),
        "gelu": lambda a, b, c, p: larger(a, -near) * normal_cdf(a),
        "gelu_tanh": lambda a, b, c, p: larger(a, -near) * sigmoid(a * (linear + cubic * a * a)),
        "sigmoid_cross_entropy": lambda a, b, c, p: sigmoid_cross_entropy_of(a, b),
        "squared_difference": lambda a, b, c, p: (a - b) * (a - b),
        "centered_product": lambda a, b, c, p: strong_product(a - b, c),
        "strong_multiply": lambda a, b, c, p: strong_product(a, b),
        "scaled_ratio": lambda a, b, c, p: (zero if b == zero else a / b) * c,
        "multiply_add": lambda a, b, c, p: a * b + c,
    }


@functools.cache
def formulas_for(dtype: str) -> Formulas:
    """Integers of any width are worked on as int64."""
    own = _of_reals(np.dtype(dtype).type) if dtype.startswith("float") else _WHOLE
    return {name: device_function(formula) for name, formula in (_ANY_DTYPE | own).items()}
