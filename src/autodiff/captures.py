"""Finding out what a function used besides its arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..core.context import changed
from ..core.dispatch import IDENTITY, Op, Recorder, assign
from ..core.tensor import Tensor, Variable, next_id
from ..core.typing import Attributes, Inputs, Results


class Captures(Recorder):
    """Notes the tensors that ops use and that were made before it, and all Variables."""

    def __init__(self) -> None:
        self._start = next_id()
        self.tensors: dict[int, Tensor] = {}

    def note(self, tensor: Tensor) -> None:
        if tensor.id < self._start or isinstance(tensor, Variable):
            self.tensors.setdefault(tensor.id, tensor)

    def record(self, op: Op, inputs: Inputs, attrs: Attributes, result: Results) -> None:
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


@contextmanager
def rewound(earlier: Mapping[Variable, Tensor]) -> Iterator[Snapshots]:
    """A block in which Variables hold earlier values. What its recorder sees is undone too."""
    present = Snapshots()
    try:
        for variable, value in earlier.items():
            present.assigning(variable)
            assign(variable, value)
        yield present
    finally:
        for variable, value in present.values.items():
            assign(variable, value)


def held_by(variable: Tensor) -> Tensor:
    """A Variable's present value, as a tensor that nothing differentiates."""
    with changed(recorders=(), transform=None):
        return IDENTITY(variable)
