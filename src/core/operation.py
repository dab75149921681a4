"""An op as a device sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from ..kernels.arrays.array import Array
from ..kernels.arrays.planning import Planning, planned_like
from .dispatch import Op

Spec = tuple[tuple[int, ...], np.dtype[Any]]


def _primitives() -> Any:
    """Imported late, since it is written in the ops, and only devices need it."""
    return import_module("hotgrad.ops.primitives")


class Operation:
    """What `Device.execute` is asked to run."""

    def __init__(
        self, op: Op, arrays: Sequence[Array | None], attrs: tuple[Any, ...], updated: int = 0
    ) -> None:
        # With `updated`, that many leading inputs are Variables' values. Their handles are the
        # device's to change, and it returns their new ones.
        self._op, self._arrays, self._attrs, self._updated = op, arrays, attrs, updated

    @property
    def name(self) -> str:
        """The op's public name, such as "softmax" or "conv2d_input_grad"."""
        return self._op.name

    @property
    def primitive(self) -> str | None:
        """Which of `hotgrad.devices.PRIMITIVES` this is, or None if it has a decomposition."""
        return self._as_primitive[0]

    @property
    def options(self) -> dict[str, Any]:
        """A primitive's arguments besides its inputs, such as `axis`."""
        return self._as_primitive[1]

    @property
    def results(self) -> list[Spec]:
        """The shape and the dtype of each result."""
        planned = self._planned
        return [(x.shape, x.dtype) for x in (planned if type(planned) is tuple else (planned,))]

    def __repr__(self) -> str:
        return f"<operation {self.name}>"

    @cached_property
    def _as_primitive(self) -> tuple[str | None, dict[str, Any]]:
        return _primitives().as_primitive(self._op, self._arrays, self._attrs) or (None, {})

    @cached_property
    def _planned(self) -> Any:
        """The results as the CPU would lay them out. Bad input raises the CPU's error."""
        arrays = [array and planned_like(array) for array in self._arrays]
        if self._op.on_host:
            return _primitives().plan_on_host(self._op, arrays, self._attrs)
        with Planning():
            return self._call(arrays)

    def _call(self, arrays: Sequence[Array | None]) -> Any:
        """Run the op's CPU code."""
        if not self._updated:
            return self._op.cpu(*arrays, *self._attrs)
        variables = tuple(arrays[: self._updated])
        self._op.cpu(variables, tuple(arrays[self._updated :]), *self._attrs)
        return variables

    def _decomposition(self) -> Any:
        return _primitives().decomposition_of(self._op)
