"""Random draws that follow from one seed, which PyTorch's generator gives."""
from ...core.dispatch cimport Op, Runner

from ...core.context import changed
from ...ops.basic import CONCAT
from ...ops.draws import ADVANCE as _ADVANCE

cdef object ADVANCE = _ADVANCE


cdef class Seeded(Runner):
    """Makes each draw from the tensor that `seed()` gives, in place of the global state."""

    cdef object seed
    cdef readonly Py_ssize_t draws

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        if op is not ADVANCE:
            return Runner.run(self, op, inputs, attrs)
        self.draws += 1
        seed = self.seed()
        with changed(recorders=()):
            return CONCAT(seed, seed * 0 + self.draws, 0)
