"""One GPU: its memory, its faults, and launching kernels on it.

An array there is a planned one whose storage has been given a buffer. An op reaches the GPU in one
of two ways. Most share the CPU's launcher, and each kernel that it lists has a `variant` here. The
heavy ops have a `launcher` of their own, which lists `gpu_call`s.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...arrays.array import Array, empty, from_numpy, is_bfloat16
from ...arrays.buffers import Storage
from ...arrays.launch import Launch
from ...arrays.planning import Planning, add_to_plan, planned_like
from ...launchers.elementwise import contiguous, copy
from ...system.debug import POISON_PATTERN, POISONING
from ..language import SIMULATED, Program, with_bfloat16
from . import compiler, driver
from .commands import Command, Fill, KernelCall, issue
from .costs import Work, bytes_of
from .driver import CONSTANTS
from .memory import DriverPool, Pool, rounded_size, slot_of
from .stream import STREAM, CudaStream

# The words of the status: how many faults since the last read, the first one's code and details,
# and how many blocks of an optimiser's step have started.
FAULTS, CODE, DETAILS, ARRIVALS = 0, 1, 2, 5
_CAPTURE_STREAMS = 4
_STATIC_SHARED_BYTES = 1024  # left for what a kernel declares, beside what its launch gives it

Variant = Callable[["Gpu", Launch], None]
VARIANTS: dict[tuple[str, str], Variant] = {}
LAUNCHERS: dict[str, Callable[..., Any]] = {}

_Arguments = ParamSpec("_Arguments")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Results = TypeVar("_Results")


def variant(family: str, *names: str) -> Callable[[Variant], Variant]:
    """Make a function stand for CPU kernels, whose operands and settings it takes."""

    def register(function: Variant) -> Variant:
        VARIANTS.update({(family, name): function for name in names})
        return function

    return register


def launcher(op_name: str) -> Callable[[_Function], _Function]:
    """Make a function the GPU's launcher for a whole op. See `Device.launchers`.

    It runs on arrays without memory, once for each layout. It may call other launchers, the CPU's
    included, and its workspaces are `empty` arrays, which the plan gives memory.
    """

    def register(function: _Function) -> _Function:
        LAUNCHERS[op_name] = function
        return function

    return register


class GpuCall(NamedTuple):
    """A step of a plan that has no CPU kernel, with the arrays that fix its place in the order."""

    run: Callable[[Gpu], None]
    read: list[Array]
    written: list[Array]


def gpu_call(
    writes: int,
) -> Callable[[Callable[Concatenate[Gpu, _Arguments], None]], Callable[_Arguments, None]]:
    """Calling the decorated function only lists it in the plan. It is given the GPU when it runs.

    It may write to its first `writes` arguments, and it reads any other arrays among them. Those
    that an op made on the host are uploaded first.
    """

    def decorate(
        function: Callable[Concatenate[Gpu, _Arguments], None],
    ) -> Callable[_Arguments, None]:
        def listed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            def run(gpu: Gpu) -> None:
                given: Any = [gpu.resident(x) if isinstance(x, Array) else x for x in args]
                function(gpu, *given, **kwargs)

            read = [x for x in args if isinstance(x, Array)]
            written = [x for x in args[:writes] if isinstance(x, Array)]
            add_to_plan([GpuCall(run, read, written)])

        return listed

    return decorate


def results_of(cpu_launcher: Callable[..., _Results], *arguments: object) -> _Results:
    """The arrays that the CPU would return, after its checks, with none of its launches."""
    with Planning():
        return cpu_launcher(*arguments)


def can_run(steps: Sequence[Launch | GpuCall]) -> bool:
    kernels = [step.kernel for step in steps if not isinstance(step, GpuCall)]
    return all((kernel.family, kernel.name) in VARIANTS for kernel in kernels)


class Stage(NamedTuple):
    """Some commands that stay in order, and the addresses of the buffers that they use."""

    commands: slice
    read: set[int]
    written: set[int]


def _buffers_of(arrays: Iterable[Array]) -> set[int]:
    return {x.storage.buffer.address for x in arrays if x.storage.buffer is not None}


@dataclass
class CommandList:
    """Commands that were listed instead of being issued. Their memory comes from `pool`."""

    pool: Pool
    commands: list[Command] = field(default_factory=list)
    works: list[Work] = field(default_factory=list)  # of each command
    stages: list[Stage] = field(default_factory=list)
    can_fail: bool = False


class Gpu(CudaStream):
    def __init__(self, index: int) -> None:
        found = driver.load()
        if index >= (count := found.ask("cuDeviceGetCount", kind=ctypes.c_int)):
            raise RuntimeError(
                f"'cuda:{index}' needs GPU {index}, and the driver sees {count}. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        device = found.ask("cuDeviceGet", index, kind=ctypes.c_int)
        self.processors, major, minor, shared_bytes = (
            found.ask("cuDeviceGetAttribute", number, device, kind=ctypes.c_int)
            for name, number in CONSTANTS.items()
            if name.startswith("DEVICE_ATTRIBUTE")
        )
        super().__init__(found, found.ask("cuDevicePrimaryCtxRetain", device))
        self.index, self.capability = index, (major, minor)
        self.has_bfloat16 = major >= 8
        self.shared_bytes = shared_bytes - _STATIC_SHARED_BYTES
        # A simulated thread is costly, so there are just enough to take every path.
        self.block, self.most_blocks = (64, 2) if SIMULATED else (256, 16 * self.processors)
        self.pool = DriverPool(found)
        self._recording: CommandList | None = None
        self._functions: dict[Program, int] = {}
        self._explanations: list[tuple[Any, str]] = []
        with self:
            self._event = self.new_event()
            self.status = self.upload(from_numpy(np.zeros(8, np.int64)))

    def new_event(self) -> int:
        return self.driver.ask("cuEventCreate", CONSTANTS["EVENT_DISABLE_TIMING"])

    @functools.cached_property
    def capture_streams(self) -> tuple[int, ...]:
        """One for each branch of a graph. Nothing runs on them. The usual one cannot capture."""
        flags = CONSTANTS["STREAM_NON_BLOCKING"]
        return tuple(self.driver.ask("cuStreamCreate", flags) for _ in range(_CAPTURE_STREAMS))

    def give_memory(self, storage: Storage) -> None:
        pool = self._recording.pool if self._recording else self.pool
        storage.buffer = pool.allocate(size := pool.rounded(storage.nbytes))
        if POISONING:
            self.issue(Fill(storage.buffer.address, POISON_PATTERN, size // 2), Work("fill", size))

    def upload(self, array: Array, private: bool = False) -> Array:
        """A copy of an array from the host, with the same layout unless that has gaps.

        The copy is only queued. Ask for a `private` one if the array's owner may change it.
        """
        twin = planned_like(array)
        if private or twin.storage.nbytes > array.size * array.dtype.itemsize:
            twin = planned_like(array := copy(array))
        twin.storage.buffer = self.pool.allocate(rounded_size(twin.storage.nbytes))
        self.write(self.address(twin), array)
        if self._recording is not None:
            self._recording.pool.kept.append(twin)
        return twin

    def table(self, rows: Sequence[Sequence[int]]) -> Array:
        """Rows of addresses and sizes, as int64 on the GPU. See `fill_slots`."""
        table = self.upload(from_numpy(words := np.array(rows, np.int64)))
        if self._recording is not None:
            self._recording.pool.tables.append((self.address(table), words.ravel().tolist()))
        return table

    def fill_slots(self, pool: Pool, addresses: Sequence[int]) -> bytes:
        """Write the slots' addresses into a recording's tables, and pack them for `issue`."""
        for table, words in pool.tables:
            real = [addresses[at[0]] + at[1] if (at := slot_of(x)) else x for x in words]
            self.write(table, from_numpy(np.array(real, np.int64)))
        return np.array(addresses, np.uint64).tobytes()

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
            self.let_go()
        return values

    def check(self) -> None:
        if not self.may_have_failed:
            return
        status, self.may_have_failed = self._read(self.status), False
        if status[FAULTS]:
            explain, name = self._explanations[status[CODE]]
            self.write(self.address(self.status), from_numpy(np.zeros_like(status)))
            raise explain(name, *status[DETAILS : DETAILS + 3].tolist(), 0)

    def fault_code(self, explain: Any, op_name: str) -> int:
        """What a kernel that checks its data writes into the status, to say whose fault it is."""
        if self._recording is None:
            self.may_have_failed = True
        else:
            self._recording.can_fail = True
        if (key := (explain, op_name)) not in self._explanations:
            self._explanations.append(key)
        return self._explanations.index(key)

    def run(self, launch: Launch) -> None:
        VARIANTS[launch.kernel.family, launch.kernel.name](self, launch)

    @contextmanager
    def planned(self) -> Iterator[None]:
        """A block of code on arrays, whose launches run here when it ends."""
        with Planning() as launches:
            yield
        for launch in launches:
            self.run(launch)

    def launch(
        self,
        program: Program,
        blocks: int,
        threads: int,
        *arguments: Any,
        shared_bytes: int = 0,
        work: Work | None = None,
    ) -> None:
        """Arrays stand for their addresses. Give the `work` unless it is one pass over each."""
        values, held, narrow = list[Any](), [], []
        for place, argument in enumerate(arguments):
            if argument is None or type(argument) is Array:
                held.append(self.resident(argument))
                values.append(self.address(held[-1]))
                narrow += [place] if argument and is_bfloat16(argument.dtype) else []
            else:
                values += argument if isinstance(argument, tuple | list) else [argument]
        program = with_bfloat16(program, *narrow)
        function = self._functions.get(program) or self._load(program)
        packed = program.packing.pack(*values)
        call = KernelCall(function, blocks, threads, shared_bytes, packed, program.pointers)
        self.issue(call, work or Work(program.name, bytes_of(*held)))

    def launch_over(
        self, program: Program, count: int, *arguments: Any, work: Work | None = None
    ) -> None:
        """For a kernel whose threads stride through `count` items, each on its own."""
        threads = min(3, count) if SIMULATED else self.block
        if count:
            blocks = min(-(-count // threads), self.most_blocks)
            self.launch(program, blocks, threads, *arguments, work=work)

    def _load(self, program: Program) -> int:
        if SIMULATED:
            image, name = self.driver.library.image_of(program), ""
        else:
            ptx = compiler.cached_ptx(program, self.capability)
            image, name = ptx.encode(), compiler.entry_name(ptx)
        module = self.driver.ask("cuModuleLoadData", image)
        function = self.driver.ask("cuModuleGetFunction", module, name.encode())
        if program.takes_shared_memory:
            most = CONSTANTS["FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
            self.driver.call("cuFuncSetAttribute", function, most, self.shared_bytes)
        self._functions[program] = function
        return function

    def issue(self, command: Command, work: Work) -> None:
        if self._recording is None:
            issue(self, [command], STREAM)
        else:
            self._recording.commands.append(command)
            self._recording.works.append(work)

    @contextmanager
    def recording(self, pool: Pool) -> Iterator[CommandList]:
        """List the commands of a block, and issue none."""
        outer, self._recording = self._recording, CommandList(pool)
        try:
            yield self._recording
        finally:
            self._recording = outer

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Issue the commands of a block at once, even in the middle of a recording."""
        outer, self._recording, self.touched = (self._recording, self.touched), None, None
        try:
            yield
        finally:
            self._recording, self.touched = outer

    @contextmanager
    def aside(self) -> Iterator[CommandList]:
        """Within a recording, list a block's commands apart, to issue them often or not at all."""
        outer = self._recording
        assert outer is not None
        with self.recording(outer.pool) as inner:
            yield inner
        outer.can_fail |= inner.can_fail

    @contextmanager
    def stage(self, read: Iterable[Array], written: Iterable[Array]) -> Iterator[None]:
        """Note what a block's commands use, so that independent stages may run side by side.

        Whatever else has its address taken counts as written. An inner stage is part of the outer.
        """
        if (recording := self._recording) is None or self.touched is not None:
            yield
            return
        start, touched = len(recording.commands), set[int]()
        self.touched = touched
        recording.pool.start_stage()
        try:
            yield
        finally:
            self.touched = None
        if (end := len(recording.commands)) > start:
            only_read = _buffers_of(read) - (changed := _buffers_of(written))
            stage = Stage(slice(start, end), only_read, touched - only_read | changed)
            recording.stages.append(stage)

    def order(self, first: int, then: int) -> None:
        """Make one stream's later work wait for what another has been given so far."""
        if first != then:
            self.driver.call("cuEventRecord", self._event, first)
            self.driver.call("cuStreamWaitEvent", then, self._event, 0)

    def wait(self) -> None:
        self.driver.call("cuStreamSynchronize", STREAM)
        self.let_go()


_gpus: dict[int, Gpu] = {}
_starting = threading.Lock()


def gpu_at(index: int) -> Gpu:
    with _starting:
        if index not in _gpus:
            _gpus[index] = Gpu(index)
        return _gpus[index]


def any_gpu() -> Gpu:
    """One that has started, if there is one, since a context takes memory."""
    return gpu_at(next(iter(_gpus), 0))
