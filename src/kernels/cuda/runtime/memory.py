"""Pools of GPU memory. All work is on one stream, so a freed buffer can be reused at once."""

from __future__ import annotations

from collections import defaultdict

from .driver import OUT_OF_MEMORY, Driver, DriverError

_SMALLEST = 512


def _rounded(nbytes: int) -> int:
    """Sizes come in four steps to each doubling, so that near sizes share buffers."""
    step = max(1 << max((nbytes - 1).bit_length() - 3, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Buffer:
    """Goes back to its pool's list when it is dropped."""

    __slots__ = ("address", "free_list")

    def __init__(self, address: int, free_list: list[int]) -> None:
        self.address, self.free_list = address, free_list

    def __del__(self) -> None:
        self.free_list.append(self.address)


class Borrowed:
    """Another library's memory, which `owner` keeps alive."""

    def __init__(self, address: int, owner: object) -> None:
        self.address, self.owner = address, owner


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._free_lists = driver, defaultdict[int, list[int]](list)
        self._reserved = 0

    def allocate(self, nbytes: int) -> Buffer:
        size = _rounded(nbytes)
        free_list = self._free_lists[size]
        return Buffer(free_list.pop() if free_list else self._reserve(size), free_list)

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
        super().__init__(source._driver)
        self._source, self.kept = source, list[object]()

    def _reserve(self, size: int) -> int:
        self.kept.append(buffer := self._source.allocate(size))
        return buffer.address
