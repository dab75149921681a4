"""Sharing GPU memory with other libraries, by DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays import dlpack as _dlpack
from ...arrays.array import DTYPE_NAMES, Array, is_bfloat16
from ...arrays.foreign import is_on_gpu
from ...arrays.planning import alias, planned
from ...launchers import elementwise
from . import driver
from .gpu import Gpu, any_gpu, gpu_at
from .stream import STREAM, Borrowed

_HOST, _CUDA = 1, 2  # in DLPack's numbering
_UNORDERED = -1


class CudaArray:
    """An array on a GPU. Other libraries take it by DLPack or the CUDA array interface."""

    __slots__ = ("__weakref__", "_array", "_gpu", "_writable")

    def __init__(self, gpu: Gpu, array: Array, writable: bool = True) -> None:
        self._gpu, self._array, self._writable = gpu, alias(array), writable

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    def _on_gpu(self) -> tuple[Gpu, Array, bool]:
        return self._gpu, self._array, self._writable

    def copy_to_host(self) -> NDArray[Any]:
        """The values, in a new NumPy array."""
        with self._gpu as gpu:
            return gpu.download(self._array)

    def __repr__(self) -> str:
        return f"CudaArray(shape={self.shape}, dtype={self.dtype}, device=cuda:{self._gpu.index})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        array = self._array
        if is_bfloat16(array.dtype):  # an error that lets a consumer try DLPack next
            raise AttributeError("__cuda_array_interface__ has no code for bfloat16; use DLPack")
        with self._gpu as gpu:
            address = gpu.address(array) if array.size else 0
        return {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "strides": None
            if array.contiguous
            else tuple(x * array.dtype.itemsize for x in array.strides),
            "data": (address, not self._writable),
            "stream": STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (_HOST, 0) or copy is False:
                raise BufferError(f"__dlpack__: cannot export from a GPU to device {dl_device}")
            if is_bfloat16(self.dtype):
                return _dlpack.as_bfloat16(self.copy_to_host().view(np.uint16).__dlpack__())
            return self.copy_to_host().__dlpack__()
        stream = STREAM if stream is None else operator.index(stream)
        if stream == 0 or stream < _UNORDERED:
            raise ValueError(f"__dlpack__: {stream} names no CUDA stream; 1 is the default one")
        array, reversed_view = self._array, any(step < 0 for step in self._array.strides)
        if reversed_view and copy is False:
            raise BufferError("__dlpack__: a reversed view can only be exported as a copy")
        with self._gpu as gpu:
            if copied := bool(copy or reversed_view):
                with gpu.planned():
                    array = elementwise.copy(array)
            address = gpu.address(array) if array.size else 0
            if stream != _UNORDERED:
                gpu.order(STREAM, stream)
        versioned = max_version is not None and max_version[0] >= 1
        described = address, array.shape, array.strides, array.dtype, self.__dlpack_device__()
        return _dlpack.export(alias(array), *described, versioned, copied, self._writable or copied)


class Shared:
    """An array for work on our stream.

    It `needs_a_wait` after a write, if its producer's stream is unknown.
    """

    __slots__ = ("array", "gpu", "needs_a_wait", "writable")

    def __init__(self, gpu: Gpu, array: Array, writable: bool, needs_a_wait: bool = False) -> None:
        self.gpu, self.array, self.writable, self.needs_a_wait = gpu, array, writable, needs_a_wait


def share(name: str, data: Any) -> Shared | None:
    """A tensor's or a CudaArray's own array, or another library's. None if it is on the host."""
    if (own := getattr(data, "_on_gpu", None)) is not None:
        return None if (found := own()) is None else Shared(*found)
    return borrow(name, data) if is_on_gpu(data) else None


def borrow(name: str, data: Any, may_copy: bool = True) -> Shared:
    """Our stream waits for the producer's now, and the producer's for ours after each use."""
    if isinstance(data, CudaArray):
        return Shared(data._gpu, alias(data._array), data._writable)
    by_dlpack = hasattr(data, "__dlpack__")
    given, stream = _by_dlpack(data, may_copy) if by_dlpack else _by_interface(name, data)
    owner, address, shape, steps, dtype, (_, index), writable = given
    if dtype.name not in DTYPE_NAMES or not dtype.isnative:
        raise TypeError(f"{name}: a CUDA array of {dtype} must first be converted by its library")
    if address % dtype.itemsize:
        raise ValueError(f"{name}: the CUDA array's elements are not aligned")
    gpu, array = gpu_at(index), planned(shape, dtype, steps)
    array.storage.buffer = Borrowed(address - array.start, owner, stream)
    if stream is not None and not by_dlpack:
        with gpu:
            gpu.order(stream, STREAM)
    return Shared(gpu, array, writable, by_dlpack and stream is None)


def _by_dlpack(data: Any, may_copy: bool) -> tuple[Any, int | None]:
    """What `dlpack.consume` says of the array, and the producer's stream if that is known."""
    options = {} if may_copy else {"copy": False}
    try:
        capsule = data.__dlpack__(stream=STREAM, max_version=(1, 0), **options)
    except TypeError:  # a producer of the first version
        capsule = data.__dlpack__(stream=STREAM)
    given = _dlpack.consume(capsule)
    # DLPack does not name the producer's stream, but the array interface may.
    return given, getattr(data, "__cuda_array_interface__", {}).get("stream") or None


def _by_interface(name: str, data: Any) -> tuple[Any, int | None]:
    """The same, from the CUDA array interface."""
    given = data.__cuda_array_interface__
    (address, read_only), dtype = given["data"], np.dtype(given["typestr"])
    strides, stream = given.get("strides"), given.get("stream")
    if given.get("mask") is not None or stream == 0:
        raise ValueError(f"{name}: a CUDA array may have no mask, and its stream may not be 0")
    if strides is not None and any(step % max(dtype.itemsize, 1) for step in strides):
        raise ValueError(f"{name}: the CUDA array's elements are not aligned")
    if strides is not None and len(strides) != len(given["shape"]):
        raise ValueError(f"{name}: strides {strides} do not fit shape {given['shape']}")
    steps, index = strides and [step // max(dtype.itemsize, 1) for step in strides], 0
    if 0 not in given["shape"]:
        ordinal = driver.CONSTANTS["POINTER_ATTRIBUTE_DEVICE_ORDINAL"]
        with any_gpu() as gpu:
            try:
                index = gpu.driver.ask("cuPointerGetAttribute", ordinal, address, kind=ctypes.c_int)
            except driver.DriverError:
                raise ValueError(f"{name}: the CUDA array does not point to GPU memory") from None
    layout = address or 0, given["shape"], steps or None, dtype
    return (data, *layout, (_CUDA, index), not read_only), stream
