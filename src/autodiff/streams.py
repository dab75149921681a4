"""Random draws inside a transform, where the generator's state is a tensor like any other."""

from collections.abc import Callable

import numpy as np

from ..core.context import changed
from ..core.dispatch import Op
from ..core.tensor import Tensor
from ..core.transform import Transform
from ..core.typing import Attributes, Inputs
from ..ops.draws import ADVANCE, GIVE_BACK

_RESERVED = 1 << 40  # draws, for work that cannot tell ahead how many it makes


class Stream:
    """Does the ops on the random state for a transform. `begin` gives its first state."""

    def __init__(self, begin: Callable[[], Tensor]) -> None:
        self._begin = begin
        self.start: Tensor | None = None
        self._base: Tensor | None = None  # the state is so many draws after this
        self._drawn = 0
        self._given: dict[int, tuple[Tensor, int]] = {}  # the same of each state, by its id

    @property
    def count(self) -> int | None:
        """How many draws were made, or None if that depends on values."""
        return self._drawn if self._base is self.start else None

    def rewind(self) -> None:
        self._base, self._drawn = self.start, 0

    def run(self, owner: Transform, op: Op, inputs: Inputs, attrs: Attributes) -> Tensor:
        """Call it outside the owner."""
        if self.start is None:
            self.start = self._base = self._begin()
        if op is not ADVANCE:
            state = inputs[-1]
            assert state is not None
            self._base, self._drawn = self._given.get(state.id, (state, 0))
            return state
        base = self._base
        assert base is not None
        with owner.active(), changed(device=None):
            state = base + np.array([0, self._drawn]) if self._drawn else base
        self._given[state.id] = base, self._drawn
        self._drawn += attrs[0]
        return state


def reserve(count: int | None) -> Tensor:
    """The state that some work draws from. If the `count` is not known, `settle` must follow."""
    return ADVANCE(_RESERVED if count is None else count)


def settle(start: Tensor, end: Tensor) -> None:
    """Go on from the state at which the work ended."""
    GIVE_BACK(start.to("cpu"), end.to("cpu"), _RESERVED)
