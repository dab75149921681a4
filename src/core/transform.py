"""Transforms, which rewrite a function's ops before the tapes around them see any."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from .context import changed, context
from .dispatch import Op, apply
from .tensor import Transformed
from .typing import Attributes, Inputs, Results


class Transform:
    """Stands above the tapes that were recording when it was made.

    Inside `active()`, an op that is given a `Transformed` tensor goes to `rewrite`, and those tapes
    record the ops that it runs instead. A tape that starts inside sees the ops as they were called.
    So a transform composes with differentiation in either order, and with other transforms.
    """

    def __init__(self) -> None:
        state = context()
        self._outside = {"transform": state.transform, "recorders": state.recorders}

    @contextmanager
    def active(self) -> Iterator[Self]:
        with changed(transform=self, recorders=()):
            yield self

    def owns(self, tensor: Transformed) -> bool:
        """Whether the tensor is this transform's, and not that of one around it."""
        raise NotImplementedError

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        """Do the op's work in other ops, on what the inputs stand for."""
        raise NotImplementedError

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        with changed(**self._outside):
            if any(isinstance(x, Transformed) and self.owns(x) for x in inputs):
                return self.rewrite(op, inputs, attrs)
            results: Results = apply(op, inputs, attrs)
            return results
