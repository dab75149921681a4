"""Guards: the checks that all that a function read while it was traced is as it was.

A guard reads a value out of a holder, checks it, and puts it in the next slot, where later guards
find it as their holder. Slot 0 has the call itself. So guards keep no model alive, and a replay
finds this call's tensors and containers in the slots.
"""
cimport cython
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM

from .checks cimport Check
from .sources cimport Source


@cython.final
cdef class Guard:
    """`path` says what it reads, as the user would write it."""

    cdef readonly Py_ssize_t holder
    cdef readonly Source source
    cdef public Check check
    cdef readonly str path

    def __init__(self, Py_ssize_t holder, Source source not None, Check check not None, str path):
        self.holder, self.source, self.check, self.path = holder, source, check, path


cdef enum:
    FEW_OBJECTS = 32  # up to here, comparing every pair is quicker than a set


@cython.final
cdef class Guards:
    """Guard `i` fills slot `i + 1`. The slots in `distinct` must hold different objects."""

    def __init__(self, guards, distinct):
        self.guards, self.distinct = tuple(guards), tuple(distinct)

    cdef list values_until_failure(self, object call):
        cdef Py_ssize_t count = len(self.guards), index
        cdef list slots = [call] * (count + 1)
        for index in range(count):
            guard = PyTuple_GET_ITEM(self.guards, index)  # borrowed, which saves counting
            value = (<Guard>guard).source.read(slots[(<Guard>guard).holder])
            if not (<Guard>guard).check.holds(value, slots):
                count = index
                break
            slots[index + 1] = value
        else:
            count = self.first_repeated(slots) - 1
        return slots if count == len(self.guards) else slots[:count + 1]

    cdef Py_ssize_t first_repeated(self, list slots) except -1:
        """The slot of an object that is in an earlier slot too, or else the count of slots."""
        cdef Py_ssize_t count = len(self.distinct), later, earlier
        cdef PyObject* few[FEW_OBJECTS]
        cdef set seen = set() if count > FEW_OBJECTS else None
        for later in range(count):
            value = slots[<Py_ssize_t>self.distinct[later]]
            if seen is None:
                few[later] = <PyObject*>value
                for earlier in range(later):
                    if few[earlier] == few[later]:
                        return self.distinct[later]
            else:
                seen.add(<size_t><PyObject*>value)
                if len(seen) <= later:
                    return self.distinct[later]
        return len(slots)

    cpdef list read(self, object call):
        """The slots, or None if a guard fails."""
        cdef list slots = self.values_until_failure(call)
        return slots if len(slots) > len(self.guards) else None

    def count_holding(self, object call):
        """How many guards hold before the first that fails."""
        return len(self.values_until_failure(call)) - 1

    def first(self, Py_ssize_t count):
        """The first `count` guards alone."""
        return Guards(self.guards[:count], [slot for slot in self.distinct if slot <= count])
