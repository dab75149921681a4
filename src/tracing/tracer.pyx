"""Logging a function's ops while it runs for real, so that the first call takes effect once."""
from ..core.context cimport context
from ..core.dispatch cimport Op, Runner
from ..core.tensor cimport Tensor, Variable, next_id
from .watcher cimport CodeWatcher

import weakref

from ..core.typing import TensorSpec
from ..graph.graph import ASSIGN, READ, Graph, Node

cdef object new_tuple = tuple.__new__


cdef class Tracer(Runner):
    """It knows values by their versions and holds none that it saw made, so memory is freed.

    Every tensor from outside enters the graph as a constant. Those that guards find become its
    arguments afterwards.
    """

    cdef readonly object graph
    cdef readonly object first_id  # tensors with smaller ids are older than the call
    cdef readonly dict live  # attributes, by (id of the owner, name): (weak owner, value)
    cdef readonly set events
    cdef readonly list causes  # why a replay would not be the same as this call
    cdef readonly dict reads  # the values that Python looked at, and how
    cdef readonly dict made  # a weak reference to the tensor of each value that an op gave
    cdef readonly set saved  # the constants that a gradient rule brought with it
    cdef CodeWatcher watcher
    cdef list nodes, specs
    cdef dict values

    def __init__(self, CodeWatcher watcher not None):
        self.inner, self.watcher, self.first_id = context().runner, watcher, next_id()
        self.graph, self.live, self.events, self.causes = Graph(), {}, set(), []
        self.values, self.reads, self.made, self.saved = {}, {}, {}, set()
        self.nodes, self.specs = self.graph.nodes, self.graph.specs

    cdef object new_value(self, Tensor tensor):
        value = self.values[tensor.version] = len(self.specs)
        self.specs.append(new_tuple(TensorSpec, (tensor.shape, tensor.dtype)))
        if tensor.array.device is not None:
            self.graph.devices[value] = tensor.array.device
        return value

    cpdef object value_of(self, Tensor tensor):
        if tensor is None:
            return None
        value = self.values.get(tensor.version)
        if value is None and isinstance(tensor, Variable):
            value = self.new_value(tensor)
            self.nodes.append(Node(READ, (), (), (value,), (tensor,)))
            self.guard(tensor, "_trainable")
        elif value is None:
            value = self.new_value(tensor)
            self.graph.constants[value] = tensor
            if context().rule is not None:
                self.saved.add(value)
        return value

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        cdef list made = []
        # A replay runs the op's Python too, if it has any, so that needs no guards.
        self.watcher.paused += 1
        try:
            taken = tuple([self.value_of(tensor) for tensor in inputs])
            result = Runner.run(self, op, inputs, attrs)
            for tensor in result if type(result) is tuple else (result,):
                made.append(value := self.new_value(tensor))
                self.made[value] = weakref.ref(tensor)
            # Node's own constructor is Python code, which is slow under the watcher.
            self.nodes.append(new_tuple(Node, (op, taken, attrs, tuple(made), ())))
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
            self.nodes.append(Node(op, taken, attrs, (), variables))
        finally:
            self.watcher.paused -= 1

    cpdef assign(self, Variable variable, Tensor value):
        taken = self.value_of(value)
        Runner.assign(self, variable, value)
        self.nodes.append(Node(ASSIGN, (taken,), (), (), (variable,)))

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
