"""The standard's creation functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import ops
from .._public import export_functions
from ..core.device import CPU
from ..core.promotion import as_tensor
from ..core.tensor import Tensor
from ..core.typing import DeviceLike, Shape, TensorLike
from ..kernels.arrays.foreign import is_on_gpu
from ..ops import conversion
from ..ops.arguments import named


def _is_shared(result: Tensor, data: Any) -> bool:
    if isinstance(data, Tensor):
        return result.dtype == data.dtype and result.device is data.device
    if isinstance(data, int | float | list | tuple | range) or result.device is not CPU:
        return False
    return result.size == 0 or np.may_share_memory(result.numpy(), np.asarray(data))


@named
def asarray(
    obj: Any,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor that shares the memory of `obj` where it can. `copy` demands or forbids a copy."""
    if copy:
        return conversion.tensor(obj, dtype, device)
    if copy is not None and not isinstance(obj, Tensor) and is_on_gpu(obj):
        obj = conversion.from_dlpack(obj, copy=False)
    result = conversion.asarray(obj, dtype, device)
    if copy is not None and not _is_shared(result, obj):
        raise ValueError(
            f"only a copy makes this {type(obj).__name__} {result.dtype} on {result.device}"
        )
    return result


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's. Do not write to that afterwards."""
    return conversion.from_dlpack(x, device=device, copy=copy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """Evenly spaced values from `start` to just short of `stop`."""
    return ops.arange(start, stop, step, dtype, device=device)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    return ops.linspace(start, stop, num, endpoint=endpoint, dtype=dtype, device=device)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal that lies `k` above the main one."""
    return ops.eye(n_rows, n_cols, k, dtype, device=device)


def full(
    shape: Shape,
    fill_value: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """A tensor whose elements are all `fill_value`."""
    return ops.full(shape, fill_value, dtype, device=device)


def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`full`, with the shape and dtype of `x`."""
    return ops.full_like(x, fill_value, dtype, device=device)


def zeros(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of zeros."""
    return ops.zeros(shape, dtype, device=device)


def zeros_like(
    x: TensorLike, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`zeros`, with the shape and dtype of `x`."""
    return ops.zeros_like(x, dtype, device=device)


def ones(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of ones."""
    return ops.ones(shape, dtype, device=device)


def ones_like(
    x: TensorLike, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`ones`, with the shape and dtype of `x`."""
    return ops.ones_like(x, dtype, device=device)


@named
def empty(
    shape: Shape, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor of zeros, since none can be filled in later."""
    return ops.zeros(shape, dtype, device=device)


@named
def empty_like(
    x: TensorLike, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`empty`, with the shape and dtype of `x`."""
    return ops.zeros_like(x, dtype, device=device)


@named
def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> list[Tensor]:
    """The coordinates of the grid that the vectors span. With "xy", the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors, axes = [as_tensor("meshgrid", x) for x in arrays], list(range(len(arrays)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [vectors[axis].size for axis in axes]
    return [
        ops.broadcast_to(ops.reshape(x, (x.size, *[1] * (len(axes) - axis - 1))), shape)
        for x, axis in zip(vectors, axes, strict=True)
    ]


def tril(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Zero what lies above diagonal `k` of each matrix."""
    return ops.tril(x, k)


def triu(x: TensorLike, /, *, k: int = 0) -> Tensor:
    """Zero what lies below diagonal `k` of each matrix."""
    return ops.triu(x, k)


export_functions(globals())
