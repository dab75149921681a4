"""The ops of a checkpointed block, from which the tensors that a tape would keep are made again.

A tape records the block as usual, but keeps a placeholder for each tensor that the block made. The
first placeholder that the backward pass needs runs the logged ops, and so fills all the others.
"""
cimport cython

from ..core.dispatch cimport Op, Recorder
from ..core.tensor cimport Tensor, snapshot

import weakref

from .._imports import import_late
from ..core.context import changed


@cython.final
cdef class OpLog(Recorder):
    """A recorder that keeps only a block's inputs. `outer` is the log of a block around it."""

    def __init__(self, OpLog outer, builder):
        self.outer, self.builder, self.placeholders = outer, builder, []
        self.values = builder.values  # looking in it is much faster than calling `builder.find`
        self.given = {}  # what is kept of each tensor from outside the block, by its value

    cpdef record(self, Op op, tuple inputs, tuple attrs, object result):
        # A random draw or a user's callback must not run twice, so its results count as inputs.
        if op.on_host or op.cpu is None:
            return
        cdef Tensor tensor
        cdef list taken = []
        for tensor in inputs:
            value = None if tensor is None else self.values.get(tensor.version)
            if value is None and tensor is not None:
                value = self.builder.new_value(tensor)
                self.given[value] = save_outside(self.outer, tensor)
            taken.append(value)
        self.builder.add_node(op, tuple(taken), attrs, result)

    cdef bint made(self, Tensor tensor) except -1:
        """Whether the tensor comes from a logged op, and so can be computed again."""
        value = self.values.get(tensor.version)
        return value is not None and value not in self.given

    cdef object save(self, Tensor tensor):
        """What to keep in place of a tensor, for `restored` to turn back."""
        if not self.made(tensor):
            return save_outside(self.outer, tensor)
        cdef Placeholder placeholder = Placeholder.__new__(Placeholder)
        placeholder.log, placeholder.id = self, tensor.id
        placeholder.value = self.values.get(tensor.version)
        self.placeholders.append(weakref.ref(placeholder))
        return placeholder

    cdef recompute(self):
        """Fill the empty placeholders. Ops that lead to none of them are left out."""
        cdef Placeholder placeholder
        cdef list empty = [
            placeholder for placeholder in [reference() for reference in self.placeholders]
            if placeholder is not None and placeholder.tensor is None
        ]
        # Imported late, since every tape imports this module and most never recompute.
        live_nodes = import_late("hotgrad.graph.liveness").live_nodes
        run_nodes = import_late("hotgrad.graph.interpreter").run_nodes
        wanted = [placeholder.value for placeholder in empty]
        nodes = live_nodes(self.builder.graph.nodes, wanted, effects=False)
        needed = {value for node in nodes for value in node.inputs}.intersection(self.given)
        values = {value: restored(self.given[value]) for value in needed}
        with changed(recorders=()):  # the tapes saw these ops the first time
            run_nodes(self.builder.graph, nodes, values, wanted)
        for placeholder in empty:
            placeholder.tensor = values[placeholder.value]
            placeholder.tensor.id = placeholder.id  # by which the tapes of higher orders know it


cdef object save_outside(OpLog outer, Tensor tensor):
    return snapshot(tensor) if outer is None else outer.save(tensor)


@cython.final
cdef class Placeholder:
    """Stands for a tensor that a checkpointed block made and let go."""


cdef object restored(object saved):
    """The tensor behind a placeholder, which is then empty again. A tuple is gone through."""
    if type(saved) is tuple:
        return tuple([restored(each) for each in <tuple>saved])
    if type(saved) is not Placeholder:
        return saved
    cdef Placeholder placeholder = <Placeholder>saved
    while placeholder.tensor is None:  # another thread's backward pass may take it first
        placeholder.log.recompute()
    tensor, placeholder.tensor = placeholder.tensor, None
    return tensor
