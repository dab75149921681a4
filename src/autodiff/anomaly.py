"""Finding the op that first makes a NaN or an infinity."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._public import user_frame
from ..core.context import changed, context
from ..core.dispatch import Op, Runner, peek
from ..core.execution import values_of
from ..core.tensor import Tensor, Variable
from ..core.typing import Attributes, Inputs


def _faults(tensors: Inputs) -> tuple[bool, bool]:
    """Whether any holds a NaN, and whether any holds an infinity."""
    floats = [peek(x) for x in tensors if x is not None and x._is_float]
    values = [part for array in floats for part in values_of(array)]
    return any(np.isnan(v).any() for v in values), any(np.isinf(v).any() for v in values)


class _Detector(Runner):
    def origin(self) -> str | None:
        frame, _ = user_frame()
        return frame and f"{frame.f_code.co_filename}, line {frame.f_lineno}"

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Any:
        before = _faults(inputs)  # first, since the op may overwrite a donated input
        result = super().run(op, inputs, attrs)
        if inputs:
            self._judge(op, inputs, before, result if isinstance(result, tuple) else (result,))
        return result

    def update(
        self,
        op: Op,
        variables: tuple[Variable, ...],
        inputs: Inputs,
        attrs: Attributes,
    ) -> None:
        before = _faults(variables + inputs)
        super().update(op, variables, inputs, attrs)
        self._judge(op, inputs, before, variables)

    def _judge(
        self, op: Op, inputs: Inputs, before: tuple[bool, bool], outputs: tuple[Tensor, ...]
    ) -> None:
        nan, infinity = _faults(outputs)
        if before[0] or not (nan or (infinity and not before[1])):
            return
        shapes = ", ".join(str(x.shape) for x in inputs if x is not None)
        made = f"made {'a NaN' if nan else 'an infinity'} from inputs of shape {shapes}"
        node = context().rule
        if node is None:
            raise FloatingPointError(f"{op.label} {made}, at {self.origin()}")
        raise FloatingPointError(
            f"the gradient of {node.op.label} {made} (in {op.label}). "
            f"{node.op.label} was called at {node.origin or 'a line outside detect_anomaly'}"
        )


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """A block that raises FloatingPointError at the first op that makes a NaN or an infinity.

    It names the op, its shapes and the line that called it, in the backward pass too. It is slow.
    """
    with changed(runner=_Detector()):
        yield
