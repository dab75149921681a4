"""The ops of a checkpointed block, from which the tensors that a tape would keep are made again.

A tape records the block as usual, but keeps a placeholder for each tensor that the block made. The
first placeholder that the backward pass needs runs the logged ops, and so fills all the others.
"""
cimport cython

from ..core.dispatch cimport Op, Recorder, apply
from ..core.tensor cimport Tensor, snapshot

import weakref
from collections import namedtuple

from ..core.context import changed

# Tensors go by their versions. An absent input is None.
Step = namedtuple("Step", ["op", "inputs", "attrs", "outputs"])


@cython.final
cdef class OpLog(Recorder):
    """A recorder that keeps only a block's inputs. `outer` is the log of a block around it."""

    def __init__(self, OpLog outer):
        self.outer, self.steps, self.placeholders = outer, [], []
        self.made, self.given = set(), {}

    cpdef record(self, Op op, tuple inputs, tuple attrs, object result):
        # A random draw or a user's callback must not run twice, so its results count as inputs.
        if op.on_host or op.cpu is None:
            return
        cdef Tensor tensor
        cdef list taken = []
        for tensor in inputs:
            taken.append(None if tensor is None else tensor.version)
            if not (tensor is None or tensor.version in self.made or tensor.version in self.given):
                self.given[tensor.version] = (
                    snapshot(tensor) if self.outer is None else self.outer.save(tensor)
                )
        outputs = [tensor.version for tensor in (result if type(result) is tuple else (result,))]
        self.made.update(outputs)
        self.steps.append(Step(op, taken, attrs, outputs))

    cdef object save(self, Tensor tensor):
        """What to keep in place of a tensor, for `restored` to turn back."""
        if tensor.version not in self.made:
            return snapshot(tensor) if self.outer is None else self.outer.save(tensor)
        cdef Placeholder placeholder = Placeholder.__new__(Placeholder)
        placeholder.log, placeholder.version, placeholder.id = self, tensor.version, tensor.id
        self.placeholders.append(weakref.ref(placeholder))
        return placeholder

    cdef recompute(self):
        """Fill the empty placeholders. Ops that lead to none of them are left out."""
        cdef Placeholder placeholder
        cdef list empty = [
            placeholder for placeholder in [reference() for reference in self.placeholders]
            if placeholder is not None and placeholder.value is None
        ]
        cdef set needed = {None} | {placeholder.version for placeholder in empty}
        cdef list schedule = []  # each step, with the values that it is the last to use
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                schedule.append((step, set(step.inputs + step.outputs) - needed))
                needed.update(step.inputs)
        cdef dict values = {None: None}
        for version in needed.intersection(self.given):
            values[version] = restored(self.given[version])
        # The tapes saw these ops the first time, and the log holds every copy between devices.
        with changed(recorders=(), device=None):
            for step, dying in reversed(schedule):
                result = apply(step.op, tuple([values[each] for each in step.inputs]), step.attrs)
                values.update(zip(step.outputs, result if type(result) is tuple else (result,)))
                result = None
                for version in dying:
                    del values[version]
        for placeholder in empty:
            placeholder.value = values[placeholder.version]
            placeholder.value.id = placeholder.id  # by which the tapes of higher orders know it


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
    while placeholder.value is None:  # another thread's backward pass may take it first
        placeholder.log.recompute()
    value, placeholder.value = placeholder.value, None
    return value
