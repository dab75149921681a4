"""PyTorch's initialisers. Each assigns new values to a Variable, and returns it."""

from __future__ import annotations

import math
from statistics import NormalDist

import numpy as np

from .. import ops, random
from .._public import export_functions, publish
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.arguments import real

_GAINS = dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d", "sigmoid"], 1.0)
_GAINS |= {"conv_transpose1d": 1.0, "conv_transpose2d": 1.0}
_GAINS |= {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _shape(weight: Variable, least_axes: int = 0) -> tuple[int, ...]:
    if not isinstance(weight, Variable):
        raise TypeError(f"nn.init: expected a Variable, got {type(weight).__name__}")
    if weight.ndim < least_axes:
        raise ValueError(f"nn.init: expected at least {least_axes} axes, got shape {weight.shape}")
    return weight.shape


def _assigned(weight: Variable, values: TensorLike) -> Variable:
    return weight.assign(ops.broadcast_to(values, _shape(weight)))


def _fans(weight: Variable) -> dict[str, int]:
    outputs, inputs, *window = _shape(weight, 2)
    taps = math.prod(window)
    return {"fan_in": max(inputs * taps, 1), "fan_out": max(outputs * taps, 1)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a deviation that suits an activation. `param` is a leaky relu's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + real("the slope", 0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: there is no gain for {nonlinearity!r}")
    return _GAINS[nonlinearity]


def constant_(weight: Variable, val: float) -> Variable:
    """One value everywhere."""
    return _assigned(weight, ops.full(_shape(weight), val, weight.dtype))


def zeros_(weight: Variable) -> Variable:
    """Zeros."""
    return constant_(weight, 0)


def ones_(weight: Variable) -> Variable:
    """Ones."""
    return constant_(weight, 1)


def uniform_(weight: Variable, a: float = 0.0, b: float = 1.0) -> Variable:
    """Evenly from `a` up to `b`."""
    return _assigned(weight, random.uniform(_shape(weight), low=a, high=b))


def normal_(weight: Variable, mean: float = 0.0, std: float = 1.0) -> Variable:
    """From a normal distribution."""
    return _assigned(weight, random.normal(_shape(weight), mean=mean, std=std))


def trunc_normal_(
    weight: Variable, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Variable:
    """From the part of a normal distribution that lies between the values `a` and `b`."""
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: expected std > 0 and a < b, got {std}, {a} and {b}")
    bell = NormalDist(mean, std)
    low, high = max(bell.cdf(a), math.ulp(0)), bell.cdf(b)
    if not low < high:
        raise ValueError(f"trunc_normal_: {a} to {b} is too far from the mean")
    chances: Tensor = random.uniform(_shape(weight), low=low, high=high, dtype="float64")
    values = np.vectorize(bell.inv_cdf, otypes=[float])(chances.numpy())
    return _assigned(weight, np.clip(values, a, b))


def _xavier_deviation(weight: Variable, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(weight).values()))


def xavier_uniform_(weight: Variable, gain: float = 1.0) -> Variable:
    """Evenly, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_deviation(weight, gain)
    return uniform_(weight, -bound, bound)


def xavier_normal_(weight: Variable, gain: float = 1.0) -> Variable:
    """Normally, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(weight, 0, _xavier_deviation(weight, gain))


def _kaiming_deviation(weight: Variable, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(weight)):
        raise ValueError(f"nn.init: mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


def kaiming_uniform_(
    weight: Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Variable:
    """Evenly, with the deviation `gain / sqrt(fan)`. `a` is a leaky relu's slope."""
    bound = math.sqrt(3) * _kaiming_deviation(weight, a, mode, nonlinearity)
    return uniform_(weight, -bound, bound)


def kaiming_normal_(
    weight: Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Variable:
    """Normally, with the deviation `gain / sqrt(fan)`. `a` is a leaky relu's slope."""
    return normal_(weight, 0, _kaiming_deviation(weight, a, mode, nonlinearity))


def orthogonal_(weight: Variable, gain: float = 1.0) -> Variable:
    """A random matrix with orthonormal rows or columns, over the first axis and the rest."""
    rows, columns = _shape(weight, 2)[0], math.prod(weight.shape[1:])
    draws = random.normal((max(rows, columns), min(rows, columns)), dtype="float64")
    q, r = np.linalg.qr(draws.numpy())
    q = gain * q * np.sign(np.diag(r))  # the signs make the distribution uniform
    return _assigned(weight, (q.T if rows < columns else q).reshape(weight.shape))


export_functions(globals())
publish(globals())
