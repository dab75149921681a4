"""Tensors from data."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.batching import by_broadcasting
from ..core.context import changed, context
from ..core.device import CPU, foreign_gpu_array, resolve
from ..core.dispatch import IDENTITY, Op, moved
from ..core.op import ANY_DTYPE, PASS
from ..core.promotion import convert, promote
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor, wrap
from ..core.typing import DeviceLike, DTypeLike, NumpyArray, TensorLike
from ..kernels.arrays.array import DTYPE_NAMES, has_stray_bytes
from ..kernels.arrays.dlpack import to_ndarray
from ..kernels.arrays.foreign import is_on_gpu
from ..kernels.launchers.elementwise import copy
from .shape.manipulation import stack

_STRAY_BYTES = "from_dlpack: only a copy can make a tensor of booleans whose bytes are not 0 or 1"
COPYING = Op(
    "tensor",
    copy,
    vjp=[PASS],
    jvp="linear",
    decomposition=lambda x: x,
    dtypes=ANY_DTYPE,
    batch=by_broadcasting,
)


def tensor(
    data: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor with a copy of `data`. Made of tensors, or lists of them, it is differentiable.

    Arrays keep their dtype, or widen to one that tensors have. Python floats become float32,
    unless `set_default_dtype` says otherwise.
    """
    return made("tensor", data, dtype, device, COPYING)


def asarray(
    data: TensorLike, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """Like `tensor`, but shares the memory of `data` where it can. Do not write to it later."""
    return made("asarray", data, dtype, device, None)


def made(
    name: str, data: Any, dtype: DTypeLike | None, device: DeviceLike | None, copying: Op | None
) -> Tensor:
    """Without an op for `copying`, the tensor shares the memory of `data` where it can."""
    if not isinstance(data, Tensor) and is_on_gpu(data):
        data = _from_gpu(name, data, True)
    device = context().device if device is None else resolve(device)
    with changed(device=None):
        result = convert(name, data, dtype, share=copying is None)
        result = result if device is None else moved(result, device)
        if result is data and copying is not None:
            return copying(result)
    return result if type(result) is Tensor else IDENTITY(result)


def from_dlpack(data: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's. Do not write to that afterwards.

    With `copy`, on another `device`, or with a dtype that must widen, it has its own.
    `copy=False` refuses that.
    """
    target, may_copy = None if device is None else resolve(device), copy is None or bool(copy)
    shared = _shared(data, target is CPU, may_copy)
    if target is not None and target is not shared.device:
        if not may_copy:
            raise BufferError(f"from_dlpack: only a copy can go from {shared.device} to {device}")
        return moved(shared, target)
    return COPYING(shared) if copy else shared


def _shared(data: Any, to_cpu: bool, may_copy: bool) -> Tensor:
    if isinstance(data, Tensor):
        return asarray(data, device=None if may_copy else data.device)
    if isinstance(data, np.ndarray) and data.dtype.name == "bfloat16":  # NumPy exports none
        return _from_host(data, may_copy)
    if not hasattr(data, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(data).__name__} has no __dlpack__ method")
    on_gpu = is_on_gpu(data)
    if to_cpu or not (on_gpu or may_copy):
        try:
            values = to_ndarray(
                data, device="cpu" if to_cpu else None, copy=None if may_copy else False
            )
        except TypeError:  # a producer of DLPack's first version, which takes no such requests
            pass
        except (BufferError, NotImplementedError):
            if not (on_gpu and may_copy):  # we can still fetch it from the GPU ourselves
                raise
        else:
            return _from_host(values, may_copy)
    if on_gpu:
        return _from_gpu("from_dlpack", data, may_copy)
    return _from_host(to_ndarray(data), may_copy)


def _from_gpu(name: str, data: Any, may_copy: bool) -> Tensor:
    """Kernels need True to be the byte 1, and checking the bytes would wait for the GPU."""
    shared = wrap(foreign_gpu_array(name, data, may_copy))
    if shared.dtype != bool:
        return shared
    with changed(device=None):
        numbers = shared.astype(np.uint8)
        if may_copy:
            return numbers != 0
        if (numbers > 1).any():
            raise BufferError(_STRAY_BYTES)
    return shared


def _from_host(values: NumpyArray, may_copy: bool) -> Tensor:
    if not may_copy and not (values.dtype.name in DTYPE_NAMES and values.flags.aligned):
        what = values.dtype if values.flags.aligned else "unaligned"
        raise BufferError(f"from_dlpack: only a copy can make a tensor of {what} values")
    if not may_copy and values.dtype == bool and has_stray_bytes(values):
        raise BufferError(_STRAY_BYTES)
    return convert("from_dlpack", values, share=True)


def stack_nested(name: str, data: Any) -> Tensor:
    """One tensor from nested lists that hold some."""

    def stacked(item: Any) -> Any:
        return item if isinstance(item, Tensor) else stack([stacked(each) for each in item])

    leaves, structure = flatten(name, data)
    try:
        result: Tensor = stacked(unflatten(structure, promote(name, *leaves)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return result
