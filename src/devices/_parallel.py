"""A device that runs each op on several others at once."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from .. import ops
from ..core.context import changed
from ..core.device import CPU, Device, resolve
from ..core.dispatch import Op, apply, moved, transfer
from ..core.execution import run_on
from ..core.operation import Operation
from ..core.promotion import as_tensor, convert, promote
from ..core.ragged import encoded, resolved
from ..core.structure import flatten, unflatten
from ..core.tensor import Tensor
from ..core.typing import DeviceLike, DType, NumpyArray, Structure, TensorLike
from ..kernels.arrays.array import Array, from_numpy, is_float_dtype
from ..kernels.arrays.planning import on_device
from ..ops.basic import filled_like

_WORTH_A_THREAD = 1 << 15  # elements
_COMBINATIONS = {"sum": ops.add, "mean": ops.add, "max": ops.maximum, "min": ops.minimum}


class _Components:
    """A handle: an array on each underlying device."""

    def __init__(self, device: Device, arrays: Sequence[Array]) -> None:
        self.arrays, self.dtype = arrays, arrays[0].dtype
        if any(array.dtype != self.dtype for array in arrays):
            raise TypeError(f"the components on {device} are {[str(x.dtype) for x in arrays]}")
        self.shape = encoded(device, [array.shape for array in arrays])


def _own(arrays: Sequence[Array]) -> tuple[Array, ...]:
    return tuple([transfer(array, array.device) for array in arrays])


def _pack(*arguments: Any) -> Array:
    *arrays, device = arguments
    handle = _Components(device, _own(arrays))
    return on_device(device, handle, handle.shape, handle.dtype)


def _pack_gradients(
    g: Sequence[Tensor | None], abstract_out: Sequence[Tensor], abstract_x: Tensor
) -> list[Tensor]:
    parts = [
        filled_like(y, 0) if part is None else part for part, y in zip(g, abstract_out, strict=True)
    ]
    return [_PACK(*parts, abstract_x.device)]


_PACK: Op = Op(
    "pack",
    _pack,
    "*parts",
    "device",
    backward=lambda g: _UNPACK(g),
    jvp="linear",
    handles_devices=True,
)
_UNPACK: Op = Op(
    "unpack",
    lambda array: _own(array.handle.arrays),
    backward=_pack_gradients,
    jvp="linear",
    handles_devices=True,
)


class ParallelDevice(Device):
    """Runs each op on all of `devices` at once, each on its own component of the tensors.

    An ordinary tensor is replicated onto it, and the gradient of that is the components' sum.
    """

    _checks_ops = True

    def __init__(self, devices: Sequence[DeviceLike]) -> None:
        if isinstance(devices, str | Device) or not (found := tuple(map(resolve, devices))):
            raise ValueError(f"ParallelDevice: expected a list of devices, not {devices!r}")
        self.devices = found
        self._runs_ahead = all(device._runs_ahead for device in found)
        self._threads: tuple[int, ThreadPoolExecutor] | None = None

    def pack(self, tensors: Sequence[TensorLike]) -> Tensor:
        """One tensor from a component for each device. Their shapes may differ."""
        if not isinstance(tensors, list | tuple) or len(tensors) != len(self.devices):
            given = len(tensors) if isinstance(tensors, list | tuple) else type(tensors).__name__
            raise ValueError(f"pack: expected a list of {len(self.devices)} tensors, not {given}")
        with changed(device=None):
            parts = map(moved, promote("pack", *tensors), self.devices)
            return _PACK(*parts, self)

    def unpack(self, tensor: TensorLike) -> list[Tensor]:
        """The components of a tensor, each on its own device."""
        return list(apply(_UNPACK, (moved(as_tensor("unpack", tensor), self),), ()))

    def all_reduce(self, tensors: Structure, op: str = "sum") -> Structure:
        """Give every component the "sum", "mean", "max" or "min" of all.

        It takes a tensor or a nested structure of them, in which None is passed over.
        """
        if op not in _COMBINATIONS:
            raise ValueError(f"all_reduce: op must be one of {list(_COMBINATIONS)}, not {op!r}")
        leaves, structure = flatten("all_reduce", tensors)
        return unflatten(structure, [x if x is None else self._reduced(x, op) for x in leaves])

    def _reduced(self, tensor: TensorLike, op: str) -> Tensor:
        parts = self.unpack(tensor)
        if any(part.shape != parts[0].shape for part in parts):
            raise ValueError(f"all_reduce: the components have shapes {[x.shape for x in parts]}")
        with changed(device=self.devices[0]):
            whole = functools.reduce(_COMBINATIONS[op], parts)
            return moved(whole / len(parts) if op == "mean" else whole, self)

    def copy_in(self, array: NumpyArray) -> _Components:
        return self._adopt(from_numpy(array))

    def copy_out(self, handle: Any) -> NumpyArray:
        raise TypeError(
            f"a tensor on {self} has {len(self.devices)} components, and no one value to copy. "
            "Take them apart with the device's unpack()"
        )

    def execute(self, op: Operation, inputs: Sequence[Any]) -> Any:
        def on_component(at: int) -> Any:
            arrays = [handle and handle.arrays[at] for handle in inputs]
            attrs = resolved(op._attrs, self, at)
            try:
                return run_on(self.devices[at], op._op, arrays, attrs, op._updated)
            except Exception as error:
                error.add_note(f"in component {at} of {self}")
                raise

        made = self._on_each(on_component, self._is_worth_threads(op, inputs))
        if type(made[0]) is tuple:
            return tuple([_Components(self, arrays) for arrays in zip(*made, strict=True)])
        return _Components(self, made)

    def close(self) -> None:
        """End its threads. The underlying devices stay open, and `unpack` still works."""
        super().close()
        if self._threads is not None:
            self._threads[1].shutdown()

    def _is_worth_threads(self, op: Operation, inputs: Sequence[Any]) -> bool:
        if self._runs_ahead and not op._op.on_host:
            return False
        elements = sum(handle.arrays[0].size for handle in inputs if handle is not None)
        plain = not op._op.on_host and all(device is CPU for device in self.devices)
        return not plain or elements >= _WORTH_A_THREAD

    def _on_each(self, work: Callable[[int], Any], threaded: bool) -> list[Any]:
        """Every component finishes before the first one's error, if any, is raised."""
        others = range(1, len(self.devices))
        if not (threaded and others):
            return [work(at) for at in (0, *others)]
        if self._threads is None or self._threads[0] != os.getpid():  # threads don't survive fork
            self._threads = os.getpid(), ThreadPoolExecutor(len(others), str(self))
        futures = [self._threads[1].submit(work, at) for at in others]
        try:
            first = work(0)
        finally:
            wait(futures)
        return [first, *(future.result() for future in futures)]

    def _adopt(self, array: Array) -> _Components:
        return _Components(self, [transfer(array, device) for device in self.devices])

    def _parts(self, handle: _Components) -> Sequence[Array]:
        return handle.arrays

    def _terms(self, gradient: Tensor) -> Sequence[Tensor]:
        return self.unpack(gradient)

    def _pack_numbers(self, numbers: Sequence[Any], beside: DType) -> Tensor:
        """A ragged size as a tensor, for arithmetic with one of the dtype `beside`."""
        dtype = beside if is_float_dtype(beside) else None
        return self.pack(
            [
                x.device._pack_numbers(x.values, beside)
                if hasattr(x, "values")
                else convert("", x, dtype)
                for x in numbers
            ]
        )
