"""Pools of GPU memory. All work is on one stream, so a freed buffer can be reused at once."""

from __future__ import annotations

from collections import defaultdict

from .commands import slot_address
from .driver import OUT_OF_MEMORY, Driver, DriverError
from .stream import Buffer

_SMALLEST = 512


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

    def empty(self) -> None:
        for size, free_list in list(self._free_lists.items()):
            while free_list:
                self._driver.call("cuMemFree_v2", free_list.pop())
                self._reserved -= size

    def stats(self) -> dict[str, int]:
        cached = sum(size * len(free_list) for size, free_list in list(self._free_lists.items()))
        return {"in_use": self._reserved - cached, "cached": cached}


class PrivatePool(Pool):
    """Keeps all that it takes from another pool, so that recorded addresses stay its own."""

    def __init__(self, source: Pool) -> None:
        super().__init__()
        self._source = source

    def _reserve(self, size: int) -> int:
        self.kept.append(buffer := self._source.allocate(size))
        return buffer.address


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
