"""The part of the dispatch that moves tensors between devices, and hands ops to them.

Beside arrays, None stands for the CPU.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

from numpy.typing import NDArray

from ..kernels.arrays.array import Array, from_numpy
from ..kernels.arrays.planning import alias, may_change, on_device
from ..kernels.launchers.elementwise import copy
from .context import changed, context
from .device import CPU, Device, host_values, resolve
from .dispatch import PASS, Op, Runner, apply, array_of, give_up_shared, use_placement
from .operation import Operation
from .tensor import Tensor, Variable, wrap


def _check_open(device: Device) -> None:
    if device._closed:
        raise RuntimeError(f"the device {device} is closed")


def transfer(array: Array, device: Device | None) -> Array:
    """The same values on a device, behind a handle of their own."""
    device = None if device is CPU else device
    if array.device is device:
        same: Array = alias(array) if device is None else run_on(device, IDENTITY, (array,), ())
        return same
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
    op: Op,
    arrays: Sequence[Array | None],
    attrs: tuple[Any, ...],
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
    handles = device.execute(call, [array and array.handle for array in arrays])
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


def _decomposed(device: Device, call: Operation) -> Any:
    if call.primitive is not None:
        raise NotImplementedError(f"{device} does not run the primitive op {call.primitive!r}")
    decomposition = call._decomposition()
    if decomposition is None:
        raise _needs_the_host(call, device)
    tensors: list[Any] = [array and wrap(array) for array in call._arrays]
    if call._updated:
        tensors = [tensors[: call._updated], tensors[call._updated :]]
    with changed(recorders=(), runner=None, device=device):
        made = decomposition(*tensors, *call._attrs)
        if isinstance(made, Tensor):
            return array_of(moved(made, device))
        return tuple([array_of(moved(each, device)) for each in made])


def parts_of(array: Array) -> Sequence[Array] | None:
    """The components of a parallel array."""
    return None if array.device is None else array.device._parts(array.handle)


def values_of(array: Array) -> list[NDArray[Any]]:
    """An array's values, or those of each of its components."""
    parts = parts_of(array)
    return [host_values(array)] if parts is None else [x for p in parts for x in values_of(p)]


def same_array(array: Array) -> Array:
    return array


IDENTITY = Op("identity", same_array, vjp=[PASS], jvp="linear", ignores_device_block=True)
# The tape brings each gradient back to its source's device.
COPY = Op("to", transfer, vjp=[PASS], jvp="linear", handles_devices=True)


@functools.cache
def _on_a_device(op: Op) -> Op:
    """For an op without inputs, a twin that is told where to make its result."""

    def make(device: Device, op: Op, *attrs: Any) -> Any:
        return run_on(device, op, (), attrs)

    return Op(op.name, make, 0, handles_devices=True, recipe=(_on_a_device, (op,)))


def made_on(device: Any, op: Op, *attrs: Any) -> Tensor:
    """The result of an op without inputs, on a device, or by default where ops now run."""
    if device is None:
        return op(*attrs)
    with changed(device=resolve(device)):
        return op(*attrs)


def moved(tensor: Tensor, device: Device) -> Tensor:
    return tensor if tensor.device is device else COPY(tensor, device)


def pulled_to(gradient: Tensor, device: Device | None) -> Tensor:
    """A gradient on its source's device. That of a replicated source is a sum."""
    if gradient.device is (device or CPU):
        return gradient
    terms = gradient.device._terms(gradient)
    if terms is None:
        return COPY(gradient, device or CPU)
    return functools.reduce(Tensor.__add__, [pulled_to(term, device) for term in terms])


def _common_device(name: str, tensors: Sequence[Tensor | None]) -> Device:
    found = CPU
    for tensor in tensors:
        if tensor is not None and tensor.device is not CPU:
            if found is not CPU and tensor.device is not found:
                raise ValueError(
                    f"{name}: its inputs are on {found} and on {tensor.device}. Move one with "
                    ".to(), or run the op inside `with hotgrad.device(...)`"
                )
            found = tensor.device
    return found


def apply_after_moving(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Any:
    """Copy the inputs to where the op must run, and apply it. None if they are all there."""
    block = None if op.ignores_device_block else context().device
    device = block or _common_device(op.name, inputs)
    if not inputs and device is not CPU:
        return _on_a_device(op)(device, op, *attrs)
    if all(x is None or x.device is device for x in inputs):
        return None
    return apply(op, tuple([x if x is None else moved(x, device) for x in inputs]), attrs)


def run(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Any:
    arrays = [None if x is None else array_of(x) for x in inputs]
    made = run_on(next(x.device for x in arrays if x is not None), op, arrays, attrs)
    return tuple(map(wrap, made)) if type(made) is tuple else wrap(made)


def beside_variables(
    op: Op, variables: tuple[Variable, ...], inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """The inputs of an update, on its Variables' device."""
    device = variables[0].device
    for variable in variables:
        if variable.device is not device:
            raise ValueError(f"{op.name}: its Variables are on {device} and on {variable.device}")
    with changed(recorders=()):
        return tuple([moved(x, device) for x in inputs])


def update(
    op: Op, variables: Sequence[Variable], inputs: Sequence[Tensor], attrs: tuple[Any, ...]
) -> None:
    given = [array_of(x) for x in inputs]  # first, so that a Variable among them counts as shared
    give_up_shared(variables)
    arrays = [*map(array_of, variables), *given]
    made = run_on(arrays[0].device, op, arrays, attrs, len(variables))
    for variable, array in zip(variables, made, strict=True):
        rebind(variable, array)


def rebind(variable: Variable, array: Array) -> None:
    """Make a Variable hold an array, unseen by tapes and traces."""
    Runner.__new__(Runner).assign(variable, wrap(array))


@contextmanager
def device(device: Any) -> Iterator[Device]:
    """A block whose ops run on a device, to which their inputs are copied.

    Backward passes and optimiser steps run where their tensors are, inside the block too.
    """
    found = resolve(device)
    with changed(device=found):
        yield found


def placed_on(place: Any) -> AbstractContextManager[Any]:
    """The block for a `device` argument, which may be None."""
    return nullcontext() if place is None else changed(device=resolve(place))


use_placement(sys.modules[__name__])
