"""Rounded or reordered copies of weights on a GPU, kept from one step to the next.

A copy is certain to be current while its Variable's version and its storage's count of exports stay
the same, if nothing else could reach that storage when the copy was made. A step that changes a
Variable also renews its own copies of it. Any other copy is made again before a step reads it.
"""
cimport cython
from libc.stdint cimport int64_t

from ..core.tensor cimport Variable
from ..kernels.arrays.array cimport Array
from ..kernels.arrays.buffers cimport Storage

from weakref import WeakValueDictionary

from ..kernels.arrays.planning import planned
from ..kernels.cuda.copies import layout_of
from ..kernels.cuda.fusion import run_fused
from ..kernels.cuda.runtime.commands import issue
from ..kernels.cuda.runtime.memory import Pool, rounded_size
from ..kernels.cuda.runtime.stream import STREAM

cdef enum:
    UNKNOWN = -1

cdef object copies = WeakValueDictionary()  # so that the steps of one model share theirs


@cython.final
cdef class Copy:
    """`version` and `exports` name the values that it holds."""

    cdef Array array
    cdef int64_t version, exports
    cdef object __weakref__


@cython.final
cdef class Weight:
    """The Variable at `place` among a step's, and the `link` that makes its `copy`."""

    cdef Py_ssize_t place
    cdef Copy copy
    cdef object link
    cdef int64_t version, exports  # as the latest step found them

    cdef void look_at(self, Variable variable) noexcept:
        self.version = variable.version
        self.exports = (<Array>variable.array.handle).storage.exports

    cdef bint is_current(self) noexcept:
        return self.copy.version == self.version and self.copy.exports == self.exports


def count_export(Array array not None):
    """Another library is about to see the array, and might write to it."""
    array.storage.exports += 1


@cython.final
cdef class KeptCopies:
    """Those of one step. `homes` has, for each of its Variables, the plan's array or None."""

    def __init__(self, gpu, list homes):
        self.gpu, self.weights, self.recorded = gpu, [], []
        self.places = {home.storage: at for at, home in enumerate(homes) if home is not None}

    def keep(self, link):
        """The lasting array for a copy's result, or None unless it reads a Variable."""
        cdef Storage source = link.inputs[0].storage
        cdef Weight weight = Weight.__new__(Weight)
        if source not in self.places:
            return None
        out, key = link.out, (self.gpu, source.buffer.address, layout_of(link))
        weight.place, weight.copy = self.places[source], copies.get(key)
        if weight.copy is None:
            weight.copy = Copy.__new__(Copy)
            room = planned((out.storage.nbytes // out.dtype.itemsize,), out.dtype)
            room.storage.buffer = self.gpu.pool.allocate(rounded_size(room.storage.nbytes))
            weight.copy.version, weight.copy.array = UNKNOWN, room.view(out.shape, out.strides)
            copies[key] = weight.copy
        elif weight.copy in [(<Weight>other).copy for other in self.weights]:
            return None  # two Variables share their memory, but not their version
        weight.link = link._replace(out=weight.copy.array)
        self.weights.append(weight)
        return weight.copy.array

    cdef int bring_up_to_date(self, list variables) except -1:
        """Call it once the Variables are known to be where the step reads them."""
        cdef Weight weight
        cdef list stale = []
        for weight in self.weights:
            weight.look_at(variables[weight.place])
            if not weight.is_current():
                weight.copy.version = UNKNOWN
                stale.append(weight)
                if not is_unshared(variables[weight.place]):
                    weight.version = UNKNOWN
        if not stale:
            return 0
        if stale != self.recorded:
            with self.gpu.recording(Pool()) as recording:
                run_fused(self.gpu, [(<Weight>x).link for x in stale], (), batches=True)
            self.recording, self.recorded = recording, stale
        issue(self.gpu, self.recording.commands, STREAM)
        return 0

    cdef int note_step(self, dict versions) except -1:
        """The step has been issued. It gave new `versions` to the Variables at some places."""
        cdef Weight weight
        for weight in self.weights:
            weight.copy.version = versions.get(weight.place, weight.version)
            weight.copy.exports = weight.exports
        return 0
