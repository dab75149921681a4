"""Finding the trace that fits a call. This is the fast path of a traced function."""
from libc.stdint cimport int64_t

from ..core.arguments cimport Arguments
from ..core.context cimport Context, context
from ..core.tensor cimport Tensor
from .guards cimport Guards

from ..autodiff.tape import Tape
from .profiling import Profiler


cdef inline bint is_intercepted(Context state) noexcept:
    """Whether a transform or another trace must see each op. A profiler can follow a replay."""
    return state.transform is not None or not (
        state.runner is None or (type(state.runner) is Profiler and state.runner.inner is None)
    )


def is_observed(Context state not None):
    """Whether anything must see each op."""
    return len(state.recorders) > 0 or is_intercepted(state)


cdef inline bint is_first_order(tuple recorders) except -1:
    """Whether they are one tape, which will not differentiate its own backward pass."""
    return len(recorders) == 1 and type(recorders[0]) is Tape and (
        not recorders[0].is_persistent
    )


cdef class TraceCache:
    """The base class of a traced function. The subclass has the methods for the slow paths."""

    cdef public object _fn
    cdef public str _name
    cdef public tuple _traces  # the most recently used first. It is replaced, so it needs no lock
    cdef public object _newest  # the trace that the call before this one made
    cdef public object _budget
    cdef public int64_t _hits, _misses, _streak

    def __call__(self, /, *args, **kwargs):
        return self._call(args, kwargs, 0)

    cpdef _call(self, tuple args, dict kwargs, Py_ssize_t bound):
        """The first `bound` arguments are a method's instance."""
        cdef Py_ssize_t place
        cdef bint only_tensors = not kwargs
        for place in range(bound, len(args)):
            only_tensors &= isinstance(args[place], Tensor)
        if only_tensors:
            return self.dispatch(args, kwargs)
        cdef Arguments given = Arguments(self._name, args, kwargs, bound)
        try:
            return self.dispatch(given.args, given.kwargs)
        finally:
            given.write_back()

    cdef dispatch(self, tuple args, dict kwargs):
        cdef Context state = context()
        cdef bint is_taped = len(state.recorders) > 0
        if is_intercepted(state) or (is_taped and not is_first_order(state.recorders)):
            self._misses += 1
            return self._fn(*args, **kwargs)
        cdef tuple call = (self._fn, args, kwargs, state.device, state.autocast, is_taped)
        cdef tuple traces = self._traces
        cdef list slots
        for trace in traces:
            slots = (<Guards>trace.guards).read(call)
            if slots is not None:
                if trace is not traces[0]:
                    self._traces = (trace, *[each for each in self._traces if each is not trace])
                return self.run(trace, slots, state)
        return self._miss(call)

    cdef run(self, object trace, list slots, Context state):
        program = trace.program
        self._streak = 0
        if self._newest is not None:
            self._budget.was_replayed_at_once, self._newest = self._newest is trace, None
        if program is None or program.failure is not None:
            return self._call_plain(trace, slots[0])
        self._hits += 1
        plan = program.latest_plan
        if plan is not None and state.runner is None and program.recovery is None:
            results = plan.run([slots[slot] for slot in <list>program.input_slots])
            if results is not None:
                return results[0] if program.result is None else program.finish(slots, results)
        result = program.replay(slots)
        if program.failure is not None:
            self._warn_of_plain_code(program.failure)
        return result
