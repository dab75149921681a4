"""Running one op on a device, and copying arrays between devices. None stands for the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, cast

from .._public import user_frame
from ..kernels.arrays.array import Array, from_numpy
from ..kernels.arrays.planning import alias, may_change, on_device
from ..kernels.launchers.elementwise import copy
from .context import changed
from .device import CPU, Device, host_values
from .op import OpRecord
from .operation import Operation
from .tensor import Tensor, array_of, wrap
from .typing import Attributes, NumpyArray


class _HostTrips:
    """The ops that fell back to the host because a device could not run them."""

    def __init__(self) -> None:
        self.count = 0
        self.ops: set[tuple[str, str]] = set()  # the names of a device and of an op


_trips = _HostTrips()


def went_through_host(device: Device, op: OpRecord) -> bool:
    """Whether the device has left this op, or a part of its decomposition, to the host.

    A recording of the device's own work would miss that part.
    """
    return (str(device), op.name) in _trips.ops


def _check_open(device: Device) -> None:
    if device._closed:
        raise RuntimeError(f"the device {device} is closed")


def copy_across(array: Array, device: Device | None) -> Array:
    """The same values on another device. From the CPU to itself, they are shared."""
    device = None if device is CPU else device
    if array.device is None and device is None:
        return alias(array)
    if array.device is not None and (direct := array.device._give_up(array.handle, device)):
        return cast(Array, direct)
    if device is None:
        return from_numpy(host_values(array))
    _check_open(device)
    handle = device._adopt(array)
    shape = handle.shape if device._checks_ops else array.shape
    return on_device(device, handle, shape, array.dtype)


def run_on(
    device: Device | None,
    op: OpRecord,
    arrays: Sequence[Array | None],
    attrs: Attributes,
    updated: int = 0,
) -> Any:
    """Run an op on arrays that are all on the device. It gives an array or a tuple of them."""
    call = Operation(op, arrays, attrs, updated)
    if device is None or device is CPU:
        return _run_on_cpu(call)
    _check_open(device)
    if op.on_host and op.can_fail and not device._checks_ops:
        raise _needs_the_host(call, device)
    expected = [] if device._checks_ops else call.results
    handles = device._run(call, [array and array.handle for array in arrays])
    if handles is NotImplemented:
        return _decomposed(device, call)
    several = type(handles if device._checks_ops else call._planned) is tuple
    handles = tuple(handles) if several else (handles,)
    specs = [(x.shape, x.dtype) for x in handles] if device._checks_ops else expected
    pairs = zip(handles, specs, strict=True)
    results = tuple([on_device(device, handle, *spec) for handle, spec in pairs])
    return results if several else results[0]


def _run_on_cpu(call: Operation) -> Any:
    arrays = list(call._arrays)
    for place, array in enumerate(arrays[: call._updated]):
        arrays[place] = array and (array if may_change(array) else copy(array))
    made = call._call(arrays)
    if call._updated:
        return made
    return tuple(map(alias, made)) if type(made) is tuple else alias(made)


def _needs_the_host(call: Operation, device: Device) -> TypeError:
    return TypeError(
        f"{call.name} works on NumPy arrays, and cannot run on {device}. "
        "Move its inputs with .to('cpu')"
    )


def decompose(op: OpRecord, inputs: Sequence[Any], attrs: Attributes, updated: int = 0) -> Any:
    """Run an op as simpler ones, which go through the dispatch. It gives a tensor or a tuple.

    This is what devices, vmap and export fall back on. `updated` is as for `Operation`.
    """
    assert op.decomposition is not None
    operands = (inputs[:updated], inputs[updated:]) if updated else inputs
    made = op.decomposition(*operands, *attrs)
    return made if isinstance(made, Tensor) else tuple(made)


def _decomposed(device: Device, call: Operation) -> Any:
    if call.primitive is not None:
        raise NotImplementedError(f"{device} does not run the primitive op {call.primitive!r}")
    if call._op.decomposition is None:
        return _through_the_host(device, call)
    trips, tensors = _trips.count, [array and wrap(array) for array in call._arrays]
    with changed(recorders=(), runner=None, device=device):
        made = decompose(call._op, tensors, call._attrs, call._updated)
    if _trips.count > trips:
        _trips.ops.add((str(device), call._op.name))
    return tuple([_on(device, x) for x in made]) if type(made) is tuple else _on(device, made)


def _through_the_host(device: Device, call: Operation) -> Any:
    """Copy the inputs to the CPU, and the results back. Users' callbacks are never run so."""
    if call._updated or (call._op.on_host and call._op.can_fail):
        raise _needs_the_host(call, device)
    _trips.count += 1
    if not went_through_host(device, call._op):
        _trips.ops.add((str(device), call._op.name))
        warnings.warn(
            f"{call.name} has no form that {device} can run, so it runs on the host, and its "
            "tensors are copied there and back",
            stacklevel=user_frame()[1],
        )
    arrays = [array and copy_across(array, None) for array in call._arrays]
    made = _run_on_cpu(Operation(call._op, arrays, call._attrs))
    if type(made) is tuple:
        return tuple([copy_across(each, device) for each in made])
    return copy_across(made, device)


def _on(device: Device, tensor: Tensor) -> Array:
    array = array_of(tensor)
    return array if array.device is device else copy_across(array, device)


def parts_of(array: Array) -> Sequence[Array] | None:
    """The components of a parallel array."""
    return None if array.device is None else array.device._parts(array.handle)


def values_of(array: Array) -> list[NumpyArray]:
    """An array's values, or those of each of its components."""
    parts = parts_of(array)
    return [host_values(array)] if parts is None else [x for p in parts for x in values_of(p)]
