"""A device that notes what it is asked to do, and passes it on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ..core.context import context
from ..core.device import Device, host_values, resolve
from ..core.dispatch import transfer
from ..core.execution import parts_of, run_on
from ..core.operation import Operation
from ..core.ragged import decoded
from ..core.tensor import Tensor
from ..core.typing import DeviceLike, NumpyArray
from ..kernels.arrays.array import Array, from_numpy


class LogEntry(str):
    """The name of an op, or "copy_in" or "copy_out", with the shapes that it took and gave.

    `results` is empty if it raised. `backward` says that a backward pass ran it.
    """

    inputs: tuple[Any, ...]
    results: tuple[Any, ...]
    backward: bool

    def __new__(cls, name: str, inputs: Sequence[Array | None] = ()) -> Self:
        entry = super().__new__(cls, name)
        entry.inputs, entry.results = _shapes(inputs), ()
        entry.backward = context().rule is not None
        return entry

    @property
    def name(self) -> str:
        """The name, as a plain string."""
        return str(self)

    def __repr__(self) -> str:
        taken, given = (" ".join(map(str, shapes)) for shapes in (self.inputs, self.results))
        words = ["backward" * self.backward, self, taken, given and f"-> {given}"]
        return f"<{' '.join(filter(None, words))}>"


def _shapes(arrays: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(decoded(array.shape) for array in arrays if array is not None)


class LoggingDevice(Device):
    """Runs everything on `inner`, and adds a `LogEntry` to the list `log` for each op and copy."""

    _checks_ops = True

    def __init__(self, inner: DeviceLike = "cpu") -> None:
        self.inner, self.log = resolve(inner), list[LogEntry]()

    def copy_in(self, array: NumpyArray) -> Array:
        return self._adopt(from_numpy(array))

    def copy_out(self, handle: Array) -> NumpyArray:
        return host_values(self._give_up(handle, None))

    def execute(self, op: Operation, inputs: Sequence[Any]) -> Any:
        self.log.append(entry := LogEntry(op.name, inputs))
        made = run_on(self.inner, op._op, inputs, op._attrs, op._updated)
        entry.results = _shapes(made if type(made) is tuple else [made])
        return made

    def _adopt(self, array: Array) -> Array:
        self.log.append(LogEntry("copy_in", [array]))
        return transfer(array, self.inner)

    def _give_up(self, handle: Array, device: Device | None) -> Array:
        self.log.append(LogEntry("copy_out", [handle]))
        return transfer(handle, device)

    def _parts(self, handle: Array) -> Sequence[Array] | None:
        return parts_of(handle)

    def _terms(self, gradient: Tensor) -> Sequence[Tensor]:
        return [gradient.to(self.inner)]
