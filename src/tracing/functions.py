"""hotgrad.function: keying calls, and the cache of their traces."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, overload

from .._public import own_name
from ..autodiff import Tensor, guard_attribute
from ..autodiff._context import changed, context
from ..autodiff._structure import unflatten
from ..autodiff.captures import rewound
from ..autodiff.ops._common import integer
from ..autodiff.ops._draws import ADVANCE, RESTORE
from ._bindings import Bindings
from ._keys import signature
from ._shortcut import Shortcut
from ._tracer import hold
from .listing import Listing
from .passes import simplify
from .traces import Trace, is_observed

_MISSES_TO_WARN = 6  # in a row


class CacheInfo(NamedTuple):
    """The counts of a cache of traces."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


class Function(Shortcut):
    """A function that is traced once for each signature, and then replayed."""

    def __init__(self, fn: Callable[..., Any], max_traces: int) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, str(getattr(fn, "__name__", type(fn).__name__))
        self._max_traces, self._bindings, self._lock = max_traces, Bindings(fn), threading.RLock()
        self._version, self._warned = 0, False
        self.cache_clear()

    def cache_info(self) -> CacheInfo:
        """The hits, misses, limit and size of the cache of traces, as in `functools`."""
        with self._lock:
            size = sum(map(len, self._traces.values()))
            return CacheInfo(self._hits, self._misses, self._max_traces, size)

    def cache_clear(self) -> None:
        """Drop every trace, and reset the counts."""
        self._traces: dict[Any, list[Trace]] = {}
        self._hits = self._misses = self._streak = 0
        self._latest = None
        self._previous: dict[str, Any] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts with no traces, since those name the original's Variables."""
        remake = functools.partial(function, max_traces=self._max_traces)
        return own_name(self) or (remake, (self._fn,))

    def _call_in_full(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = context()
        key, leaves, inputs = signature(self._name, (args, kwargs))
        # Under a tape, ops without a rule give way to their decompositions: a graph of its own.
        key = key, bool(state.recorders), state.device
        if state.runner is not None:
            guard_attribute(self._bindings, "version")
        if state.draws is not None:  # inside a checkpoint, which must see each draw
            return self._call(key, leaves, inputs)
        if (trace := self._find(key)) is not None:
            # A custom gradient's rule is a closure over one call's tensors.
            if "custom gradient" in trace.events and is_observed():
                return self._call(key, leaves, inputs)
            if (results := trace.run(inputs)) is not None:
                self._hits += 1
                self._streak, trace.last_used = 0, self._hits + self._misses
                nested = kwargs or any(isinstance(x, list | tuple | dict) for x in args)
                if not nested and len(inputs) == len(args) and key[1:] == (False, None):
                    self._latest = trace, self._version, len(inputs)
                return trace.structured(results)
            self._drop(key, trace)
        self._note_miss(args, kwargs)
        trace = self._trace(key, leaves, inputs)
        result, trace.first_result = trace.first_result, None
        # A Variable that was made in this call will be there, or be made anew, in the next.
        if "new variable" not in trace.events:
            if not (state.recorders or trace.graph.devices):
                trace.plan(inputs)
            self._keep(key, trace)
        return result

    def graph(self, *args: Any, **kwargs: Any) -> Listing:
        """The ops that a call with these arguments replays. Variables and random state are kept."""
        key, leaves, inputs = signature(self._name, (args, kwargs))
        key = key, False, context().device
        if (trace := self._find(key)) is None:
            random_state = ADVANCE(0)
            try:
                with rewound({}) as used, changed(recorders=(used,), runner=None):
                    trace = self._trace(key, leaves, inputs)
            finally:
                RESTORE(random_state)
        return Listing(simplify(trace.graph))

    def _call(self, key: Any, leaves: list[Any], inputs: list[Tensor]) -> Any:
        rest = iter(inputs)
        filled = [next(rest) if type(leaf) is Tensor else leaf for leaf in leaves]
        args, kwargs = unflatten(key[0][0], filled)
        try:
            return self._fn(*args, **kwargs)
        finally:
            self._bindings.settle()

    def _trace(self, key: Any, leaves: list[Any], inputs: list[Tensor]) -> Trace:
        return Trace(self._name, functools.partial(self._call, key, leaves), inputs)

    def _find(self, key: Any) -> Trace | None:
        if (version := self._bindings.version) != self._version:
            self._version, self._traces, self._latest = version, {}, None
        try:
            traces = self._traces.get(key, ())
        except TypeError as error:
            raise TypeError(
                f"function: the arguments of {self._name} must be tensors, arrays or hashable "
                f"values, in lists, tuples or dicts: {error}"
            ) from None
        for trace in traces:
            if hold(trace.guards):
                return trace
        return None

    def _keep(self, key: Any, trace: Trace) -> None:
        with self._lock:
            trace.last_used = self._hits + self._misses
            self._traces[key] = [trace, *self._traces.get(key, ())]
            kept = [(key, trace) for key, traces in self._traces.items() for trace in traces]
            if len(kept) > self._max_traces:
                self._drop(*min(kept, key=lambda pair: pair[1].last_used))

    def _drop(self, key: Any, trace: Trace) -> None:
        with self._lock:
            self._latest = None
            if rest := [each for each in self._traces.pop(key, ()) if each is not trace]:
                self._traces[key] = rest

    def _note_miss(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._misses, self._streak = self._misses + 1, self._streak + 1
        if self._warned or self._streak < _MISSES_TO_WARN - 1:
            return
        try:
            named = inspect.signature(self._fn).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            named = {f"{place}": value for place, value in enumerate(args)} | kwargs
        previous = self._previous
        self._previous = {name: signature(self._name, value)[0] for name, value in named.items()}
        if self._streak >= _MISSES_TO_WARN:
            changing = [f"argument {x!r}" for x in named if previous.get(x) != self._previous[x]]
            if not changing and self._bindings.changed:
                changing = [f"the variable {self._bindings.changed!r}"]
            cause = " and ".join(changing) or "a mode, or the set of Variables,"
            self._warned = True
            warnings.warn(
                f"{self._name} was traced {self._streak} times in a row, because {cause} keeps "
                "changing. Pass changing numbers as tensors, and pad to a few shapes",
                RuntimeWarning,
                stacklevel=3,
            )


class _Method:
    """A Function, bound to an instance."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def graph(self, *args: Any, **kwargs: Any) -> Listing:
        return self.__func__.graph(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)


@overload
def function(fn: Callable[..., Any], *, max_traces: int = 32) -> Function: ...
@overload
def function(*, max_traces: int = 32) -> Callable[[Callable[..., Any]], Function]: ...
def function(fn: Callable[..., Any] | None = None, *, max_traces: int = 32) -> Any:
    """Trace `fn` on its first call with each signature, and replay its ops on later ones.

    Tensors and arrays among the arguments are inputs, keyed by shape, dtype and device.
    Other arguments are keyed by value. Variables, random state and optimiser options stay live;
    any other captured value is a constant, so pass changing ones as tensors. The Python runs
    only while tracing.
    """
    limit = integer("function: max_traces", max_traces, 1)
    if fn is None:
        return functools.partial(function, max_traces=limit)
    if not callable(fn):
        raise TypeError(f"function: expected a function, not {type(fn).__name__}")
    return Function(fn, limit)
