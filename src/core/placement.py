"""Choosing where tensors are made, and bringing gradients back to their sources' devices."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..kernels.arrays.array import Array
from .context import changed, context
from .device import CPU, Device, resolve
from .dispatch import COPY, Op, Runner
from .tensor import Tensor, Variable, wrap
from .typing import DeviceLike


def made_on(device: DeviceLike | None, op: Op, *attrs: object) -> Tensor:
    """The result of an op without inputs, on a device, or by default where ops now run."""
    now = context()
    is_plain = now.device is None and now.runner is None and now.transform is None
    if device is None or (device is CPU and is_plain):
        return op(*attrs)
    with changed(device=resolve(device)):
        return op(*attrs)


def pulled_to(gradient: Tensor, device: Device | None) -> Tensor:
    """A gradient on its source's device. That of a replicated source is a sum."""
    if gradient.device is (device or CPU):
        return gradient
    terms = gradient.device._terms(gradient)
    if terms is None:
        return COPY(gradient, device or CPU)
    return functools.reduce(Tensor.__add__, [pulled_to(term, device) for term in terms])


def rebind(variable: Variable, array: Array) -> None:
    """Make a Variable hold an array, unseen by tapes and traces."""
    Runner.__new__(Runner).assign(variable, wrap(array))


@contextmanager
def device(device: DeviceLike) -> Iterator[Device]:
    """A block whose ops run on a device, to which their inputs are copied.

    Backward passes and optimiser steps run where their tensors are, inside the block too.
    """
    found = resolve(device)
    with changed(device=found):
        yield found


def placed_on(place: DeviceLike | None) -> AbstractContextManager[None]:
    """The block for a `device` argument, which may be None."""
    return nullcontext() if place is None else changed(device=resolve(place))
