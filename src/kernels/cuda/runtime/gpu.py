"""One GPU: its memory, its one stream, and launches on it.

An array there is a planned one whose storage has been given a buffer. So each op's own code checks
its shapes and lays out its results, and only the launches that it lists have variants here.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays.array import Array, empty, from_numpy
from ...arrays.launch import Launch
from ...arrays.planning import Planning, alias, planned_like
from ...launchers.elementwise import contiguous, copy
from ...system.debug import POISONING
from ..language import SIMULATED, Program
from . import compiler, driver
from .driver import CONSTANTS
from .memory import Pool, PrivatePool

# PyTorch and CuPy use this stream by default, so their work and ours are ordered without events.
STREAM = CONSTANTS["STREAM_LEGACY"]
# The words of the status: how many faults since the last read, the first one's code and details,
# and how many blocks of an optimiser's step have started.
FAULTS, CODE, DETAILS, ARRIVALS = 0, 1, 2, 5
_KEPT_SCALARS = 256

Command = Callable[[int], None]  # issues work on a stream
Variant = Callable[["Gpu", Launch], None]
VARIANTS: dict[tuple[str, str], Variant] = {}


def variant(family: str, *names: str) -> Callable[[Variant], Variant]:
    """Make a function stand for CPU kernels, whose operands and settings it takes."""

    def register(function: Variant) -> Variant:
        VARIANTS.update({(family, name): function for name in names})
        return function

    return register


class _KernelCall:
    def __init__(self, gpu: Gpu, function: int, blocks: int, threads: int, packed: bytes) -> None:
        self._packed = ctypes.create_string_buffer(packed, len(packed))
        self._size = ctypes.c_size_t(len(packed))
        self._extra = (ctypes.c_uint64 * 5)(
            CONSTANTS["LAUNCH_PARAM_BUFFER_POINTER"],
            ctypes.addressof(self._packed),
            CONSTANTS["LAUNCH_PARAM_BUFFER_SIZE"],
            ctypes.addressof(self._size),
        )
        shape = blocks, 1, 1, threads, 1, 1, 0
        self._launch = functools.partial(gpu.driver.call, "cuLaunchKernel", function, *shape)

    def __call__(self, stream: int) -> None:
        self._launch(stream, None, ctypes.addressof(self._extra))


class Gpu:
    """Use it inside `with gpu:`, which takes its lock and makes its context current."""

    def __init__(self, index: int) -> None:
        self.index, self.driver, self._process = index, driver.load(), os.getpid()
        if index >= (count := self.driver.ask("cuDeviceGetCount", kind=ctypes.c_int)):
            raise RuntimeError(
                f"'cuda:{index}' needs GPU {index}, and the driver sees {count}. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        device = self.driver.ask("cuDeviceGet", index, kind=ctypes.c_int)
        processors, major, minor = (
            self.driver.ask("cuDeviceGetAttribute", number, device, kind=ctypes.c_int)
            for name, number in CONSTANTS.items()
            if name.startswith("DEVICE_ATTRIBUTE")
        )
        self.capability, self._lock = (major, minor), threading.RLock()
        # A simulated thread is costly, so there are just enough to take every path.
        self.block, self.most_blocks = (64, 2) if SIMULATED else (256, 16 * processors)
        self._context = self.driver.ask("cuDevicePrimaryCtxRetain", device)
        self._popped = ctypes.c_uint64()
        self.pool = Pool(self.driver)
        # Only the stand-ins for the driver can do this.
        self._poison = getattr(self.driver.library, "poison", None) if POISONING else None
        self._private: PrivatePool | None = None
        self._recorded: list[Command] = []
        self._functions: dict[Program, int] = {}
        self._scalars: dict[Any, Array] = {}
        self._explanations: list[tuple[Any, str]] = []
        self.may_have_failed = False
        with self:
            self._event = self.driver.ask("cuEventCreate", CONSTANTS["EVENT_DISABLE_TIMING"])
            self.status = self.upload(from_numpy(np.zeros(8, np.int64)))

    def __enter__(self) -> Gpu:
        if os.getpid() != self._process:
            raise RuntimeError("a forked process cannot use its parent's GPU; start it by 'spawn'")
        self._lock.acquire()
        try:
            self.driver.call("cuCtxPushCurrent_v2", self._context)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.driver.call("cuCtxPopCurrent_v2", ctypes.addressof(self._popped))
        finally:
            self._lock.release()

    def address(self, array: Array | None) -> int:
        """Of an array's first element. Planned storage gets its memory now."""
        if array is None:
            return 0
        storage = array.storage
        if storage.buffer is None:
            storage.buffer = (self._private or self.pool).allocate(storage.nbytes)
            if self._poison is not None:  # as a command, so that a replay does it too
                self.issue(functools.partial(self._poison, storage.buffer.address))
        return int(storage.buffer.address + array.start)

    def upload(self, array: Array) -> Array:
        """A copy of an array from the host, with the same layout unless that has gaps."""
        key = (array.dtype, array.shape, array.numpy().tobytes()) if array.size == 1 else None
        if (twin := self._scalars.pop(key, None)) is None:
            twin = planned_like(array)
            if twin.storage.nbytes > array.size * array.dtype.itemsize:
                twin = planned_like(array := copy(array))
            twin.storage.buffer = buffer = self.pool.allocate(twin.storage.nbytes)
            self._write(buffer.address, array.numpy().ctypes.data - twin.start, twin.storage.nbytes)
        if self._private is not None:
            self._private.kept.append(twin)
        if key is not None:
            self._scalars[key] = twin
            if len(self._scalars) > _KEPT_SCALARS:
                del self._scalars[next(iter(self._scalars))]
        return alias(twin)

    def _write(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.call("cuMemcpyHtoDAsync_v2", target, source, nbytes, STREAM)

    def resident(self, array: Array | None) -> Any:
        """The array itself, unless an op made it on the host."""
        return array if array is None or array.storage.planned else self.upload(array)

    def download(self, array: Array) -> NDArray[Any]:
        """Waits for the stream, and raises the first fault since the last read."""
        self.check()
        with self.planned():
            array = array if array.dense else contiguous(array)
        return self._read(array)

    def _read(self, array: Array) -> NDArray[Any]:
        values = empty(array.shape, array.dtype, array.strides).numpy(writable=True)
        if values.size:
            self.driver.call(
                "cuMemcpyDtoH_v2", values.ctypes.data, self.address(array), values.nbytes
            )
        return values

    def check(self) -> None:
        if not self.may_have_failed:
            return
        status, self.may_have_failed = self._read(self.status), False
        if status[FAULTS]:
            explain, name = self._explanations[status[CODE]]
            error = explain(name, *status[DETAILS : DETAILS + 3].tolist(), 0)
            status[:] = 0
            self._write(self.address(self.status), status.ctypes.data, status.nbytes)
            raise error

    def fault_code(self, launch: Launch) -> int:
        """What a kernel that checks its data writes into the status, to say whose fault it is."""
        self.may_have_failed, key = True, (launch.kernel.explain, launch.op_name)
        if key not in self._explanations:
            self._explanations.append(key)
        return self._explanations.index(key)

    def can_run(self, launches: Sequence[Launch]) -> bool:
        return all((each.kernel.family, each.kernel.name) in VARIANTS for each in launches)

    def run(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            VARIANTS[launch.kernel.family, launch.kernel.name](self, launch)

    @contextmanager
    def planned(self) -> Iterator[None]:
        """A block of code on arrays, whose launches run here when it ends."""
        with Planning() as launches:
            yield
        self.run(launches)

    def launch(self, program: Program, blocks: int, threads: int, *arguments: Any) -> None:
        """Arrays stand for their addresses."""
        values, held = list[Any](), []
        for argument in arguments:
            if argument is None or type(argument) is Array:
                held.append(self.resident(argument))
                values.append(self.address(held[-1]))
            else:
                values += argument if isinstance(argument, tuple | list) else [argument]
        function = self._functions.get(program) or self._load(program)
        self.issue(_KernelCall(self, function, blocks, threads, program.packing.pack(*values)))

    def launch_over(self, program: Program, count: int, *arguments: Any) -> None:
        """For a kernel whose threads stride through `count` items, each on its own."""
        threads = min(3, count) if SIMULATED else self.block
        if count:
            self.launch(program, min(-(-count // threads), self.most_blocks), threads, *arguments)

    def _load(self, program: Program) -> int:
        if SIMULATED:
            image, name = self.driver.library.image_of(program), ""
        else:
            ptx = compiler.cached_ptx(program, self.capability)
            image, name = ptx.encode(), compiler.entry_name(ptx)
        module = self.driver.ask("cuModuleLoadData", image)
        self._functions[program] = self.driver.ask("cuModuleGetFunction", module, name.encode())
        return self._functions[program]

    def issue(self, command: Command) -> None:
        command(STREAM)
        if self._private is not None:
            self._recorded.append(command)

    @contextmanager
    def recording(self, pool: PrivatePool) -> Iterator[list[Command]]:
        """List the commands of a block as they run. Its memory comes from `pool`."""
        self._private, self._recorded = pool, []
        try:
            yield self._recorded
        finally:
            self._private, self._recorded = None, []

    def order(self, first: int, then: int) -> None:
        """Make one stream's later work wait for what another has been given so far."""
        if first != then:
            self.driver.call("cuEventRecord", self._event, first)
            self.driver.call("cuStreamWaitEvent", then, self._event, 0)

    def synchronize(self) -> None:
        self.driver.call("cuStreamSynchronize", STREAM)
        self.check()


_gpus: dict[int, Gpu] = {}
_starting = threading.Lock()


def gpu_at(index: int) -> Gpu:
    with _starting:
        if index not in _gpus:
            _gpus[index] = Gpu(index)
        return _gpus[index]
