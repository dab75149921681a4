"""Pools of GPU memory. Ops and whole graphs share one stream, so a freed buffer is free at once."""

from __future__ import annotations

from collections import defaultdict

from .commands import slot_address
from .driver import OUT_OF_MEMORY, Driver, DriverError
from .stream import Buffer

_SMALLEST = 512
_LARGE_ARENA = 16 << 20
_FIRST_SLOT, _SLOT_STEP = slot_address(0), slot_address(1) - slot_address(0)


def rounded_size(nbytes: int) -> int:
    """Sizes come in four steps to each doubling, so that near sizes share buffers."""
    if nbytes <= _SMALLEST:
        return _SMALLEST
    step = max(1 << (nbytes - 1).bit_length() - 3, _SMALLEST)
    return -(-nbytes // step) * step


class Pool:
    """Reuses freed buffers. A subclass says where new memory comes from."""

    def __init__(self) -> None:
        self._free_lists = defaultdict[int, list[int]](list)
        self.kept = list[object]()  # whatever else the commands that use this pool need alive
        self.tables = list[tuple[int, list[int]]]()  # the address and the words of each of theirs

    def rounded(self, nbytes: int) -> int:
        return rounded_size(nbytes)

    def start_stage(self) -> None:
        """Told when a recording comes to its next stage."""

    def allocate(self, size: int) -> Buffer:
        """For a size that has been rounded."""
        free_list = self._free_lists[size]
        return Buffer(free_list.pop() if free_list else self._reserve(size), free_list)

    def _reserve(self, size: int) -> int:
        raise NotImplementedError


class DriverPool(Pool):
    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver, self._reserved = driver, 0

    def _reserve(self, size: int) -> int:
        for _ in range(2):
            try:
                address = self._driver.ask("cuMemAlloc_v2", size)
            except DriverError as error:
                if error.status != OUT_OF_MEMORY:
                    raise
                self.empty()
            else:
                self._reserved += size
                return address
        raise MemoryError(
            f"cannot allocate {size:,} bytes on the GPU, where tensors hold {self._reserved:,}"
        )

    def allocate_arena(self, nbytes: int) -> Buffer:
        """A large one takes the place of the spare buffers that the same work left, run eagerly."""
        if nbytes < _LARGE_ARENA:
            return self.allocate(rounded_size(nbytes))
        if not self._free_lists[nbytes]:
            self.empty()
        return self.allocate(nbytes)

    def empty(self) -> None:
        for size, free_list in list(self._free_lists.items()):
            while free_list:
                self._driver.call("cuMemFree_v2", free_list.pop())
                self._reserved -= size

    def stats(self) -> dict[str, int]:
        cached = sum(size * len(free_list) for size, free_list in list(self._free_lists.items()))
        return {"in_use": self._reserved - cached, "cached": cached}


class SlotPool(Pool):
    """Gives slots, from number `first` on, in place of memory. It lists their `sizes`."""

    def __init__(self, first: int) -> None:
        super().__init__()
        self._first, self.sizes, self.numbers = first, list[int](), dict[int, int]()

    def _reserve(self, size: int) -> int:
        number = self._first + len(self.sizes)
        self.sizes.append(size)
        self.numbers[slot_address(number)] = number
        return slot_address(number)


class ArenaPool(SlotPool):
    """Slots that will lie in one arena. Only the stage that asked for a slot may reuse it."""

    def __init__(self) -> None:
        super().__init__(0)

    def rounded(self, nbytes: int) -> int:
        return -(-max(nbytes, 1) // _SMALLEST) * _SMALLEST

    def start_stage(self) -> None:
        self._free_lists.clear()


def slot_of(address: int) -> tuple[int, int] | None:
    """The number of the slot that an address lies in, if any, and its offset there."""
    return divmod(address - _FIRST_SLOT, _SLOT_STEP) if address >= _FIRST_SLOT else None
