"""Sharing GPU memory with other libraries, by DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import dlpack as _dlpack
from ...arrays.array import DTYPE_NAMES, Array
from ...arrays.planning import alias, planned
from ...launchers.elementwise import copy
from . import driver
from .gpu import STREAM, Gpu, gpu_at
from .memory import Borrowed

_HOST, _CUDA = 1, 2  # in DLPack's numbering
_UNORDERED = -1


class CudaArray:
    """An array on a GPU. Other libraries take it by DLPack or the CUDA array interface."""

    def __init__(self, gpu: Gpu, array: Array) -> None:
        self._gpu, self._array = gpu, alias(array)
        self.shape, self.dtype = array.shape, array.dtype

    def copy_to_host(self) -> NDArray[Any]:
        """The values, in a new NumPy array."""
        with self._gpu as gpu:
            return gpu.download(self._array)

    def __repr__(self) -> str:
        return f"CudaArray(shape={self.shape}, dtype={self.dtype}, device=cuda:{self._gpu.index})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        array = self._array
        with self._gpu as gpu:
            gpu.check()
            address = gpu.address(array) if array.size else 0
        return {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "strides": None
            if array.contiguous
            else tuple(x * array.dtype.itemsize for x in array.strides),
            "data": (address, False),  # PyTorch refuses what is marked read-only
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
            return self.copy_to_host().__dlpack__()
        stream = STREAM if stream is None else operator.index(stream)
        if stream == 0 or stream < _UNORDERED:
            raise ValueError(f"__dlpack__: {stream} names no CUDA stream; 1 is the default one")
        array, reversed_view = self._array, any(step < 0 for step in self._array.strides)
        if reversed_view and copy is False:
            raise BufferError("__dlpack__: a reversed view can only be exported as a copy")
        with self._gpu as gpu:
            gpu.check()
            if copied := bool(copy or reversed_view):
                array = _copy_of(gpu, array)
            address = gpu.address(array) if array.size else 0
            if stream != _UNORDERED:
                gpu.order(STREAM, stream)
        versioned = max_version is not None and max_version[0] >= 1
        described = address, array.shape, array.strides, array.dtype, self.__dlpack_device__()
        return _dlpack.export(alias(array), *described, versioned, copied)


def _copy_of(gpu: Gpu, array: Array) -> Array:
    with gpu.planned():
        return copy(array)


class _Description(NamedTuple):
    """What either protocol says of an array. Strides count elements, and None means row-major."""

    owner: object
    address: int
    shape: Sequence[int]
    strides: Sequence[int] | None
    dtype: np.dtype[Any]
    gpu_index: int
    writable: bool


class Shared:
    """Another library's array, for work on our stream."""

    def __init__(self, name: str, data: Any, may_copy: bool = True) -> None:
        self.stream: int | None = None
        if isinstance(data, CudaArray):
            self.gpu, self.array, self.writable = data._gpu, alias(data._array), True
            return
        owner, address, shape, steps, dtype, index, self.writable = (
            self._by_dlpack(data, may_copy)
            if hasattr(data, "__dlpack__")
            else self._by_interface(name, data)
        )
        if dtype.name not in DTYPE_NAMES or dtype.name == "bfloat16" or not dtype.isnative:
            raise TypeError(
                f"{name}: a CUDA array of {dtype} must first be converted by its library"
            )
        if address % dtype.itemsize:
            raise ValueError(f"{name}: the CUDA array's elements are not aligned")
        self.gpu, self.array = gpu_at(index), planned(shape, dtype, steps)
        self.array.storage.buffer = Borrowed(address - self.array.start, owner)
        if self.stream is not None:
            with self.gpu as gpu:
                gpu.order(self.stream, STREAM)

    def hand_back(self) -> None:
        """Make the producer's stream wait for the work that has been issued on the array."""
        if self.stream is not None:
            self.gpu.order(STREAM, self.stream)

    @staticmethod
    def _by_dlpack(data: Any, may_copy: bool) -> _Description:
        options = {} if may_copy else {"copy": False}
        try:
            capsule = data.__dlpack__(stream=STREAM, max_version=(1, 0), **options)
        except TypeError:  # a producer of the first version
            capsule = data.__dlpack__(stream=STREAM)
        owner, address, shape, steps, dtype, (_, index), writable = _dlpack.consume(capsule)
        return _Description(owner, address, shape, steps, dtype, index, writable)

    def _by_interface(self, name: str, data: Any) -> _Description:
        given = data.__cuda_array_interface__
        (address, read_only), dtype = given["data"], np.dtype(given["typestr"])
        strides, self.stream = given.get("strides"), given.get("stream")
        if given.get("mask") is not None or self.stream == 0:
            raise ValueError(f"{name}: a CUDA array may have no mask, and its stream may not be 0")
        if strides is not None and any(step % max(dtype.itemsize, 1) for step in strides):
            raise ValueError(f"{name}: the CUDA array's elements are not aligned")
        if strides is not None and len(strides) != len(given["shape"]):
            raise ValueError(f"{name}: strides {strides} do not fit shape {given['shape']}")
        steps, index = strides and [step // max(dtype.itemsize, 1) for step in strides], 0
        if 0 not in given["shape"]:
            ordinal = driver.CONSTANTS["POINTER_ATTRIBUTE_DEVICE_ORDINAL"]
            try:
                index = driver.load().ask(
                    "cuPointerGetAttribute", ordinal, address, kind=ctypes.c_int
                )
            except driver.DriverError:
                raise ValueError(f"{name}: the CUDA array does not point to GPU memory") from None
        return _Description(
            data, address or 0, given["shape"], steps or None, dtype, index, not read_only
        )
