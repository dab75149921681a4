"""Gradient checkpointing: trading a second forward pass for the memory of the first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from .._public import own_name
from ..core.arguments import Arguments
from ..core.context import changed, context
from ..graph.builder import GraphBuilder
from ..graph.graph import Graph
from .forward import Tangents
from .op_log import OpLog
from .tape import Tape


def _call_logged(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `f`, while the tapes that are recording keep placeholders for what it makes."""
    recorders = context().recorders
    outer = next((each for each in recorders if isinstance(each, OpLog)), None)
    log = OpLog(outer, GraphBuilder(Graph()))
    earlier = {tape: tape.op_log for tape in recorders if isinstance(tape, Tape)}
    try:
        for tape in earlier:
            tape.op_log = log
        # The log comes first, so that it knows an op's results before a tape saves them.
        with changed(recorders=(log, *recorders)):
            return f(*args, **kwargs)
    finally:
        for tape, before in earlier.items():
            tape.op_log = before


class _Recomputing:
    """Not a closure, which a copy of a model would share with the original."""

    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any], bound: int = 0) -> None:
        functools.update_wrapper(self, f, updated=())
        self._bound = bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorders = context().recorders
        # A tensor carries its tangents, which a second run would not give it.
        if not recorders or any(isinstance(each, Tangents) for each in recorders):
            return self.__wrapped__(*args, **kwargs)
        given = Arguments("checkpoint", args, kwargs, self._bound)
        try:
            return _call_logged(self.__wrapped__, given.args, given.kwargs)
        finally:
            given.write_back()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self._as_method, instance)

    @functools.cached_property
    def _as_method(self) -> _Recomputing:
        return _Recomputing(self.__wrapped__, bound=1)

    def __reduce__(self) -> Any:
        return own_name(self) or (checkpoint, (self.__wrapped__,))


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make `f` keep only its inputs for the backward pass, which then runs its ops again.

    Its Python runs once, so its results, its side effects and its gradients are those of `f`.
    """
    if not callable(f):
        raise TypeError(f"checkpoint: expected a function, not {type(f).__name__}")
    return _Recomputing(f)
