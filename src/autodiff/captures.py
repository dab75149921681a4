"""Finding out what a function used besides its arguments."""

from __future__ import annotations

from typing import Any

from ._context import changed
from ._dispatch import Op, Recorder, assign
from ._tensor import Tensor, Variable, next_id
from .ops._basic import IDENTITY


class Captures(Recorder):
    """Notes the tensors that ops use and that were made before it, and all Variables."""

    def __init__(self) -> None:
        self.start = next_id()
        self.tensors: dict[int, Tensor] = {}

    def note(self, tensor: Tensor) -> None:
        if tensor.id < self.start or isinstance(tensor, Variable):
            self.tensors.setdefault(tensor.id, tensor)

    def record(self, op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], result: Any) -> None:
        for tensor in inputs:
            if tensor is not None:
                self.note(tensor)


class Snapshots(Captures):
    """Also keeps what each Variable held when it was first used or changed."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Variable, Tensor] = {}

    def note(self, tensor: Tensor) -> None:
        super().note(tensor)
        if isinstance(tensor, Variable):
            self.assigning(tensor)

    def assigning(self, variable: Variable) -> None:
        if variable not in self.values:
            self.values[variable] = held_by(variable)

    def restore(self) -> None:
        for variable, value in self.values.items():
            assign(variable, value)


def held_by(variable: Tensor) -> Tensor:
    """A Variable's present value, as a tensor that nothing differentiates."""
    with changed(recorders=()):
        return IDENTITY(variable)
