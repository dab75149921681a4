"""Transforms, which rewrite a function's ops before the tapes around them see any."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from ..kernels.arrays.planning import on_device
from .context import changed, context
from .device import CPU, Device
from .dispatch import Op, apply, is_differentiated, note_assignment, record
from .ragged import code_of
from .tensor import Tensor, Transformed, Variable, array_of, wrap
from .typing import Attributes, DType, Inputs, Results, Sizes


def described(shape: Sizes, dtype: DType, device: Device) -> Tensor:
    """A tensor that only tells a `Transformed` what to look like."""
    if device is CPU and type(sum(shape)) is not int:  # an export has left a size free
        shape = tuple(map(code_of, shape))
    return wrap(on_device(None if device is CPU else device, None, shape, dtype))


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class Transform:
    """Stands above the tapes that were recording when it became active.

    Inside `active()`, an op that is given a `Transformed` tensor goes to `rewrite`, and those tapes
    record the ops that it runs instead. A tape that starts inside sees the ops as they were called.
    So a transform composes with differentiation in either order, and with other transforms.
    """

    _outside: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)

    @contextmanager
    def active(self) -> Iterator[Self]:
        state, earlier = context(), self._outside
        try:
            self._outside = {"transform": state.transform, "recorders": state.recorders}
            with changed(transform=self, recorders=()):
                yield self
        finally:
            self._outside = earlier

    def outside(self) -> changed:
        """A block whose ops the tapes and transforms around this one see."""
        return changed(**self._outside)

    def owns(self, tensor: Tensor | None) -> bool:
        """Whether the tensor is this transform's, and not that of one around it."""
        return isinstance(tensor, Transformed) and getattr(tensor, "transform", None) is self

    def takes(self, op: Op, inputs: Inputs) -> bool:
        return any(map(self.owns, inputs))

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        """Do the op's work in other ops, on what the inputs stand for."""
        raise NotImplementedError

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        for tensor in inputs:
            if tensor is not None:  # a tape outside may want it, or the rewritten ops twice
                array_of(tensor).donated = False
        with self.outside():
            if self.takes(op, inputs):
                return self.rewrite(op, inputs, attrs)
            results: Results = apply(op, inputs, attrs)
            return results

    def record(self, op: Op, inputs: Inputs, attrs: Attributes, results: Results) -> None:
        """Called for an op that never ran, and only gives its results a rule."""
        with self.outside():
            record(op, inputs, attrs, results)

    def differentiates(self, tensor: Tensor) -> bool:
        """Whether anything outside will want a derivative through the tensor."""
        with self.outside():
            return is_differentiated(tensor)

    def assigning(self, variable: Variable) -> None:
        """Called before a Variable changes."""
        with self.outside():
            note_assignment(variable)
