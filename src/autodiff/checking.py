"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.context import changed, context
from ..core.dispatch import IDENTITY
from ..core.promotion import as_tensor, convert
from ..core.structure import flatten
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from ..kernels.arrays.array import float_info
from ..ops.basic import filled_like
from .tape import Tape

Function = Callable[..., Any]
_STEP = 2.0**-17  # about the cube root of epsilon, which balances rounding and curvature


def _in_float64(name: str, inputs: Sequence[TensorLike]) -> list[Tensor]:
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"{name}: inputs must be a list or tuple, not {type(inputs).__name__}")
    floats = [as_tensor(name, each)._is_float for each in inputs]
    with changed(recorders=()):
        pairs = zip(inputs, floats, strict=True)
        return [
            IDENTITY(convert(name, x, "float64" if is_float else None)) for x, is_float in pairs
        ]


def _float_outputs(f: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = flatten("check_gradients", f(*inputs))[0]
    outputs = [as_tensor("check_gradients", leaf) for leaf in leaves if leaf is not None]
    return [output for output in outputs if output._is_float]


def _difference(
    f: Function, inputs: list[Tensor], index: int, element: Any, seeds: Any, scale: float
) -> tuple[float, float]:
    """A central difference of the weighted sum of outputs, and a bound on its rounding error."""
    values = inputs[index].numpy().copy()
    center, sides = values[element], []
    step = _STEP * scale * max(abs(center), 1)
    for moved in (center + step, center - step):
        values[element] = moved
        with changed(recorders=()):
            shifted = [*inputs[:index], convert("tensor", values), *inputs[index + 1 :]]
            sides.append([y.numpy() for y in _float_outputs(f, shifted)])
    slope = noise = 0.0
    for place, (up, down) in enumerate(zip(*sides, strict=True)):
        weight = 1 if seeds is None else seeds[place].numpy()
        moves = up != down
        slope += np.sum(np.where(moves, weight * np.subtract(up, down, where=moves, out=None), 0))
        size = np.where(np.isfinite(up), np.abs(weight * up), 0)
        noise += float_info(up.dtype).eps * (np.sum(size * moves) + np.max(size, initial=0))
    return slope / ((center + step) - (center - step)), 4 * noise / step


def numerical_gradient(f: Function, inputs: Sequence[TensorLike], index: int = 0) -> Tensor:
    """The gradient of `sum(f(*inputs))` by one input, from central differences in float64."""
    tensors = _in_float64("numerical_gradient", inputs)
    if not -len(tensors) <= index < len(tensors):
        raise IndexError(f"numerical_gradient: index {index} is not one of {len(tensors)} inputs")
    index %= len(tensors)
    tensors[index] = convert("numerical_gradient", tensors[index], "float64")
    gradient: NDArray[np.float64] = np.empty(tensors[index].shape)
    for element in np.ndindex(gradient.shape):
        gradient[element] = _difference(f, tensors, index, element, None, 1)[0]
    return convert("numerical_gradient", gradient)


def _gradients(f: Function, seeds: list[Tensor]) -> Function:
    """The function from the inputs of `f` to its gradients, with zeros for missing ones."""

    def gradients(*given: Tensor) -> list[Tensor]:
        inputs, tape = [IDENTITY(x) for x in given], Tape()
        for x in inputs:
            tape.follow(x)
        with changed(recorders=(*context().recorders, tape)):
            outputs = _float_outputs(f, inputs)
        found = zip(inputs, tape.backward(outputs, seeds, inputs, False), strict=True)
        return [filled_like(x, 0) if gradient is None else gradient for x, gradient in found]

    return gradients


def check_gradients(f: Function, inputs: Sequence[TensorLike], order: int = 1) -> None:
    """Raise AssertionError unless the tape agrees with central differences, up to `order`.

    Float inputs are widened to float64, and the outputs are weighted at random. Each element
    costs two calls of `f`, so keep the inputs small.
    """
    if not isinstance(order, int) or not 1 <= order <= 8:  # each multiplies the work
        raise ValueError(f"check_gradients: order must be from 1 to 8, not {order!r}")
    tensors, rng = _in_float64("check_gradients", inputs), np.random.default_rng(0)
    checked = [index for index, x in enumerate(tensors) if x._is_float]
    if not checked or not _float_outputs(f, tensors):
        raise TypeError("check_gradients: there is no float input or no float output to check")
    for level in range(1, order + 1):
        seeds = [
            convert("tensor", rng.standard_normal(y.shape)) for y in _float_outputs(f, tensors)
        ]
        gradients = _gradients(f, seeds)
        found = gradients(*tensors)
        for index in checked:
            for element, ours in np.ndenumerate(found[index].numpy()):
                # Where curvature spoils one step, a shorter one agrees.
                for scale in (1, 2.0**-6, 2.0**-12):
                    slope, noise = _difference(f, tensors, index, element, seeds, scale)
                    if scale == 1:
                        first, allowed = slope, noise
                    if abs(ours - slope) <= 1e-5 * abs(slope) + allowed:
                        break
                else:
                    raise AssertionError(
                        f"check_gradients: order {level}, input {index}, element {element}: "
                        f"the tape gives {ours:#.9g} and finite differences give {first:#.9g}"
                    )
        f = gradients
