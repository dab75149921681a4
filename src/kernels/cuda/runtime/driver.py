"""The few functions of the CUDA driver that hotgrad calls, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_ushort, c_void_p
from typing import TYPE_CHECKING, Any

from ..language import SIMULATED

if TYPE_CHECKING:
    from ..simulator.driver import SimulatedDriver

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
OUT_OF_MEMORY, UNSUPPORTED_PTX = 2, 222
PROTOTYPES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, c_void_p],
    "cuDeviceGetCount": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemsetD16Async": [c_uint64, c_ushort, c_size_t, c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, c_void_p],
    "cuGraphInstantiateWithFlags": [c_void_p, c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}
# Named as in cuda.h, without its prefix.
CONSTANTS = {
    "DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "POINTER_ATTRIBUTE_DEVICE_ORDINAL": 9,
    "STREAM_NON_BLOCKING": 1,
    "STREAM_CAPTURE_MODE_RELAXED": 2,
    "EVENT_DISABLE_TIMING": 2,
    "STREAM_LEGACY": 1,
    "LAUNCH_PARAM_BUFFER_POINTER": 1,
    "LAUNCH_PARAM_BUFFER_SIZE": 2,
}


class DriverError(RuntimeError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


_wrappers: list[object] = []


def c_address(function: Any, types: list[Any]) -> int:
    """Where C can call a library's function, or a Python one that stands in for it."""
    if not isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        stand_in = function
        function = ctypes.CFUNCTYPE(c_int, *types)(lambda *given: stand_in(*given) or 0)
        _wrappers.append(function)
    return ctypes.cast(function, c_void_p).value or 0


class Driver:
    def __init__(self, library: ctypes.CDLL | SimulatedDriver) -> None:
        self.library = library
        for name, types in PROTOTYPES.items() if isinstance(library, ctypes.CDLL) else ():
            getattr(library, name).argtypes = types

    def address_of(self, name: str) -> int:
        return c_address(getattr(self.library, name), PROTOTYPES[name])

    def error(self, name: str, status: int) -> DriverError:
        text = c_char_p()
        self.library.cuGetErrorName(status, ctypes.addressof(text))
        advice = ". Update the driver, or install an older toolkit" * (status == UNSUPPORTED_PTX)
        return DriverError(
            f"{name}: {(text.value or b'error').decode()} ({status}){advice}", status
        )

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise self.error(name, status)

    def ask(
        self, name: str, *arguments: object, kind: type[c_int] | type[c_uint64] = c_uint64
    ) -> int:
        """Call a function whose first parameter points to its answer."""
        answer = kind()
        self.call(name, ctypes.addressof(answer), *arguments)
        return int(answer.value)


@functools.cache
def load() -> Driver:
    if SIMULATED:
        from ..simulator.driver import SimulatedDriver

        return Driver(SimulatedDriver())
    try:
        driver = Driver(ctypes.CDLL(LIBRARY))
    except (OSError, AttributeError) as error:
        raise RuntimeError(
            f"'cuda' needs NVIDIA's driver, which cannot be loaded ({error}). Install a recent "
            "one with the system's package manager, or start the container with --gpus"
        ) from None
    try:
        driver.call("cuInit", 0)
    except DriverError as error:
        raise RuntimeError(
            f"'cuda' needs a GPU, and the driver has none to use ({error}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from None
    return driver
