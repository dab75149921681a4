"""Gradient checkpointing: trading a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ._coerce import as_tensor
from ._context import changed, context
from ._dispatch import VARIADIC, Op, assign, record
from ._structure import flatten, unflatten
from ._tape import Tape
from ._tensor import Tensor
from .captures import Captures, Snapshots, held_by
from .forward import Tangents
from .ops._draws import next_draw


class _Pass:
    """One call of a function, with all that it takes to repeat it exactly."""

    def __init__(self, f: Callable[..., Any], arguments: Any) -> None:
        leaves, self._structure = flatten("checkpoint", arguments)
        self._leaves = [
            as_tensor("checkpoint", x) if isinstance(x, np.ndarray) else x for x in leaves
        ]
        self._f, self._draws = f, list[Tensor]()

    def _call(self) -> tuple[list[Any], Any]:
        args, kwargs = unflatten(self._structure, self._leaves)
        return flatten("checkpoint", self._f(*args, **kwargs))

    def forward(self) -> Any:
        state, self._used = context(), Snapshots()
        outer_draws, self._device = state.draws, state.device

        def draw() -> Tensor:
            with changed(draws=outer_draws):
                self._draws.append(next_draw())
            return self._draws[-1]

        others = [each for each in state.recorders if isinstance(each, Captures)]
        with changed(recorders=(*others, self._used), draws=draw):
            results, shape = self._call()
        self._places = [place for place, each in enumerate(results) if isinstance(each, Tensor)]
        for place in self._places:
            self._used.note(results[place])
            results[place] = held_by(results[place])
        self._inputs = list(self._used.tensors.values())
        outputs = tuple(results[place] for place in self._places)
        record(_CHECKPOINT, tuple(self._inputs), (self,), outputs)
        return unflatten(shape, results)

    def backward(self, needs: list[bool], upstream: list[Tensor | None]) -> list[Tensor | None]:
        tape, earlier = Tape(), self._used.values
        sources = [x for x, need in zip(self._inputs, needs, strict=True) if need]
        present = {variable: held_by(variable) for variable in earlier}
        try:
            for variable, value in earlier.items():
                assign(variable, value)
            for source in sources:
                tape.follow(source)
            recorders = (*context().recorders, tape)
            with changed(recorders=recorders, draws=self._replay_draws(), device=self._device):
                results = self._call()[0]
        finally:
            for variable, value in present.items():
                assign(variable, value)
        pairs = [
            (results[at], g) for at, g in zip(self._places, upstream, strict=True) if g is not None
        ]
        found = iter(tape.backward([y for y, _ in pairs], [g for _, g in pairs], sources, False))
        return [next(found) if need else None for need in needs]

    def _replay_draws(self) -> Callable[[], Tensor]:
        rest = list(reversed(self._draws))

        def draw() -> Tensor:
            if not rest:
                raise RuntimeError("checkpoint: the function did not do the same when run again")
            return rest.pop()

        return draw


_CHECKPOINT = Op(
    "checkpoint",
    None,
    VARIADIC,
    attributes=1,
    backward=lambda needs, upstream, _out, _inputs, call: call.backward(needs, upstream),
)


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make `f` keep only its inputs for the backward pass, which then runs it again.

    The second run sees the Variables and the random numbers that the first saw, and its
    assignments are undone. Otherwise `f` must do the same both times.
    """

    @functools.wraps(f, updated=())
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        recorders = context().recorders
        if not recorders or any(isinstance(each, Tangents) for each in recorders):
            return f(*args, **kwargs)
        return _Pass(f, (args, kwargs)).forward()

    return recomputing
