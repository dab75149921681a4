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
from ._tensor import Tensor, next_id
from .captures import Captures, Snapshots, held_by
from .forward import Tangents
from .ops._draws import next_draw


def _unrepeatable(how: str) -> RuntimeError:
    return RuntimeError(
        f"checkpoint: when run again for the backward pass, the function {how}. Pass what changes, "
        "such as a loop's variable, as an argument, and keep the mode until the gradient is taken"
    )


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
        places = [place for place, each in enumerate(results) if isinstance(each, Tensor)]
        for place in places:
            self._used.note(results[place])
            results[place] = held_by(results[place])
        self._inputs = list(self._used.tensors.values())
        self._made = range(self._used.start, next_id())
        outputs = tuple(results[place] for place in places)
        self._shapes = [y.shape for y in outputs]
        record(_CHECKPOINT, tuple(self._inputs), (self,), outputs)
        return unflatten(shape, results)

    def backward(self, needs: list[bool], upstream: list[Tensor | None]) -> list[Tensor | None]:
        tape, now = Tape(), Snapshots()
        sources = [x for x, need in zip(self._inputs, needs, strict=True) if need]
        try:
            for variable, value in self._used.values.items():
                now.assigning(variable)
                assign(variable, value)
            for source in sources:
                tape.follow(source)
            outputs = self._repeat(tape, now, sources)
        finally:
            now.restore()
        pairs = [(y, g) for y, g in zip(outputs, upstream, strict=True) if g is not None]
        found = iter(tape.backward([y for y, _ in pairs], [g for _, g in pairs], sources, False))
        return [next(found) if need else None for need in needs]

    def _repeat(self, tape: Tape, used: Snapshots, sources: list[Tensor]) -> list[Tensor]:
        """The second run. One that visibly differs from the first would give wrong gradients."""
        first, draws = self._used, self._draws[::-1]

        def draw() -> Tensor:
            if not draws:
                raise _unrepeatable("drew more random numbers")
            return draws.pop()

        with changed(recorders=(*context().recorders, used, tape), draws=draw, device=self._device):
            results = self._call()[0]
        # A layer that makes its weights on first use draws for them only once.
        initialised = any(variable.id in self._made for variable in first.values)
        if draws and not (initialised and len(draws) == len(self._draws)):
            raise _unrepeatable("drew fewer random numbers")
        outputs = [each for each in results if isinstance(each, Tensor)]
        if [y.shape for y in outputs] != self._shapes:
            raise _unrepeatable("gave results of other shapes")
        for output in outputs:
            used.note(output)
        # What the first run made may have been cached since.
        others = used.tensors.keys() - first.tensors.keys()
        others.update(variable.id for variable in used.values if variable not in first.values)
        if any(x < used.start and x not in self._made for x in others) or any(
            source.id not in used.tensors for source in sources
        ):
            raise _unrepeatable("used other tensors or Variables")
        return outputs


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
    assignments are undone. Otherwise `f` must do the same both times: using other tensors raises.
    """

    @functools.wraps(f, updated=())
    def recomputing(*args: Any, **kwargs: Any) -> Any:
        recorders = context().recorders
        if not recorders or any(isinstance(each, Tangents) for each in recorders):
            return f(*args, **kwargs)
        return _Pass(f, (args, kwargs)).forward()

    return recomputing
