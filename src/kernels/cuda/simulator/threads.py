"""The primitives of `language.py`, under Numba's simulator, where each thread is Python's.

Every access is checked against its allocation, and fresh memory holds NaN.
"""

from __future__ import annotations

import bisect
import math
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

_WARP = 32
_PATIENCE = 120  # seconds at a barrier that some thread never reaches
_own = threading.local()
_lock = threading.Lock()


class Memory:
    """The allocations of the simulated GPU, by address."""

    def __init__(self) -> None:
        self.starts, self.blocks = list[int](), dict[int, NDArray[np.uint8]]()

    def allocate(self, nbytes: int) -> int:
        room = np.full(nbytes + 256, 0xFF, np.uint8)
        block = room[-room.ctypes.data % 256 :][:nbytes]
        self.blocks[block.ctypes.data] = block
        bisect.insort(self.starts, block.ctypes.data)
        return int(block.ctypes.data)

    def free(self, address: int) -> None:
        self.starts.remove(address)
        del self.blocks[address]

    def find(self, address: int) -> tuple[NDArray[np.uint8], int]:
        """The allocation that holds an address, which is empty if none does, and the offset."""
        start = self.starts[bisect.bisect_right(self.starts, address) - 1] if self.starts else 0
        if start in self.blocks and 0 <= address - start <= self.blocks[start].size:
            return self.blocks[start], address - start
        return np.empty(0, np.uint8), 0


memory = Memory()


class SimulatedPointer:
    """Integers are read as Python's, and wrap around when they are written."""

    def __init__(self, values: NDArray[Any], first: int = 0) -> None:
        self.values, self.first, self.whole = values, first, values.dtype.kind != "f"

    def place(self, index: int) -> int:
        if not 0 <= self.first + index < self.values.size:
            raise IndexError(f"a kernel reached element {self.first + index} of {self.values.size}")
        return self.first + index

    def __getitem__(self, index: int) -> Any:
        place = self.place(index)
        return self.values.item(place) if self.whole else self.values[place]

    def __setitem__(self, index: int, value: Any) -> None:
        if self.whole:
            value = np.array(value % 2**64 if type(value) is int else value).astype(
                self.values.dtype
            )
        self.values[self.place(index)] = value


def _bfloat16_bits(value: Any) -> int:
    """To nearest, with ties to even."""
    bits = int(np.float32(value).view(np.uint32))
    return 0x7FFF if value != value else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def _from_bits(bits: int) -> np.float32:
    return np.uint32(bits << 16).view(np.float32)


def to_bfloat16(value: Any) -> np.float32:
    return _from_bits(_bfloat16_bits(value))


class _Bfloat16Pointer(SimulatedPointer):
    def __getitem__(self, index: int) -> Any:
        return _from_bits(super().__getitem__(index))

    def __setitem__(self, index: int, value: Any) -> None:
        self.values[self.place(index)] = _bfloat16_bits(value)


def bfloat16_at(address: int) -> SimulatedPointer:
    block, offset = memory.find(address)
    return _Bfloat16Pointer(block.view(np.uint16), offset // 2)


def pointer_at(kind: Any, address: int) -> SimulatedPointer:
    block, offset = memory.find(address)
    return SimulatedPointer(block.view(kind), offset // np.dtype(kind).itemsize)


def registers(kind: Any, count: int) -> SimulatedPointer:
    return SimulatedPointer(np.full(count * np.dtype(kind).itemsize, 0xFF, np.uint8).view(kind))


class _Block:
    def __init__(self, count: int, room: int) -> None:
        self.room = np.full(room, 0xFF, np.uint8)
        self.barrier, self.memory = threading.Barrier(count), dict[int, SimulatedPointer]()
        self.warps = [threading.Barrier(_WARP) for _ in range(count // _WARP)]
        self.lanes: list[list[Any]] = [[None] * count, [None] * count]


def launch(
    source: Callable[..., None], grid: int, count: int, room: int, arguments: list[Any]
) -> None:
    groups = [_Block(count, room) for _ in range(grid)]

    def kernel() -> None:
        me: Any = threading.current_thread()
        _own.thread, _own.threads = me.threadIdx.x, count
        _own.block, _own.blocks = me.blockIdx.x, grid
        _own.group, _own.declared, _own.turn = groups[me.blockIdx.x], 0, 0
        try:
            with np.errstate(all="ignore"):
                source(*arguments)
        except threading.BrokenBarrierError:
            if not failures:
                raise
        except BaseException as error:
            failures.append(error)
            for barrier in (_own.group.barrier, *_own.group.warps):
                barrier.abort()

    failures, interval = list[BaseException](), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # the simulator polls its threads
    try:
        cuda.jit(kernel)[grid, count]()
    finally:
        sys.setswitchinterval(interval)
    if failures:
        raise failures[0]


def device_function(function: Any) -> Any:
    return function


def thread() -> Any:
    return _own.thread


def block() -> Any:
    return _own.block


def threads() -> Any:
    return _own.threads


def blocks() -> Any:
    return _own.blocks


def sync_block() -> None:
    _own.group.barrier.wait(_PATIENCE)


def fence() -> None:
    pass


def shuffle(value: Any, lane: int) -> Any:
    """Two sets of slots take turns, so that one barrier is enough."""
    _own.turn, warp = 1 - _own.turn, _own.thread // _WARP
    lanes = _own.group.lanes[_own.turn]
    lanes[_own.thread] = value
    _own.group.warps[warp].wait(_PATIENCE)
    return lanes[warp * _WARP + lane % _WARP]


def shared(kind: Any, count: int) -> Any:
    _own.declared += 1
    return _own.group.memory.setdefault(_own.declared, registers(kind, count))


def launch_shared(kind: Any) -> Any:
    return SimulatedPointer(_own.group.room.view(kind))


def _vector_at(pointer: SimulatedPointer, index: int, width: int) -> range:
    size = pointer.values.itemsize
    if pointer.place(index) * size % min(16, width * size):
        raise ValueError("a kernel made a vector access that is not aligned")
    return range(index, index + width)


def load4(pointer: SimulatedPointer, index: int) -> tuple[Any, ...]:
    return tuple([pointer[at] for at in _vector_at(pointer, index, 4)])


def load8(pointer: SimulatedPointer, index: int) -> tuple[Any, ...]:
    return tuple([pointer[at] for at in _vector_at(pointer, index, 8)])


def store_vector(pointer: SimulatedPointer, index: int, elements: tuple[Any, ...]) -> None:
    for at, value in zip(_vector_at(pointer, index, len(elements)), elements, strict=True):
        pointer[at] = value


def prefetch(pointer: SimulatedPointer, index: int) -> None:
    pointer.place(index)


def low_word(value: int) -> int:
    return value & 0xFFFFFFFF


def float_bits(value: Any) -> int:
    return int(value.view(f"i{value.itemsize}"))


def rotate_word(word: int, bits: int) -> int:
    return low_word(word << bits | word >> (32 - bits))


def divide(a: int, b: int) -> tuple[int, int]:
    if a < 0 or b <= 0:
        raise ValueError(f"a kernel divided {a} by {b}")
    return divmod(a, b)


def scale_bits(high: int, low: int, span: int) -> int:
    return ((high % 2**64 << 64) + low % 2**64) * (span % 2**64) >> 128


def atomic_add(pointer: SimulatedPointer, index: int, value: Any) -> Any:
    with _lock:
        old = pointer[index]
        pointer[index] = old + value
    return old


def compare_and_swap(pointer: SimulatedPointer, index: int, expected: int, value: int) -> Any:
    with _lock:
        old = pointer[index]
        pointer[index] = value if old == expected else old
    return old


def rounded(value: Any) -> Any:
    return value


_IN_NUMPY = "exp expm1 log log1p sqrt sin cos tanh floor ceil fmod copysign isnan isinf isfinite"
maths = SimpleNamespace(
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    pow=lambda x, y: type(x)(np.float_power(x, y)),
    fabs=np.abs,
    erf=lambda x: type(x)(math.erf(x)),
    erfc=lambda x: type(x)(math.erfc(x)),
)
