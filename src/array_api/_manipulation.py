"""The standard's functions that rearrange and pick elements, and its products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import linalg, ops
from .._public import export_functions
from ..core.promotion import as_tensor
from ..core.tensor import Tensor
from ..core.typing import Axis, Shape, TensorLike
from ..ops.arguments import named
from ._wrapping import alias


@named
def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    """The tensors, each repeated to the shape that they all broadcast to."""
    tensors = [as_tensor("broadcast_arrays", x) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return [ops.broadcast_to(x, shape) for x in tensors]


def broadcast_to(x: TensorLike, /, shape: Shape) -> Tensor:
    """Repeat `x` to a shape, without copying it."""
    return ops.broadcast_to(x, shape)


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have. With `axis=None` they are flattened first."""
    return ops.concat(arrays, axis)


def expand_dims(x: TensorLike, /, axis: int = 0) -> Tensor:
    """Insert an axis of size one."""
    return ops.expand_dims(x, axis)


def flip(x: TensorLike, /, *, axis: Axis = None) -> Tensor:
    """Reverse the given axes, or all of them."""
    return ops.flip(x, axis)


def moveaxis(x: TensorLike, source: Shape, destination: Shape, /) -> Tensor:
    """Move axes to new places, and keep the others in order."""
    return ops.moveaxis(x, source, destination)


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """Put the axes in the order `axes`."""
    return ops.permute_dims(x, axes)


def repeat(x: TensorLike, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Repeat each element along an axis, or of the flattened tensor. Counts may differ."""
    return ops.repeat(x, repeats.tolist() if isinstance(repeats, Tensor) else repeats, axis)


def reshape(x: TensorLike, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. `copy` does nothing, as tensors never change."""
    return ops.reshape(x, shape)


def roll(x: TensorLike, /, shift: Shape, *, axis: Axis = None) -> Tensor:
    """Shift elements along axes, and bring those that fall off in at the other end."""
    return ops.roll(x, shift, axis)


def squeeze(x: TensorLike, /, axis: Shape) -> Tensor:
    """Remove the given axes of size one."""
    return ops.squeeze(x, axis)


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return ops.stack(arrays, axis)


def tile(x: TensorLike, repetitions: Shape, /) -> Tensor:
    """Repeat the whole tensor along each axis."""
    return ops.tile(x, repetitions)


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis, each without that axis."""
    return ops.unstack(x, axis)


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """Pick slices along an axis, or elements of the flattened tensor."""
    return ops.take(x, indices, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Pick one element along an axis for each index."""
    return ops.take_along_axis(x, indices, axis)


matmul = alias(linalg.matmul)
matrix_transpose = alias(linalg.matrix_transpose)
tensordot = alias(linalg.tensordot)
vecdot = alias(linalg.vecdot)


export_functions(globals())
