"""Packed copies of weights, kept from one replay to the next while they are certain to be current.

Memory changes in two ways. hotgrad writes only to a Variable, and gives it a new version first.
Other libraries write through an export, all of which start as a NumPy view that the storage counts.
So a copy that is made while no export is alive is current as long as both numbers stay the same.
Memory that hotgrad did not allocate can change unseen, and is never kept.
"""
cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ..core.tensor cimport Variable
from ..kernels.arrays.array cimport Array, count_references, is_sole_owner, new_array, view_at
from ..kernels._call cimport UINT8
from ..kernels.system.platform cimport count_up

from weakref import WeakValueDictionary

from ..kernels.launchers.products import pack_into

MOST_BYTES = 256 << 20  # in the whole process
cdef int64_t kept_bytes = 0
cdef object copies = WeakValueDictionary()  # so that the plans of one model share theirs


@cython.final
@cython.no_gc
cdef class Copy:
    cdef Array packed
    cdef int64_t version, exports, nbytes
    cdef object __weakref__

    def __dealloc__(self):
        count_up(&kept_bytes, -self.nbytes)


@cython.final
cdef class Watched:
    """A weight of one plan, and how it stood at the last replay."""

    cdef Variable variable  # None for a constant
    cdef Array matrix
    cdef int64_t base, offset  # where a replay finds the Variable's matrix
    cdef int64_t microkernel, nbytes, version, exports
    cdef Copy copy

    cdef bint has_no_export(self, PyObject* array) except -1:
        """A Variable's array must be held only by the Variable and by this replay's bases."""
        if self.variable is None:
            return (<Array>array).storage.exports == 0 and (<Array>array).storage.size_class >= 0
        return count_references(array) == 2 and is_sole_owner(<Array>array)

    cdef Array pack(self, list bases, int64_t version, int64_t exports):
        cdef Array matrix = self.matrix
        cdef Copy copy = None
        if self.variable is not None:
            matrix = view_at(bases[self.base], &matrix.layout, self.offset)
            key = version, exports, self.offset, matrix.shape, matrix.strides, self.microkernel
            copy = copies.get(key)
        if copy is None:
            copy = Copy.__new__(Copy)
            copy.version, copy.exports, copy.nbytes = version, exports, self.nbytes
            if count_up(&kept_bytes, copy.nbytes) > MOST_BYTES:
                return None
            try:
                copy.packed = new_array(UINT8, 1, &copy.nbytes)
            except MemoryError:  # the replay can do without
                return None
            pack_into((copy.packed, matrix, None), self.microkernel)
            if self.variable is not None:
                copies[key] = copy
        self.copy = copy
        return copy.packed


@cython.final
cdef class KeptPacks:
    def __init__(self, list weights, list places):
        """`places` has the base and the offset of each weight's matrix."""
        cdef Watched watched
        self.weights = []
        for weight, place in zip(weights, places):
            watched = Watched.__new__(Watched)
            watched.variable, watched.matrix = weight.variable, weight.matrix
            watched.microkernel, watched.nbytes = weight.microkernel, weight.kept.size
            (watched.base, watched.offset), watched.version = place, -1
            self.weights.append(watched)

    cdef add_copies(self, list bases):
        """Append each weight's copy, or None, to bases that have just taken the Variables' arrays.

        A weight is packed when a second replay finds it unchanged, so one that changes every time
        costs nothing.
        """
        cdef Watched weight
        cdef PyObject* array
        cdef int64_t version, exports
        cdef list due = []
        cdef Copy copy
        for weight in self.weights:
            version, array = 0, <PyObject*>weight.matrix
            if weight.variable is not None:
                version, array = weight.variable.version, <PyObject*>bases[weight.base]
                if array != <PyObject*>weight.variable.array:  # another thread has just assigned it
                    bases.append(None)
                    continue
            exports, copy = (<Array>array).storage.exports, weight.copy
            if copy is not None and copy.version == version and copy.exports == exports:
                bases.append(copy.packed)
                continue
            if weight.version == version and weight.exports == exports and (
                weight.has_no_export(array)
            ):
                due.append((len(bases), weight, version, exports))
            weight.version, weight.exports, weight.copy = version, exports, None
            bases.append(None)
        # Only now, since other threads run while a kernel does.
        for place, weight, version, exports in due:
            bases[place] = weight.pack(bases, version, exports)
