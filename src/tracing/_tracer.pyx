"""Logging a function's ops while it runs for real, so that the first call takes effect once."""
from ..autodiff._dispatch cimport Op, Runner
from ..autodiff._tensor cimport Tensor, Variable

from .graph import ASSIGN, READ, Graph, Node


cdef class Tracer(Runner):
    """It knows values by their stamps and holds only constants, so memory is freed as usual."""

    cdef readonly object graph
    cdef readonly dict guards  # (id of the owner, name): (owner, name, value)
    cdef readonly set events
    cdef list nodes, specs
    cdef dict values
    cdef set varying

    def __init__(self):
        super().__init__()
        self.graph, self.guards, self.events = Graph(), {}, set()
        self.values, self.varying = {}, set()
        self.nodes, self.specs = self.graph.nodes, self.graph.specs

    cdef object new_value(self, Tensor tensor, bint varying):
        value = self.values[tensor.stamp] = len(self.specs)
        self.specs.append((tensor.shape, tensor.dtype))
        if tensor.array.device is not None:
            self.graph.devices[value] = tensor.array.device
        if varying:
            self.varying.add(value)
        return value

    def add_argument(self, Tensor tensor not None):
        self.graph.arguments.append(self.new_value(tensor, True))

    cpdef object value_of(self, Tensor tensor):
        if tensor is None:
            return None
        value = self.values.get(tensor.stamp)
        if value is None and isinstance(tensor, Variable):
            value = self.new_value(tensor, True)
            self.nodes.append(Node(READ, (), (), (value,), (tensor,)))
            self.guard(tensor, "_trainable")
        elif value is None:
            value = self.new_value(tensor, False)
            self.graph.constants[value] = tensor
        return value

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        cdef tuple taken = tuple([self.value_of(tensor) for tensor in inputs])
        cdef bint varying = op.on_host or not self.varying.isdisjoint(taken)
        result = Runner.run(self, op, inputs, attrs)
        outputs = result if type(result) is tuple else (result,)
        made = tuple([self.new_value(tensor, varying) for tensor in <tuple>outputs])
        self.nodes.append(Node(op, taken, attrs, made, ()))
        return result

    cpdef update(self, Op op, tuple variables, tuple inputs, tuple attrs):
        cdef tuple taken = tuple([self.value_of(tensor) for tensor in inputs])
        Runner.update(self, op, variables, inputs, attrs)
        self.nodes.append(Node(op, taken, attrs, (), variables))

    cpdef assign(self, Variable variable, Tensor value):
        taken = self.value_of(value)
        Runner.assign(self, variable, value)
        self.nodes.append(Node(ASSIGN, (taken,), (), (), (variable,)))

    cpdef reading(self, Tensor tensor, str how):
        if isinstance(tensor, Variable) or self.values.get(tensor.stamp) in self.varying:
            raise TypeError(
                f"{how} reads a tensor's values inside hotgrad.function, where later calls would "
                "not repeat it. Choose with hotgrad.where instead of `if` or a mask, return the "
                "tensor and read it outside, or wrap NumPy code with hotgrad.register_op"
            )
        Runner.reading(self, tensor, how)

    def guard(self, owner, name):
        key = id(owner), name
        if key not in self.guards and key not in self.events:  # or the function has set it
            self.guards[key] = owner, name, getattr(owner, name)
        Runner.guard(self, owner, name)

    def notice(self, event):
        self.events.add(event)
        Runner.notice(self, event)


def hold(tuple guards):
    """Whether every attribute still has the value that a trace saw."""
    for owner, name, value in guards:
        present = getattr(owner, name)
        if present is not value and present != value:
            return False
    return True
