"""The usual call of a traced function: a few tensors or arrays, like those of the call before."""
from libc.stdint cimport int64_t

from ..autodiff._context cimport Context, context
from ..autodiff._tensor cimport Tensor

from numpy import ndarray

from ..autodiff._coerce import as_tensor
from ._tracer import hold


cdef class Shortcut:
    """Replays the latest trace if it fits, and otherwise leaves the call to `_call_in_full`."""

    cdef public object _latest  # a trace, the version of the bindings, and its count of arguments
    cdef public object _bindings
    cdef public str _name
    cdef public int64_t _hits, _misses, _streak

    def __call__(self, /, *args, **kwargs):
        cdef Context state = context()
        cdef list inputs
        latest = self._latest
        if latest is None or kwargs or state.recorders or not (
            state.runner is None and state.device is None and state.draws is None
        ):
            return self._call_in_full(args, kwargs)
        trace, version, count = <tuple>latest
        for each in args:
            if type(each) is not ndarray and (type(each) is not Tensor or (<Tensor>each).hollow):
                return self._call_in_full(args, kwargs)
        inputs = [each if type(each) is Tensor else as_tensor(self._name, each) for each in args]
        if len(inputs) == count and self._bindings.version == version and hold(trace.guards):
            for plan in trace.plans:
                results = plan.run(inputs)
                if results is not None:
                    self._hits, self._streak = self._hits + 1, 0
                    trace.last_used = self._hits + self._misses
                    return trace.structured(results)
        return self._call_in_full(tuple(inputs), kwargs)
