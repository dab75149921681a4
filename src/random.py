"""Random tensors. The generator is counter-based: a seed gives one stream at any thread count."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from . import ops
from ._public import export_functions, publish
from .core.device import resolve
from .core.placement import placed_on
from .core.promotion import as_dtype, as_float, as_tensor, convert, default_dtype
from .core.tensor import Tensor
from .core.typing import DeviceLike, Shape, TensorLike
from .kernels.arrays.array import FLOAT_NAMES, float_info, is_float_dtype, scalar
from .kernels.launchers import random as _random
from .ops.arguments import integer, integers, named, probability, real
from .ops.draws import ADVANCE, INTEGERS, RESTORE, drawing, next_draw
from .ops.math.logic import CHECK_RANGE
from .ops.math.sorting import order_random_keys

_UNIFORM = drawing("uniform", _random.uniform, "shape dtype low high", __name__)
_NORMAL = drawing("normal", _random.normal, "shape dtype mean std", __name__)
_FLOAT64 = np.dtype(np.float64)


@named
def seed(value: int) -> None:
    """Start the stream of a seed. Without one, a process starts from the system's entropy."""
    if not -(2**63) <= (value := integer("the seed", value)) < 2**64:
        raise ValueError(f"{value} does not fit in 64 bits")
    set_state([value - 2**64 * (value >= 2**63), 0])


def get_state() -> Tensor:
    """Where the stream is, as two int64 that `set_state` takes."""
    return ADVANCE(0)


def set_state(state: TensorLike) -> None:
    """Return to a state that `get_state` gave."""
    state = as_tensor("set_state", state)
    if state.shape != (2,) or state.dtype != np.int64:
        raise ValueError(f"set_state: expected two int64, not {state.dtype} of shape {state.shape}")
    RESTORE(state.to("cpu"))


def _sizes(shape: Shape, device: DeviceLike | None = None) -> tuple[int, ...]:
    """Checked before the stream moves."""
    resolve(device or "cpu")
    sizes = integers("a size", shape, 0)
    scalar(0, bool).broadcast_to(sizes)
    return sizes


def _float_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    if not is_float_dtype(chosen := as_dtype("random", dtype or default_dtype())):
        raise TypeError(f"dtype must be {' or '.join(FLOAT_NAMES)}, not {chosen}")
    return chosen


def _broadcast(
    what: str, value: TensorLike, sizes: tuple[int, ...], dtype: np.dtype[Any]
) -> Tensor:
    given = convert(what, value, dtype)
    try:
        return ops.broadcast_to(given, sizes)
    except ValueError:
        raise ValueError(f"{what} of shape {given.shape} does not fit shape {sizes}") from None


def _draw_beside(*operands: Tensor | float) -> Tensor:
    """A draw on the device that the operands are on, so that the numbers are made there."""
    devices = [x.device for x in operands if isinstance(x, Tensor) and x.device != "cpu"]
    return next_draw().to(devices[0]) if devices else next_draw()


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float | np.number)


@named
def normal(
    shape: Shape = (),
    *,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Normal values. `mean` and `std` may be tensors, which then get gradients."""
    sizes, dtype = _sizes(shape, device), _float_dtype(dtype)
    if _is_number(std) and not std >= 0:
        raise ValueError(f"std must not be negative, as {std} is")
    with placed_on(device):
        if _is_number(mean) and _is_number(std):
            return _NORMAL(next_draw(), sizes, dtype, float(mean), float(std))
        center, width = _broadcast("mean", mean, sizes, dtype), _broadcast("std", std, sizes, dtype)
        return center + width * _NORMAL(_draw_beside(center, width), sizes, dtype, 0, 1)


@named
def uniform(
    shape: Shape = (),
    *,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Values spread evenly from `low` to just short of `high`."""
    sizes, dtype = _sizes(shape, device), _float_dtype(dtype)
    low, high = real("low", low), real("high", high)
    if not 0 <= high - low <= float(float_info(dtype).max):
        raise ValueError(f"{low} to {high} is not a finite range")
    with placed_on(device):
        return _UNIFORM(next_draw(), sizes, dtype, low, high)


@named
def randint(
    shape: Shape = (), *, low: int = 0, high: int, device: DeviceLike | None = None
) -> Tensor:
    """int64 values spread evenly from `low` to `high - 1`."""
    sizes, low, high = _sizes(shape, device), integer("low", low), integer("high", high)
    if not -(2**63) <= low < high <= 2**63:
        raise ValueError(f"{low} to {high} is not a range of int64 values")
    with placed_on(device):
        return INTEGERS(next_draw(), sizes, low, high - 1)


@named
def bernoulli(
    shape: Shape = (), *, p: TensorLike = 0.5, device: DeviceLike | None = None
) -> Tensor:
    """Booleans that are true with probability `p`, a number or a tensor."""
    sizes = _sizes(shape, device)
    chance: float | Tensor
    if _is_number(p):
        chance = probability("p", p)
    else:
        given = convert("p", p, _FLOAT64)
        chance = _broadcast("p", given, sizes, _FLOAT64)
        CHECK_RANGE(given, 0.0, 1.0, "bernoulli", "p must be from 0 to 1")
    with placed_on(device):
        return _UNIFORM(_draw_beside(chance), sizes, _FLOAT64, 0.0, 1.0) < chance


@named
def permutation(x: int | TensorLike) -> Tensor:
    """The numbers below `x` in random order, or the rows of `x` shuffled."""
    rows: Any = x  # anything with a length, unless it is a count
    if not isinstance(x, list | tuple) and not np.ndim(rows):
        return order_random_keys(randint(integer("the count", x, 0), low=-(2**63), high=2**63))
    return ops.take(x, permutation(len(rows)), 0)


@named
def categorical(logits: TensorLike) -> Tensor:
    """A class for each row, drawn with the probabilities `softmax(logits)`.

    A row that holds a NaN, or nothing but -inf, is refused. Logits of +inf share all the chance.
    """
    logits = ops.stop_gradient(as_float("categorical", logits))
    if not math.prod(logits.shape[-1:] or [0]):
        raise ValueError(f"logits of shape {logits.shape} have no classes")
    top = ops.max(logits, -1, keepdims=True)
    demand = "a row must hold no NaN, and its largest logit must be above -inf"
    CHECK_RANGE(top, -sys.float_info.max, math.inf, "categorical", demand)
    # Beside a large logit, the noise would be lost in rounding.
    logits = ops.where(logits == top, 0, logits - top)
    waits = -ops.log(_UNIFORM(_draw_beside(logits), logits.shape, _FLOAT64, 0.0, 1.0))
    return ops.argmax(logits - ops.log(waits), -1)


export_functions(globals())
publish(globals())
