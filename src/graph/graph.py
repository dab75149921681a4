"""A traced function: its ops in order, on numbered values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..core.context import changed
from ..core.dispatch import Op, apply, assign, update
from ..core.placement import IDENTITY, same_array
from ..core.tensor import Tensor, Variable

# These two stand in nodes only. They name one Variable.
READ, ASSIGN = Op("read", same_array, 0), Op("assign", same_array)


class Node(NamedTuple):
    """One op. If it names Variables and is neither READ nor ASSIGN, it updates them in place."""

    op: Op
    inputs: tuple[int | None, ...]
    attrs: tuple[Any, ...]
    outputs: tuple[int, ...]
    variables: tuple[Variable, ...] = ()

    @property
    def has_effect(self) -> bool:
        return self.op.can_fail or (bool(self.variables) and self.op is not READ)


@dataclass(repr=False, eq=False)
class Graph:
    """The ops of a traced function, and the shape and dtype of each value."""

    nodes: list[Node] = field(default_factory=list)
    specs: list[tuple[tuple[int, ...], np.dtype[Any]]] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    constants: dict[int, Tensor] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)
    devices: dict[int, Any] = field(default_factory=dict)  # of the values that are not on the CPU

    def last_uses(self) -> list[int]:
        """The last node that takes each value: -1 for none, and past the end for a result."""
        last = [-1] * len(self.specs)
        for place, node in enumerate(self.nodes):
            for value in node.inputs:
                if value is not None:
                    last[value] = place
        for value in self.results:
            last[value] = len(self.nodes)
        return last

    def interpret(self, arguments: list[Tensor]) -> list[Tensor]:
        """Run the ops one by one through the dispatch, where tapes and other traces see them."""
        values: dict[Any, Any] = {None: None, **self.constants}
        values.update(zip(self.arguments, arguments, strict=True))
        with changed(device=None):  # the nodes hold every copy between devices
            self._run_nodes(values)
        return [values[value] for value in self.results]

    def _run_nodes(self, values: dict[Any, Any]) -> None:
        last = self.last_uses()
        for place, (op, inputs, attrs, outputs, variables) in enumerate(self.nodes):
            operands = tuple([values[value] for value in inputs])
            if op is ASSIGN:
                assign(variables[0], operands[0])
            elif variables and op is not READ:
                update(op, variables, operands, *attrs)
            else:
                made = IDENTITY(variables[0]) if op is READ else apply(op, operands, attrs)
                values.update(zip(outputs, made if type(made) is tuple else (made,), strict=True))
            for value in inputs + outputs:
                if value is not None and last[value] <= place:
                    values.pop(value, None)
