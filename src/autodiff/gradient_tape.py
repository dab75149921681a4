"""GradientTape: the checks and structures around the tape itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

from ..core.context import TapeScope, changed, context
from ..core.dispatch import moved
from ..core.promotion import as_tensor, convert
from ..core.structure import flatten, flatten_like, unflatten
from ..core.tensor import Tensor, Variable
from ..core.typing import Structure, TensorLike
from ..ops import zeros
from ..ops.basic import filled_like
from .mapping import jacobians
from .tape import Tape

Unconnected = Literal["none", "zero", "raise"]


def seed_for(name: str, target: Tensor, given: TensorLike | None) -> Tensor:
    """The upstream gradient to start from: ones, unless one is given."""
    if given is None:
        return filled_like(target, 1)
    with changed(device=None):
        seed = moved(convert(name, given, target.dtype), target.device)
    if seed.shape != target.shape:
        raise ValueError(f"{name}: got shape {seed.shape} for a tensor of shape {target.shape}")
    return seed


class GradientTape(TapeScope):
    """Records the ops that its thread runs inside `with`, to give their gradients afterwards.

    Trainable Variables are watched automatically. Only a `persistent` tape gives gradients twice.
    """

    __slots__ = ("_persistent",)
    _tape: Tape

    def __init__(self, persistent: bool = False) -> None:
        self._persistent = bool(persistent)
        self._tape = Tape()
        self._tape.is_persistent = self._persistent

    def __enter__(self) -> Self:
        if self._recording:
            raise RuntimeError("GradientTape: this tape is already recording")
        context().recorders += (self._tape,)
        self._recording = True
        return self

    def watch(self, tensors: Structure) -> None:
        """Record the ops that use a tensor, or any in a nested structure, from here on."""
        for tensor in _tensors("watch", flatten("watch", tensors)[0]):
            self._tape.follow(tensor)

    def reset(self) -> None:
        """Forget what was recorded and watched."""
        self._tape.clear()

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """A block whose ops this tape does not see."""
        state = context()
        if self._tape not in state.recorders:
            raise RuntimeError("stop_recording: the tape is not recording on this thread")
        place = state.recorders.index(self._tape)
        state.recorders = state.recorders[:place] + state.recorders[place + 1 :]
        try:
            yield
        finally:
            state.recorders = (*state.recorders[:place], self._tape, *state.recorders[place:])

    def gradient(
        self,
        target: Structure,
        sources: Structure,
        output_gradients: Structure = None,
        unconnected: Unconnected = "none",
    ) -> Structure:
        """The gradient of the sum of `target` by each source, in the structure of `sources`.

        `output_gradients` weights the target. For a source that the target does not depend on,
        `unconnected` gives None, gives zeros or raises.
        """
        leaves, structure = self._sources("gradient", sources, unconnected)
        if type(target) is Tensor:
            targets, given = [target], [output_gradients]
        else:
            targets, shape = flatten("gradient", target)
            targets = [as_tensor("gradient", each) for each in _tensors("gradient", targets)]
            given = [None] * len(targets)
            if output_gradients is not None:
                given = flatten_like("gradient", shape, output_gradients, "output_gradients")
        seeds = [seed_for("gradient", *pair) for pair in zip(targets, given, strict=True)]
        found = self._tape.backward(targets, seeds, leaves, self._persistent)
        if unconnected != "none":
            found = _connected("gradient", found, leaves, (), unconnected)
        return unflatten(structure, found)

    def jacobian(
        self, target: Tensor, sources: Structure, unconnected: Unconnected = "none"
    ) -> Structure:
        """For each source, the derivatives of shape `target.shape + source.shape`.

        The backward passes of the target's elements run together, in batches of a bounded size.
        """
        leaves, structure = self._sources("jacobian", sources, unconnected)
        (target,) = _tensors("jacobian", [target])
        found = jacobians(self._tape, target, leaves)
        if not self._persistent:
            self._tape.backward([], [], [], False)
        return unflatten(
            structure, _connected("jacobian", found, leaves, target.shape, unconnected)
        )

    def _sources(self, name: str, sources: Structure, unconnected: str) -> tuple[list[Tensor], Any]:
        if self._tape.spent:
            raise RuntimeError(
                f"{name}: this tape has been used; make it with persistent=True to ask it again"
            )
        if unconnected not in ("none", "zero", "raise"):
            raise ValueError(
                f"{name}: unconnected must be 'none', 'zero' or 'raise', not {unconnected!r}"
            )
        leaves, structure = flatten(name, sources)
        for source in leaves:
            if type(source) is not Variable:
                _tensors(name, [source])
                if not (isinstance(source, Variable) or self._tape.knows(source)):
                    raise ValueError(
                        f"{name}: a source of shape {source.shape} was neither watched nor "
                        "computed from what was; call tape.watch(source) before using it"
                    )
        return leaves, structure


def zeros_for(leading: tuple[int, ...], source: Tensor) -> Tensor:
    """The derivatives, by `source`, of something of shape `leading` that does not depend on it."""
    return zeros(leading + source.shape, source.dtype, device=source.device)


def _tensors(name: str, leaves: list[Any]) -> list[Tensor]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name}: expected tensors or Variables, not {type(leaf).__name__}")
    return leaves


def _connected(
    name: str,
    found: Sequence[Tensor | None],
    sources: list[Tensor],
    leading: tuple[int, ...],
    unconnected: str,
) -> list[Tensor | None]:
    results = list(found)
    for place, source in enumerate(sources):
        if results[place] is None and unconnected == "raise":
            raise ValueError(f"{name}: the target does not depend on source {place}")
        if results[place] is None and unconnected == "zero":
            results[place] = zeros_for(leading, source)
    return results
