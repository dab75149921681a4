"""The CUDA driver's functions on Numba's simulator, so that all above them runs unchanged."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from ...system.debug import POISON_PATTERN
from ..language import Program
from .threads import launch, memory, pointer_at

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONTEXT = 1, 2, 201


def _answer(address: int, value: int, kind: Any = ctypes.c_uint64) -> None:
    kind.from_address(address).value = value


def _arguments(program: Program, packed: bytes) -> list[Any]:
    values, arguments = list(program.packing.unpack(packed)), list[Any]()
    for parameter in program.parameters:
        name, _, count = parameter.strip("*]").partition("[")
        if count:
            arguments.append(tuple(values.pop(0) for _ in range(int(count))))
        elif parameter.startswith("*"):
            arguments.append(pointer_at(name, values.pop(0)))
        else:
            arguments.append(
                values.pop(0) if name == "int64" else np.dtype(name).type(values.pop(0))
            )
    return arguments


class SimulatedDriver:
    """A method that returns nothing has succeeded. Handles are places in `objects`, from 16."""

    capacity = 1 << 30

    def __init__(self) -> None:
        self.objects: list[Any] = [None] * 16
        self.contexts, self.captured = 0, dict[int, list[Callable[[], None]]]()

    def _made(self, address: int, made: Any = None) -> None:
        _answer(address, len(self.objects))
        self.objects.append(made)

    def image_of(self, program: Program) -> bytes:
        """What stands for a kernel's PTX."""
        self.objects.append(program)
        return b"%d" % (len(self.objects) - 1)

    def enqueue(self, stream: int, work: Callable[[], None]) -> None:
        if stream in self.captured:
            self.captured[stream].append(work)
        else:
            work()

    def run_kernel(self, program: Program, grid: int, count: int, packed: bytes) -> None:
        launch(program.source, grid, count, _arguments(program, packed))

    def poison(self, address: int, stream: int) -> None:
        """Fill a whole allocation, as poison mode does on the CPU."""
        words = memory.blocks[address].view(np.uint16)
        self.enqueue(stream, lambda: words.fill(POISON_PATTERN))

    def cuInit(self, flags: int) -> None:
        pass

    def cuDeviceGetCount(self, count: int) -> None:
        _answer(count, 2, ctypes.c_int)

    def cuDeviceGet(self, device: int, index: int) -> None:
        _answer(device, index, ctypes.c_int)

    def cuDeviceGetAttribute(self, value: int, attribute: int, device: int) -> None:
        _answer(value, 1, ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context: int, device: int) -> None:
        self._made(context)

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self.contexts += 1

    def cuCtxPopCurrent_v2(self, context: int) -> None:
        self.contexts -= 1

    def cuMemAlloc_v2(self, address: int, nbytes: int) -> int | None:
        if not self.contexts:
            return _INVALID_CONTEXT
        if nbytes + sum(block.size for block in memory.blocks.values()) > self.capacity:
            return _OUT_OF_MEMORY
        _answer(address, memory.allocate(nbytes))
        return None

    def cuMemFree_v2(self, address: int) -> None:
        memory.free(address)

    def _copy(self, target: int, source: int, nbytes: int, on_gpu: int) -> int | None:
        block, offset = memory.find(on_gpu)
        if offset + nbytes > block.size or not self.contexts:
            return _INVALID_VALUE
        ctypes.memmove(target, source, nbytes)
        return None

    def cuMemcpyHtoDAsync_v2(self, target: int, source: int, nbytes: int, stream: int) -> Any:
        return self._copy(target, source, nbytes, target)

    def cuMemcpyDtoH_v2(self, target: int, source: int, nbytes: int) -> Any:
        return self._copy(target, source, nbytes, source)

    def cuPointerGetAttribute(self, value: int, attribute: int, address: int) -> int | None:
        _answer(value, 0, ctypes.c_int)
        return None if memory.find(address)[0].size else _INVALID_VALUE

    def cuModuleLoadData(self, module: int, image: bytes) -> None:
        _answer(module, int(image))

    def cuModuleGetFunction(self, function: int, module: int, name: bytes) -> None:
        _answer(function, module)

    def cuLaunchKernel(self, function: int, *configuration: Any) -> int | None:
        grid, _, _, count, _, _, _, stream, _, extra = configuration
        _, packed, _, size, _ = (ctypes.c_uint64 * 5).from_address(extra)
        if not (self.contexts and 0 < grid < 2**31 and 0 < count <= 1024):
            return _INVALID_VALUE
        program = self.objects[function]
        given = ctypes.string_at(packed, ctypes.c_size_t.from_address(size).value)
        self.enqueue(stream, lambda: self.run_kernel(program, grid, count, given))
        return None

    def cuStreamCreate(self, stream: int, flags: int) -> None:
        self._made(stream)

    def cuStreamSynchronize(self, stream: int) -> None:
        pass

    def cuEventCreate(self, event: int, flags: int) -> None:
        self._made(event)

    def cuEventRecord(self, event: int, stream: int) -> None:
        pass

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        pass

    def cuStreamBeginCapture_v2(self, stream: int, mode: int) -> None:
        self.captured[stream] = []

    def cuStreamEndCapture(self, stream: int, graph: int) -> None:
        self._made(graph, self.captured.pop(stream))

    def cuGraphInstantiateWithFlags(self, executable: int, graph: int, flags: int) -> None:
        self._made(executable, self.objects[graph])

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        for work in self.objects[executable]:
            work()

    def cuGraphDestroy(self, graph: int) -> None:
        self.objects[graph] = None

    cuGraphExecDestroy = cuGraphDestroy

    def cuGetErrorName(self, status: int, name: int) -> int:
        return _INVALID_VALUE
