"""hotgrad.function: the traces of a function, and when it runs eagerly instead."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, overload

from .._public import own_name, user_frame
from ..autodiff.captures import rewound
from ..core.arguments import Arguments
from ..core.context import changed, context
from ..graph.listing import Listing
from ..graph.passes import simplify
from ..ops.arguments import integer
from ..ops.draws import ADVANCE, RESTORE
from .budget import Budget
from .cache import TraceCache
from .capture import Capture
from .outputs import Unrepeatable
from .places import Call
from .taped import TapedCapture
from .traces import Trace
from .watcher import can_watch

_MISSES_TO_WARN = 6  # in a row


class CacheInfo(NamedTuple):
    """The counts of a cache of traces."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


class _EvictOnDeath:
    """Drops a trace when an object that its guards expect has died, and with it the Variables."""

    def __init__(self, function: Function) -> None:
        self._function = weakref.ref(function)
        self.trace_id: int | None = None

    def __call__(self, _: object) -> None:
        if (function := self._function()) is not None:
            function._forget(self.trace_id)


class Function(TraceCache):
    """A function that is traced once for each situation that it meets, and then replayed."""

    def __init__(self, fn: Callable[..., Any], max_traces: int) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._name = fn, str(getattr(fn, "__name__", type(fn).__name__))
        self._max_traces, self._warned = max_traces, False
        self.cache_clear()

    def cache_info(self) -> CacheInfo:
        """The hits, misses, limit and size of the cache of traces, as in `functools`."""
        size = sum(trace.program is not None for trace in self._traces)
        return CacheInfo(self._hits, self._misses, self._max_traces, size)

    def cache_clear(self) -> None:
        """Drop every trace, and reset the counts."""
        self._traces, self._newest, self._budget = (), None, Budget()
        self._hits = self._misses = self._streak = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts with no traces, since those name the original's Variables."""
        remake = functools.partial(function, max_traces=self._max_traces)
        return own_name(self) or (remake, (self._fn,))

    def graph(self, *args: Any, **kwargs: Any) -> Listing:
        """The ops that a call with these arguments replays. Variables and random state are kept."""
        return self._graph(args, kwargs, 0)

    def _graph(self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: int) -> Listing:
        given = Arguments(self._name, args, kwargs, bound)
        call = Call(self._fn, given.args, given.kwargs, context().device, context().autocast)
        for trace in self._traces:
            if trace.program is not None and trace.guards.read(call) is not None:
                return Listing(simplify(trace.program.graph))
        random_state = ADVANCE(0)
        try:
            with rewound({}) as used, changed(recorders=(used,), runner=None):
                capture = Capture(call, _EvictOnDeath(self), undoable=True)
                try:
                    graph = capture.graph()
                except Unrepeatable as error:
                    raise TypeError(f"{self._name} has no graph, because {error}") from None
                finally:
                    capture.outputs.undo()
        finally:
            RESTORE(random_state)
        return Listing(simplify(graph))

    def _miss(self, fields: tuple[Any, ...]) -> Any:
        call = Call(*fields)
        self._misses, self._streak, self._newest = self._misses + 1, self._streak + 1, None
        is_stuck = self._streak >= _MISSES_TO_WARN and not self._warned
        if is_stuck and self._traces and (failure := self._traces[0].first_failure(call)):
            self._warn_of_changes(failure.path)
        if not (can_watch() and self._budget.allows_tracing(call)):
            return call.function(*call.args, **call.kwargs)
        spoiled = self._spoiled_by_own_call(call)
        capture = (TapedCapture if call.is_taped else Capture)(
            call, eviction := _EvictOnDeath(self)
        )
        self._budget.charge(capture.op_count)
        if capture.was_first_use:
            if is_stuck:
                self._warn_of_plain_code("it makes a new Variable on every call")
            return capture.result
        trace = capture.trace()
        if (failure := trace.first_failure(call)) is not None:
            trace.unsettled_by = failure.path
            # One change may be a setup on first use. After two, they will go on.
            if failure.path in spoiled:
                self._forget(id(spoiled[failure.path]))
                cause = f"it changes {failure.path}, which it also reads"
                trace = Trace(trace.guards.first(failure.position), cause=cause)
        eviction.trace_id, self._newest = id(trace), trace
        self._traces = (trace, *self._traces[: self._max_traces - 1])
        self._prepare(trace, call)
        return capture.result

    def _spoiled_by_own_call(self, call: Call) -> dict[str, Trace]:
        """The traces that miss this call because of what their own call changed, by its path."""
        return {
            failure.path: trace
            for trace in self._traces
            if trace.unsettled_by
            and (failure := trace.first_failure(call))
            and failure.path == trace.unsettled_by
        }

    def _prepare(self, trace: Trace, call: Call) -> None:
        """Plan a trace that fits the next call, or say why that call will be a plain one."""
        if (slots := trace.guards.read(call)) is None:
            return
        if trace.program is None:
            self._warn_of_plain_code(trace.cause)
        elif not trace.program.graph.devices:
            trace.program.plan(slots)

    def _call_plain(self, trace: Trace, fields: tuple[Any, ...]) -> Any:
        call = Call(*fields)
        self._misses += 1
        self._warn_of_plain_code(trace.cause if trace.program is None else trace.program.failure)
        return call.function(*call.args, **call.kwargs)

    def _forget(self, trace_id: int | None) -> None:
        self._traces = tuple([trace for trace in self._traces if id(trace) != trace_id])
        if id(self._newest) == trace_id:
            self._newest = None

    def _warn_of_plain_code(self, cause: str | None) -> None:
        if cause is not None:
            self._warn(f"{self._name} runs eagerly, because {cause}")

    def _warn_of_changes(self, path: str) -> None:
        self._warn(
            f"{self._name} found no trace to replay {self._streak} times in a row, because {path} "
            "keeps changing. Pass changing numbers and arrays as tensors, and pad to a few shapes"
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])


class _Method:
    """A Function, bound to an instance."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__._call((self.__self__, *args), kwargs, 1)

    def graph(self, *args: Any, **kwargs: Any) -> Listing:
        return self.__func__._graph((self.__self__, *args), kwargs, 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)


@overload
def function(fn: Callable[..., Any], *, max_traces: int = 32) -> Function: ...
@overload
def function(*, max_traces: int = 32) -> Callable[[Callable[..., Any]], Function]: ...
def function(fn: Callable[..., Any] | None = None, *, max_traces: int = 32) -> Any:
    """Trace `fn` on its first call, and replay its ops while all that it read stays the same.

    This changes its speed, and never its tensors. What a replay cannot reproduce runs as plain
    code, with one warning. `print` and logging run only while tracing.
    """
    limit = integer("function: max_traces", max_traces, 1)
    if fn is None:
        return functools.partial(function, max_traces=limit)
    if not callable(fn):
        raise TypeError(f"function: expected a function, not {type(fn).__name__}")
    return Function(fn, limit)
