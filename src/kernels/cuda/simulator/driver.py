"""The CUDA driver's functions on a simulated GPU, so that all above them runs unchanged.

Work runs as late as the driver's rules allow: only when the host waits for its stream, or for
something that waits for it. All host memory counts as pinned, so a copy reads it that late too.
A capture that breaks the driver's rules fails, and a graph's branches run in changing orders.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from typing import Any

import numpy as np

from ..language import Program
from .graphs import Frontier, Graph, Work
from .threads import bfloat16_at, launch, memory, pointer_at

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_CONTEXT, _NOT_READY = 1, 2, 201, 600
_LEGACY_STREAM, _DEFAULT_SHARED_BYTES = 1, 48 << 10
# The errors of a capture, as in cuda.h.
_ILLEGAL_STATE, _UNSUPPORTED, _INVALIDATED, _MERGE, _UNMATCHED = 401, 900, 901, 902, 903
_UNJOINED, _ISOLATION, _IMPLICIT, _CAPTURED_EVENT = 904, 905, 906, 907


def _answer(address: int, value: int, kind: Any = ctypes.c_uint64) -> None:
    kind.from_address(address).value = value


def _spoil(frontier: Frontier, status: int) -> int:
    """An error during a capture also makes that fail."""
    frontier.graph.is_valid = False
    return status


def _arguments(program: Program, packed: bytes) -> list[Any]:
    values, arguments = list(program.packing.unpack(packed)), list[Any]()
    for parameter in program.parameters:
        name, _, count = parameter.strip("*]").partition("[")
        if count:
            arguments.append(tuple(values.pop(0) for _ in range(int(count))))
        elif parameter == "*bfloat16":
            arguments.append(bfloat16_at(values.pop(0)))
        elif parameter.startswith("*"):
            arguments.append(pointer_at(name, values.pop(0)))
        else:
            arguments.append(
                values.pop(0) if name == "int64" else np.dtype(name).type(values.pop(0))
            )
    return arguments


class _Queue:
    """A stream's work that has not run yet, and a count of that which has."""

    def __init__(self) -> None:
        self.waiting, self.done = deque[Work](), 0

    @property
    def end(self) -> int:
        return self.done + len(self.waiting)

    def run_until(self, end: int) -> None:
        while self.done < end:
            work, self.done = self.waiting.popleft(), self.done + 1
            work()


class SimulatedDriver:
    """A method that returns nothing has succeeded. Handles are places in `objects`, from 16."""

    capacity = 1 << 30
    # By their numbers: the processors, the compute capability, and a block's most shared memory.
    attributes = {16: 2, 75: 8, 76: 0, 97: 9 << 10}  # noqa: RUF012

    def __init__(self) -> None:
        self.objects: list[Any] = [None] * 16
        self.contexts, self.captured = 0, dict[int, Frontier]()
        self.queues, self.shared_limits = defaultdict[int, _Queue](_Queue), dict[int, int]()

    def _made(self, address: int, made: Any = None) -> None:
        _answer(address, len(self.objects))
        self.objects.append(made)

    def image_of(self, program: Program) -> bytes:
        """What stands for a kernel's PTX."""
        self.objects.append(program)
        return b"%d" % (len(self.objects) - 1)

    def enqueue(self, stream: int, work: Work) -> None:
        if frontier := self.captured.get(stream):
            self.captured[stream] = frontier.graph.add(work, stream, frontier.nodes)
        else:
            self.queues[stream].waiting.append(work)

    def run_kernel(self, program: Program, grid: int, count: int, room: int, packed: bytes) -> None:
        launch(program.source, grid, count, room, _arguments(program, packed))

    def cuInit(self, flags: int) -> None:
        pass

    def cuDeviceGetCount(self, count: int) -> None:
        _answer(count, 2, ctypes.c_int)

    def cuDeviceGet(self, device: int, index: int) -> None:
        _answer(device, index, ctypes.c_int)

    def cuDeviceGetAttribute(self, value: int, attribute: int, device: int) -> None:
        _answer(value, self.attributes.get(attribute, 1), ctypes.c_int)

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
        for queue in list(self.queues.values()):
            queue.run_until(queue.end)
        memory.free(address)

    def _queued(self, work: Work, stream: int, nbytes: int, *on_gpu: int) -> int | None:
        spans = map(memory.find, on_gpu)
        if any(offset + nbytes > block.size for block, offset in spans) or not self.contexts:
            return _INVALID_VALUE
        self.enqueue(stream, work)
        return None

    def cuMemcpyHtoDAsync_v2(self, target: int, source: int, nbytes: int, stream: int) -> Any:
        return self._queued(lambda: ctypes.memmove(target, source, nbytes), stream, nbytes, target)

    def cuMemcpyDtoDAsync_v2(self, target: int, source: int, nbytes: int, stream: int) -> Any:
        ends = target, source
        return self._queued(lambda: ctypes.memmove(*ends, nbytes), stream, nbytes, *ends)

    def cuMemcpyDtoH_v2(self, target: int, source: int, nbytes: int) -> int | None:
        ends, stream = (target, source), _LEGACY_STREAM
        status = self._queued(lambda: ctypes.memmove(*ends, nbytes), stream, nbytes, source)
        self.cuStreamSynchronize(stream)
        return status

    def cuMemsetD16Async(self, address: int, word: int, count: int, stream: int) -> int | None:
        block, offset = memory.find(address)
        words = block[offset : offset + 2 * count].view(np.uint16)
        return self._queued(lambda: words.fill(word), stream, 2 * count, address)

    def cuPointerGetAttribute(self, value: int, attribute: int, address: int) -> int | None:
        _answer(value, 0, ctypes.c_int)
        if not self.contexts:
            return _INVALID_CONTEXT
        return None if memory.find(address)[0].size else _INVALID_VALUE

    def cuModuleLoadData(self, module: int, image: bytes) -> None:
        _answer(module, int(image))

    def cuModuleGetFunction(self, function: int, module: int, name: bytes) -> None:
        _answer(function, module)

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        self.shared_limits[function] = value

    def cuLaunchKernel(self, function: int, *configuration: Any) -> int | None:
        grid, _, _, count, _, _, room, stream, _, extra = configuration
        _, packed, _, size, _ = (ctypes.c_uint64 * 5).from_address(extra)
        program = self.objects[function]
        if not (self.contexts and 0 < grid < 2**31 and 0 < count <= (program.most_threads or 1024)):
            return _INVALID_VALUE
        if room > self.shared_limits.get(function, _DEFAULT_SHARED_BYTES):
            return _INVALID_VALUE
        given = ctypes.string_at(packed, ctypes.c_size_t.from_address(size).value)
        self.enqueue(stream, lambda: self.run_kernel(program, grid, count, room, given))
        return None

    def cuStreamCreate(self, stream: int, flags: int) -> int | None:
        """Only a stream that does not wait for the legacy one by itself."""
        if not flags:
            return _INVALID_VALUE
        self._made(stream)
        return None

    def cuStreamSynchronize(self, stream: int) -> int | None:
        if stream in self.captured:
            return _spoil(self.captured[stream], _UNSUPPORTED)
        self.queues[stream].run_until(self.queues[stream].end)
        return None

    def cuEventCreate(self, event: int, flags: int) -> None:
        self._made(event, (_Queue(), 0))

    def cuEventRecord(self, event: int, stream: int) -> None:
        queue = self.queues[stream]
        self.objects[event] = self.captured.get(stream) or (queue, queue.end)

    def cuEventQuery(self, event: int) -> int | None:
        if isinstance(self.objects[event], Frontier):
            return _spoil(self.objects[event], _CAPTURED_EVENT)
        queue, end = self.objects[event]
        return _NOT_READY if queue.done < end else None

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> int | None:
        if isinstance(self.objects[event], Frontier):
            return self._follow(stream, self.objects[event])
        if stream in self.captured:
            return _spoil(self.captured[stream], _ISOLATION)
        queue, end = self.objects[event]
        self.enqueue(stream, lambda: queue.run_until(end))
        return None

    def _follow(self, stream: int, event: Frontier) -> int | None:
        """Waiting for a captured event brings a stream into that capture."""
        own = self.captured.get(stream) or Frontier(event.graph)
        if not event.graph.is_open:
            return _spoil(own, _INVALID_VALUE)
        if stream == _LEGACY_STREAM:
            return _spoil(own, _IMPLICIT)
        if own.graph is not event.graph:
            return _spoil(own, _MERGE)
        self.captured[stream] = Frontier(own.graph, own.nodes | event.nodes)
        return None

    def cuStreamBeginCapture_v2(self, stream: int, mode: int) -> int | None:
        if stream == _LEGACY_STREAM or stream in self.captured:
            return _ILLEGAL_STATE if stream in self.captured else _UNSUPPORTED
        self.captured[stream] = Frontier(Graph(stream))
        return None

    def cuStreamEndCapture(self, stream: int, graph: int) -> int | None:
        if stream not in self.captured:
            return _ILLEGAL_STATE
        made, nodes = own = self.captured[stream]
        if stream != made.origin:
            return _spoil(own, _UNMATCHED)
        self.captured = {x: each for x, each in self.captured.items() if each.graph is not made}
        made.is_open = False
        if not (made.is_valid and made.ends_with(nodes)):
            return _UNJOINED if made.is_valid else _INVALIDATED
        self._made(graph, made)
        return None

    def cuGraphInstantiateWithFlags(self, executable: int, graph: int, flags: int) -> None:
        self._made(executable, self.objects[graph])

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        self.queues[stream].waiting.extend(self.objects[executable].next_order())

    def cuGraphDestroy(self, graph: int) -> None:
        self.objects[graph] = None

    cuGraphExecDestroy = cuEventDestroy_v2 = cuGraphDestroy

    def cuGetErrorName(self, status: int, name: int) -> int:
        return _INVALID_VALUE
