"""The protocol of devices, and their names."""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .._forks import register_at_fork
from .._imports import import_late
from .._public import claim
from ..kernels.arrays.array import Array, from_numpy
from .op import ANY_DTYPE, WITHOUT_BFLOAT16, Dtypes, OpRecord
from .typing import Attributes, DeviceLike, DType, Handle, NumpyArray

if TYPE_CHECKING:
    from .operation import Operation
    from .tensor import Tensor, Variable

_CUDA_NAME = re.compile(r"cuda(?::(\d{1,4}))?")
_numbers = itertools.count()
_lock = threading.RLock()


def _renew_lock() -> None:
    """In a forked child, the thread that may have held the lock does not exist."""
    global _lock
    _lock = threading.RLock()


register_at_fork(after_in_child=_renew_lock)


class Device:
    """A place where tensors live. A subclass defines `copy_in`, `copy_out` and `execute`.

    It holds each tensor as a handle, which may be any object. `str(device)` is its name.
    """

    _name: str | None = None
    _closed = False
    _runs_ahead = False  # `execute` returns before the work is done
    # Whether it finds bad shapes itself, and its handles have a `shape` and a `dtype`.
    _checks_ops = False
    _dlpack_device = 1, 0  # where another library finds its tensors: by default, copied to the CPU
    _replays = False  # it has a `_replayer`
    _replays_host_arguments = False  # which takes arguments that are still on the CPU
    _replays_loops = False  # and takes a loop or a branch as one op
    # If its handles are arrays: a quick `(function, handles, attributes) -> handles or None`. The
    # function is the op's CPU code, or `self._planner(op)` for an op that has a launcher. Among
    # the handles may be scalars on the CPU.
    _run_arrays: Callable[..., Any] | None = None
    _faults_raised: ClassVar[int] = 0  # by a read from any device

    def copy_in(self, array: NumpyArray) -> Handle:
        """Return a handle to the values of a NumPy array, which is read-only and never changes."""
        raise NotImplementedError(f"{self} does not define copy_in")

    def copy_out(self, handle: Handle) -> NumpyArray:
        """Return a handle's values, in a NumPy array that the device will not change."""
        raise NotImplementedError(f"{self} does not define copy_out")

    def execute(self, op: Operation, inputs: Sequence[Handle]) -> Handle:
        """Run an op on handles, and return a handle to its result, or a tuple for several.

        Return NotImplemented to be given the op's decomposition instead. That is allowed for
        every op whose `primitive` is None.
        """
        raise NotImplementedError(f"{self} does not define execute")

    @cached_property
    def launchers(self) -> dict[str, Callable[..., Any]]:
        """Functions that run whole ops, by names such as "conv2d". They are tried before `execute`.

        One takes the inputs' handles and then the op's attributes by name, and returns what
        `execute` would. If the op multiplies matrices, it is also given the `precision` that it
        may round the factors to: "float64", "float32", "tf32" or "bfloat16".
        """
        return {}

    def close(self) -> None:
        """Give up what the device holds. It then takes no more work."""
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        if self._name is None:
            kind = type(self).__name__.removesuffix("Device").lower() or "device"
            self._name = f"{kind}:{next(_numbers)}"
        return self._name

    def __repr__(self) -> str:
        return f"device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self) or _registry.get(other) is self
        return other is self

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        if _registry.get(str(self)) is not self:
            raise TypeError(f"cannot pickle {self}: register it, or move its tensors to 'cpu'")
        return resolve, (str(self),)

    def _dtypes(self, op: OpRecord) -> Dtypes:
        """What an op takes and makes here. By default bfloat16 is moved, but not computed with."""
        return ANY_DTYPE if op.dtypes is ANY_DTYPE else WITHOUT_BFLOAT16

    def _precision(self, autocast: bool) -> str:
        """The `precision` of a float32 op."""
        return "bfloat16" if autocast else "float32"

    def _launch(
        self,
        op: OpRecord,
        arrays: Sequence[Any],
        inputs: Sequence[Handle],
        attrs: Attributes,
        **dtypes: DType,
    ) -> Any:
        """Call the op's launcher on `inputs`, which hold the values of `arrays`."""
        named = dict(zip(op.attributes, attrs, strict=True))
        if "autocast" in named:
            precision = self._precision(named.pop("autocast"))
            is_double = any(x is not None and x.dtype == np.float64 for x in arrays)
            named["precision"] = "float64" if is_double else precision
        return self.launchers[op.name](*inputs, **named, **dtypes)

    def _run(self, op: Operation, inputs: Sequence[Handle]) -> Any:
        """By the op's launcher if it has one that accepts, and otherwise by `execute`."""
        if op._op.name in self.launchers:
            made = self._launch(op._op, op._arrays, inputs, op._attrs)
            if made is not NotImplemented:
                return made
        return self.execute(op, inputs)

    # What follows is for the devices that are built on others.

    def _adopt(self, array: Array) -> Handle:
        """A handle to the values of an array from anywhere else."""
        return self.copy_in(host_values(array))

    def _give_up(self, handle: Handle, device: Device | None) -> Array | None:
        """A direct copy of a handle's values to another device, or None to go through the host."""
        return None

    def _parts(self, handle: Handle) -> Sequence[Array] | None:
        """The arrays behind a handle that has no one value."""
        return None

    def _terms(self, gradient: Tensor) -> Sequence[Tensor] | None:
        """The terms whose sum is a gradient's value on another device, if a copy will not do."""
        return None

    def _pack_numbers(self, numbers: Sequence[Any], beside: DType) -> Tensor:
        """A ragged size as a tensor, for arithmetic with a tensor of the dtype `beside`."""
        raise NotImplementedError

    def _view(self, handle: Handle) -> Any:
        """An object that exports a handle's memory, if `_dlpack_device` is not the CPU."""
        raise NotImplementedError

    def _replayer(self, body: Any) -> Callable[[list[Variable], list[Tensor]], list[Tensor]]:
        """A function from Variables and arguments to results, for a traced function's ops."""
        raise NotImplementedError


class _Cpu(Device):
    _name = "cpu"

    def close(self) -> None:
        pass

    def __hash__(self) -> int:
        return hash("cpu")

    def _dtypes(self, op: OpRecord) -> Dtypes:
        return op.dtypes


CPU = _Cpu()
_registry: dict[str, Device] = {"cpu": CPU}
_back_ends: dict[str, str] = {}


def register(name: str, device: Device) -> None:
    """Name a device, so that the name can stand for it. A name that is taken raises."""
    if not isinstance(name, str) or not name or not isinstance(device, Device):
        raise TypeError(f"register: expected a name and a Device, not {name!r} and {device!r}")
    with _lock:
        if name in _registry or _CUDA_NAME.fullmatch(name):
            raise ValueError(f"register: there is already a device named {name!r}")
        if _registry.get(str(device)) is not device:
            device._name = name
        _registry[name] = device


def resolve(device: DeviceLike) -> Device:
    """The device that a name stands for. A device stands for itself."""
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"expected a device or its name, not {device!r}")
    with _lock:
        if device not in _registry and (gpu := _CUDA_NAME.fullmatch(device)):
            name = f"cuda:{int(gpu[1] or 0)}"
            if name not in _registry:
                _registry[name] = _cuda_back_end().CudaDevice(int(gpu[1] or 0))
            _registry[device] = _registry[name]
        if device not in _registry:
            known = ", ".join(map(repr, sorted({*_registry, "cuda"})))
            raise ValueError(f"there is no device {device!r}, only {known}")
        return _registry[device]


claim(resolve, "hotgrad.devices")  # a device's pickle names it, even if that is not imported yet


def known_devices() -> list[Device]:
    """The open devices that have a name, each once."""
    with _lock:
        return list({id(each): each for each in _registry.values() if not each._closed}.values())


def register_back_end(kind: str, module: str) -> None:
    """Name the module that has a kind of device. It is imported when the first one is used."""
    _back_ends[kind] = module


def _cuda_back_end() -> ModuleType:
    return import_late(_back_ends["cuda"])


def foreign_gpu_array(name: str, data: Any, may_copy: bool = True) -> Array:
    """An array that shares the GPU memory of another library's."""
    array: Array = _cuda_back_end().share(name, data, may_copy)
    return array


def host_values(array: Array) -> NumpyArray:
    """An array's values, which may have to be fetched."""
    if array.device is None:
        return array.numpy()
    try:
        values = np.asarray(array.device.copy_out(array.handle))
    except Exception:
        Device._faults_raised += 1
        raise
    if (values.shape, values.dtype) != (array.shape, array.dtype):
        raise ValueError(
            f"{array.device}.copy_out gave {values.dtype} of shape {values.shape} for a tensor "
            f"that is {array.dtype} of shape {array.shape}"
        )
    return from_numpy(values).numpy()
