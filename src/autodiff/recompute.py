"""Gradient checkpointing: trading a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from .._public import own_name
from ..kernels import _reductions
from ..kernels._elementwise import cast
from ._coerce import as_tensor
from ._context import changed, context
from ._dispatch import VARIADIC, Op, Recorder, peek, record
from ._structure import flatten, unflatten
from ._tape import Tape
from ._tensor import Tensor
from .captures import Captures, Snapshots, held_by, rewound
from .forward import Tangents
from .ops._draws import next_draw

# Under a tape a few ops give way to their decompositions, which round differently.
_ROUNDING = 1e-4


def _refuse_escape(needs: Any, g: Any, _out: Any, _inputs: Any) -> None:
    raise RuntimeError(
        "checkpoint: a gradient reached a tensor that the function made but did not return. "
        "Return it, alone or in a list, tuple or dict"
    )


_ESCAPE = Op("checkpoint", None, VARIADIC, backward=_refuse_escape)


class _Fence(Recorder):
    """Shows the outer tapes what depends on what, but gives them no values to keep."""

    def __init__(self, tapes: tuple[Recorder, ...]) -> None:
        self._tapes = tapes

    def tracks(self, tensor: Tensor) -> bool:
        return any(tape.tracks(tensor) for tape in self._tapes)

    def record(self, op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], result: Any) -> None:
        if op.differentiable:
            with changed(recorders=self._tapes):
                record(_ESCAPE, inputs, (), result)


def _fingerprint(tensor: Tensor) -> tuple[Any, float, float]:
    """The shape, the mean and the root mean square. Values on a device would have to be awaited."""
    array = peek(tensor)
    if array.device is not None or not array.size:
        return tensor.shape, 0, 0
    array, axes = array if array.dtype.kind == "f" else cast(array, float), (*range(array.ndim),)
    mean = _reductions.total(array, axes, False, array.size)
    square = _reductions.squares(array, None, axes, False, array.size)
    return tensor.shape, mean.numpy().item(), math.sqrt(square.numpy().item())


def _differ(first: tuple[Any, float, float], second: tuple[Any, float, float]) -> bool:
    change = max(abs(first[1] - second[1]), abs(first[2] - second[2]))
    return bool(first[0] != second[0] or change > _ROUNDING * first[2])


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

    def _call(self, used: Captures) -> tuple[list[Any], Any, list[Tensor]]:
        """The leaves of the result, its structure, and the tensors among those leaves."""
        args, kwargs = unflatten(self._structure, self._leaves)
        results, shape = flatten("checkpoint", self._f(*args, **kwargs))
        outputs = [each for each in results if isinstance(each, Tensor)]
        for output in outputs:
            used.note(output)
        return results, shape, outputs

    def forward(self) -> Any:
        state, self._used = context(), Snapshots()
        outer_draws, self._device = state.draws, state.device

        def draw() -> Tensor:
            with changed(draws=outer_draws):
                self._draws.append(next_draw())
            return self._draws[-1]

        others = [each for each in state.recorders if isinstance(each, Captures)]
        fence = _Fence(tuple(each for each in state.recorders if each not in others))
        with changed(recorders=(*others, self._used, fence), draws=draw):
            results, shape, outputs = self._call(self._used)
        outputs, self._inputs = list(map(held_by, outputs)), list(self._used.tensors.values())
        self._fingerprints = list(map(_fingerprint, outputs))
        record(_CHECKPOINT, tuple(self._inputs), (self,), tuple(outputs))
        rest = iter(outputs)
        return unflatten(shape, [next(rest) if isinstance(x, Tensor) else x for x in results])

    def backward(self, needs: list[bool], upstream: list[Tensor | None]) -> list[Tensor | None]:
        tape, draws = Tape(), self._draws[::-1]
        sources = [x for x, need in zip(self._inputs, needs, strict=True) if need]
        for source in sources:
            tape.follow(source)

        def draw() -> Tensor:
            if not draws:
                raise _unrepeatable("drew more random numbers")
            return draws.pop()

        with rewound(self._used.values) as used:
            recorders = (*context().recorders, used, tape)
            with changed(recorders=recorders, draws=draw, device=self._device):
                outputs = self._call(used)[2]
            self._compare(outputs)
        if any(source.id not in used.tensors for source in sources):
            raise _unrepeatable("used other tensors or Variables")
        pairs = [(y, g) for y, g in zip(outputs, upstream, strict=True) if g is not None]
        found = iter(tape.backward([y for y, _ in pairs], [g for _, g in pairs], sources, False))
        return [next(found) if need else None for need in needs]

    def _compare(self, outputs: list[Tensor]) -> None:
        if len(outputs) != len(self._fingerprints) or any(
            map(_differ, self._fingerprints, map(_fingerprint, outputs))
        ):
            raise _unrepeatable("gave other results")


_CHECKPOINT = Op(
    "checkpoint",
    None,
    VARIADIC,
    attributes=1,
    backward=lambda needs, upstream, _out, _inputs, call: call.backward(needs, upstream),
)


class _Recomputing:
    """Not a closure, which a copy of a model would share with the original."""

    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorders = context().recorders
        if not recorders or any(isinstance(each, Tangents) for each in recorders):
            return self.__wrapped__(*args, **kwargs)
        return _Pass(self.__wrapped__, (args, kwargs)).forward()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return own_name(self) or (checkpoint, (self.__wrapped__,))


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make `f` keep only its inputs for the backward pass, which then runs it again.

    The second run sees the Variables and the random numbers that the first saw, and its
    assignments are undone. Otherwise `f` must do the same both times, and return every tensor
    that needs a gradient. The backward pass raises if it finds that `f` did not.
    """
    if not callable(f):
        raise TypeError(f"checkpoint: expected a function, not {type(f).__name__}")
    return _Recomputing(f)
