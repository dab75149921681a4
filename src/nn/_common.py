"""Argument checks and initialisation that the layers share."""

import math
from typing import cast

from .. import random
from ..core.tensor import Tensor, Variable
from ..core.typing import Shape, TensorLike
from ..ops.arguments import integer, probability
from ..ops.conversion import tensor


def check_sizes(layer: object, least: int = 1, /, **sizes: object) -> None:
    """Raise unless every named size is an integer of at least `least`."""
    for name, size in sizes.items():
        integer(f"{type(layer).__name__}: {name}", size, least)


def per_axis(layer: object, name: str, value: Shape, axes: int, least: int = 1) -> tuple[int, ...]:
    """One size for each of `axes` axes, from an integer or a sequence."""
    sizes = tuple(value) if isinstance(value, tuple | list) else (cast(int, value),) * axes
    if len(sizes) != axes:
        raise ValueError(f"{type(layer).__name__}: {name} needs {axes} values, got {value!r}")
    for size in sizes:
        check_sizes(layer, least, **{name: size})
    return tuple(map(int, sizes))


def check_probability(layer: object, name: str, value: float) -> float:
    """`value`, which must lie between 0 and 1."""
    return probability(f"{type(layer).__name__}: {name}", value)


def check_batch_first(layer: object, batch_first: bool) -> None:
    """Accept the argument from code written for PyTorch, where it agrees with us."""
    if not batch_first:
        raise ValueError(
            f"{type(layer).__name__}: sequences are always (batch, length, features); "
            "swap the first two axes instead of passing batch_first=False"
        )


def uniform_weights(shape: tuple[int, ...], fan: float) -> Variable:
    """A parameter drawn evenly from ±1/√fan."""
    bound = 1 / math.sqrt(fan)
    return Variable(random.uniform(shape, low=-bound, high=bound))


def like_weights(x: TensorLike, weight: Variable | None) -> Tensor:
    """`x` as a tensor in the dtype of `weight`, if the layer has one."""
    dtype = None if weight is None else weight.dtype
    if not isinstance(x, Tensor):
        return tensor(x, dtype=dtype)
    return x if dtype is None or x.dtype == dtype else x.astype(dtype)
