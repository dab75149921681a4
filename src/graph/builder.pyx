"""Building a graph from ops as they are called.

Tracing, staging a loop's body, checkpointing and export each intercept ops at their own level of
the dispatch, and decide what a tensor from outside becomes. All of them then record with this.
"""
cimport cython

from ..core.context cimport context
from ..core.dispatch cimport Op
from ..core.tensor cimport Tensor

from ..core.typing import TensorSpec
from .graph import Node

# The constructors of named tuples are Python code, which is slow while a function is watched.
cdef object new_tuple = tuple.__new__


@cython.final
cdef class GraphBuilder:
    """It knows tensors by their versions. It holds only constants, so the others can be freed."""

    def __init__(self, graph):
        self.graph, self.values = graph, {}

    cpdef find(self, Tensor tensor):
        """The tensor's value in the graph, or None if it has none or is itself None."""
        return None if tensor is None else self.values.get(tensor.version)

    cpdef new_value(self, Tensor tensor):
        """Give the tensor a new value, with its shape, dtype and device."""
        cdef list specs = self.graph.specs
        value = self.values[tensor.version] = len(specs)
        specs.append(new_tuple(TensorSpec, (tensor.shape, tensor.dtype)))
        if tensor.array.device is not None:
            self.graph.devices[value] = tensor.array.device
        return value

    cpdef value_of(self, Tensor tensor):
        """As `find`, but a tensor from outside becomes a constant."""
        value = self.find(tensor)
        if value is None and tensor is not None:
            value = self.new_value(tensor)
            self.graph.constants[value] = tensor
        return value

    def new_argument(self, Tensor tensor not None, bint late=False):
        """Make the tensor the graph's next argument or late argument, and return it."""
        (self.graph.late_arguments if late else self.graph.arguments).append(self.new_value(tensor))
        return tensor

    def alias(self, Tensor tensor not None, value):
        """Let one more tensor stand for an existing value."""
        self.values[tensor.version] = value

    cpdef tuple add_node(self, Op op, tuple inputs, tuple attrs, results, tuple variables=()):
        """`inputs` are values, and `results` is a tensor or a tuple. It returns their values."""
        cdef list outputs = []
        for tensor in <tuple>results if type(results) is tuple else (results,):
            outputs.append(self.new_value(tensor))
        made = tuple(outputs)
        if context().autocast:
            self.graph.under_autocast.update(made)
        self.graph.nodes.append(new_tuple(Node, (op, inputs, attrs, made, variables)))
        return made
