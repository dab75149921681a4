"""The primitives of `language.py`, run as Python, with a greenlet for each thread.

Every access is checked against its allocation, and fresh memory holds NaN.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from numpy.typing import NDArray

_WARP = 32
_launches = itertools.count()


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
    def __init__(self, number: int, grid: int, count: int, room: int) -> None:
        self.number, self.grid, self.count = number, grid, count
        self.room, self.memory = np.full(room, 0xFF, np.uint8), dict[int, SimulatedPointer]()
        self.lanes: list[list[Any]] = [[None] * count, [None] * count]
        self.scheduler = getcurrent()


class _Thread(greenlet):  # type: ignore[misc]
    """Switching to it gives where it stopped: "barrier", "shuffle", or None at its end."""

    def __init__(self, work: Callable[[], None], group: _Block, number: int) -> None:
        super().__init__(work)
        self.group, self.number, self.declared, self.turn = group, number, 0, 0


_own: Callable[[], Any] = getcurrent


def _run_warp(warp: list[_Thread]) -> set[str | None]:
    """As far as it can go alone, so that a missing barrier shows. Returns where it stopped."""
    while (stops := {each.switch() for each in warp}) == {"shuffle"} and len(warp) == _WARP:
        pass
    return stops


def launch(
    source: Callable[..., None], grid: int, count: int, room: int, arguments: list[Any]
) -> None:
    """Blocks, warps and lanes take turns, in an order that is reversed at each launch."""

    def work() -> None:
        with np.errstate(all="ignore"):
            source(*arguments)

    order = 1 if next(_launches) % 2 else -1
    for number in range(grid)[::order]:
        group = _Block(number, grid, count, room)
        members = [_Thread(work, group, at) for at in range(count)]
        warps = [members[at : at + _WARP][::order] for at in range(0, count, _WARP)][::order]
        while (stops := set().union(*map(_run_warp, warps))) != {None}:
            if stops != {"barrier"}:
                raise RuntimeError("some threads of a kernel wait for others that never come")


def device_function(function: Any) -> Any:
    return function


def thread() -> Any:
    return _own().number


def block() -> Any:
    return _own().group.number


def threads() -> Any:
    return _own().group.count


def blocks() -> Any:
    return _own().group.grid


def sync_block() -> None:
    _own().group.scheduler.switch("barrier")


def fence() -> None:
    pass


def shuffle(value: Any, lane: int) -> Any:
    """Two sets of slots take turns, so that one barrier is enough."""
    own = _own()
    own.turn = 1 - own.turn
    lanes = own.group.lanes[own.turn]
    lanes[own.number] = value
    own.group.scheduler.switch("shuffle")
    return lanes[own.number // _WARP * _WARP + lane % _WARP]


def shared(kind: Any, count: int) -> Any:
    own = _own()
    own.declared += 1
    if own.declared not in own.group.memory:
        own.group.memory[own.declared] = registers(kind, count)
    return own.group.memory[own.declared]


def launch_shared(kind: Any) -> Any:
    return SimulatedPointer(_own().group.room.view(kind))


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
    old = pointer[index]
    pointer[index] = old + value
    return old


def compare_and_swap(pointer: SimulatedPointer, index: int, expected: int, value: int) -> Any:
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
