"""Recording a function's ops while it really runs, so that the first call takes effect once."""
from ..core.context cimport context
from ..core.dispatch cimport Op, Runner
from ..core.tensor cimport Tensor, Variable, next_id
from ..graph.builder cimport GraphBuilder
from .watcher cimport CodeWatcher

import weakref

from ..graph.graph import ASSIGN, READ, Graph


cdef class Tracer(Runner):
    """Every tensor from outside enters the graph as a constant.

    Those that the guards can find become its arguments afterwards.
    """

    cdef readonly GraphBuilder builder
    cdef readonly object graph
    cdef readonly object first_id  # tensors with smaller ids are older than the call
    cdef readonly dict live  # attributes, by (id of the owner, name): (weak owner, value)
    cdef readonly set events
    cdef readonly list causes  # why a replay would not be the same as this call
    cdef readonly dict reads  # the values that Python looked at, and how
    cdef readonly dict made  # a weak reference to the tensor of each value that an op gave
    cdef readonly set saved  # the constants that a gradient rule brought with it
    cdef CodeWatcher watcher

    def __init__(self, CodeWatcher watcher not None):
        self.inner, self.watcher, self.first_id = context().runner, watcher, next_id()
        self.graph, self.live, self.events, self.causes = Graph(), {}, set(), []
        self.builder, self.reads, self.made, self.saved = GraphBuilder(self.graph), {}, {}, set()

    cpdef value_of(self, Tensor tensor):
        value = self.builder.find(tensor)
        if value is not None or tensor is None:
            return value
        if isinstance(tensor, Variable):
            self.guard(tensor, "_trainable")
            return self.builder.add_node(READ, (), (), tensor, (tensor,))[0]
        value = self.builder.value_of(tensor)
        if context().rule is not None:
            self.saved.add(value)
        return value

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        # A replay runs the op's Python too, if it has any, so that needs no guards.
        self.watcher.paused += 1
        try:
            taken = tuple([self.value_of(tensor) for tensor in inputs])
            result = Runner.run(self, op, inputs, attrs)
            outputs = self.builder.add_node(op, taken, attrs, result)
            for value, tensor in zip(outputs, result if type(result) is tuple else (result,)):
                self.made[value] = weakref.ref(tensor)
        except Exception as error:
            self.refuse(f"it catches the {type(error).__name__} that {op.label} raised")
            raise
        finally:
            self.watcher.paused -= 1
        return result

    cpdef update(self, Op op, tuple variables, tuple inputs, tuple attrs):
        self.watcher.paused += 1
        try:
            taken = tuple([self.value_of(tensor) for tensor in inputs])
            Runner.update(self, op, variables, inputs, attrs)
            self.builder.add_node(op, taken, attrs, (), variables)
        finally:
            self.watcher.paused -= 1

    cpdef assign(self, Variable variable, Tensor value):
        taken = self.value_of(value)
        Runner.assign(self, variable, value)
        self.builder.add_node(ASSIGN, (taken,), (), (), (variable,))

    cpdef reading(self, Tensor tensor, str how):
        self.reads.setdefault(self.value_of(tensor), how)
        Runner.reading(self, tensor, how)

    def guard(self, owner, name):
        key = id(owner), name
        if key not in self.events:  # or the function has set it
            known = self.live.get(key)
            if known is None or known[0]() is not owner:
                self.live[key] = weakref.ref(owner), getattr(owner, name)

    def notice(self, event):
        self.events.add(event)

    def refuse(self, cause):
        self.causes.append(cause)
