"""Running an ATen graph whose rules, arguments, casts and last uses have been worked out once."""
cimport cython
from libc.stdint cimport int64_t

from ...core.context cimport Context, context
from ...core.tensor cimport Tensor
from ...kernels.arrays.array cimport checked_dtype, numpy_dtype
from ...kernels._call cimport NO_DTYPE

from torch import fx

from ...ops.conversion import COPYING
from .aten_rules import Updated as _Updated

cdef object Node = fx.Node, Updated = _Updated


cdef object filled(object argument, dict values):
    """With each node replaced by its value."""
    if type(argument) is Node:
        return values[argument]
    if isinstance(argument, list):
        return [filled(each, values) for each in argument]
    if isinstance(argument, tuple):
        return tuple([filled(each, values) for each in argument])
    return fx.map_arg(argument, values.get) if type(argument) is slice else argument


cdef object cast(object value, int dtype):
    if dtype == NO_DTYPE:
        return value
    if isinstance(value, Tensor):
        if (<Tensor>value).array.layout.dtype != dtype:
            return value.astype(numpy_dtype(dtype))
    elif isinstance(value, (list, tuple)):
        return [cast(each, dtype) for each in value]
    return value


cdef int code_of(object dtype) except -2:
    return NO_DTYPE if dtype is None else checked_dtype(dtype)


@cython.final
cdef class AtenStep:
    """How to compute a node: `function(*arguments)`, with each node's value in its place.

    The tensors are first cast to `takes`, and each result to its dtype in `makes`, unless that is
    None. `copied` are the operands whose memory PyTorch's result does not share.
    """

    cdef object node, function
    cdef list arguments, makes, copied
    cdef int takes
    cdef bint autocast

    def __init__(self, node, function, arguments, takes=None, makes=(), autocast=False, copied=()):
        self.node, self.function, self.arguments = node, function, list(arguments)
        self.takes, self.makes = code_of(takes), [code_of(each) for each in makes]
        self.autocast, self.copied = autocast, list(copied)

    cpdef run(self, dict values):
        """Add the node's value and return it. An argument that it changes gets a new one."""
        cdef Context state = context()
        cdef bint outer = state.autocast
        arguments = [cast(filled(each, values), self.takes) for each in self.arguments]
        state.autocast = self.autocast
        try:
            result = self.function(*arguments)
        finally:
            state.autocast = outer
        if type(result) is Updated:
            for place, new in result.arguments.items():
                values[self.arguments[place]] = new
            result = result.result
        if self.makes and isinstance(result, (list, tuple)):
            result = [cast(each, dtype) for each, dtype in zip(result, self.makes, strict=True)]
        elif self.makes:
            result = cast(result, self.makes[0])
        values[self.node] = result
        return result

    cdef bint stands_for_a_copy(self, Tensor made, dict values) except -1:
        for operand in self.copied:
            value = values[operand]
            if isinstance(value, Tensor) and (<Tensor>value).array.storage is made.array.storage:
                return True
        return False


@cython.final
cdef class Program:
    """A graph, with the step that `step_of` gives for each of its ops."""

    cdef list placeholders, steps, last_used
    cdef object outputs

    def __init__(self, graph, step_of):
        nodes = [node for node in graph.nodes if node.op == "call_function"]
        self.placeholders = list(graph.find_nodes(op="placeholder"))
        self.steps, self.last_used = [step_of(node) for node in nodes], []
        self.outputs = graph.output_node().args[0]
        if not isinstance(self.outputs, (list, tuple)):
            self.outputs = [self.outputs]
        kept = {*self.placeholders, *graph.output_node().all_input_nodes}
        for node in reversed(nodes):
            self.last_used.append([x for x in (node, *node.all_input_nodes) if x not in kept])
            kept.update(node.all_input_nodes)
        self.last_used.reverse()

    def __len__(self):
        return len(self.steps)

    def __call__(self, *inputs):
        """The only output."""
        (output,), _, _ = self.run(list(inputs), False)
        return output

    def run(self, list inputs, bint are_lent):
        """The outputs, the inputs' values at the end, and how many elements the ops gave.

        If the inputs `are_lent`, PyTorch may write to them later, so a clone must be a real one.
        """
        cdef dict values = dict(zip(self.placeholders, inputs, strict=True))
        cdef set lent = {(<Tensor>x).array.storage for x in inputs if isinstance(x, Tensor)}
        cdef int64_t elements = 0
        cdef Py_ssize_t at
        cdef AtenStep step
        for at in range(len(self.steps)):
            step = self.steps[at]
            made = step.run(values)
            if isinstance(made, Tensor):
                elements += (<Tensor>made).array.layout.size
                if are_lent and (<Tensor>made).array.storage in lent and (
                    step.stands_for_a_copy(<Tensor>made, values)
                ):
                    values[step.node] = COPYING(made)
            for node in <list>self.last_used[at]:
                del values[node]
        return list(filled(self.outputs, values)), filled(self.placeholders, values), elements
